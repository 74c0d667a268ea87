"""One member's complete list for one caller, as the member's guard and lock have filtered it."""

import asyncio
import logging
import math
import secrets
import time
from contextlib import closing
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw

from authz.common.json_containers import decode_object
from authz.common.logging import log_event
from authz.common.memory_budget import Reservation
from authz.gateway.bridge.messages import Envelope, encode_json, read_member, read_object
from authz.gateway.errors import build_upstream_error
from authz.gateway.list_limits import MAX_LIST_PAGES, ListDecoder
from authz.gateway.message_budget import create_reservation, reserve_bytes
from authz.gateway.virtual.members import MAX_MESSAGE_BYTES, ClientRequest, Member, ResponseReader
from authz.gateway.virtual.names import is_alias
from authz.gateway.virtual.rewriting import ITEM_PATTERNS, apply_pattern
from authz.guard.connections.credentials import RequestCredentials
from authz.guard.mcp.errors import METHOD_NOT_FOUND, GuardError
from authz.guard.mcp.methods import METHODS
from authz.guard.middleware.asgi_stream import THREAD_OFFLOAD_BYTES
from authz.guard.middleware.offload import run_parser
from authz.guard.pipeline.request import RequestContext
from authz.guard.tokens.verifier import VerifiedToken
from authz.protocol.connection import MAX_CACHE_TTL

# The limit for all pages, in seconds. It includes the start of a process.
FETCH_TIMEOUT = 120
# The seconds for which a member is assumed to keep rejecting a list method.
UNSUPPORTED_METHOD_TTL = 300

# The memory that Python needs for an item or an alias, besides its text.
_ITEM_OVERHEAD_BYTES = 128
# The client's body, its `_meta`, and the request to the member.
_BODY_COPY_COUNT = 3

logger = logging.getLogger("authz.gateway")


@dataclass(slots=True)
class MemberList:
    # The encoded items, with the member's prefix.
    items: list[bytes] = field(default_factory=list)
    # The original name for each alias.
    aliases: dict[str, str] = field(default_factory=dict)
    # The approximate memory of `items` and `aliases`.
    byte_count: int = 0
    # The shortest `ttlMs` of the pages, in seconds from the monotonic `start_time`.
    ttl: float = math.inf
    start_time: float = field(default_factory=time.monotonic)
    end_time: float = math.inf
    has_failed: bool = False
    # False if the gateway has responded for a server whose account is not connected.
    is_reusable: bool = True
    credentials: RequestCredentials | None = None

    @property
    def is_valid(self) -> bool:
        """Whether the user's connections are still those that have determined the items."""
        if not (self.credentials and self.credentials.by_name):
            return self.is_reusable
        # After this time, a revocation may have left the feed.
        is_recent = time.monotonic() - self.start_time < MAX_CACHE_TTL
        return self.is_reusable and is_recent and not self.credentials.is_any_revoked


async def fetch_member_list(
    request: ClientRequest, member: Member, token: VerifiedToken, method: str
) -> MemberList:
    """Return all pages of the list `method`, or an empty list with `has_failed` set."""
    result = MemberList()
    try:
        with closing(create_reservation()) as reservation:
            async with asyncio.timeout(FETCH_TIMEOUT):
                await _fetch_pages(request, member, token, method, result, reservation)
    except Exception as error:  # No failure of one member may hide the other members.
        cause = str(error) if isinstance(error, GuardError | msgspec.DecodeError) else repr(error)
        if cause != member.last_failure_cause:
            fields = {"resource": member.resource, "method": method, "cause": cause}
            log_event(logger, "member.not_listed", logging.WARNING, **fields)
        member.last_failure_cause = cause
        result = MemberList(ttl=0, start_time=result.start_time, has_failed=True)
    else:
        member.last_failure_cause = None
    result.end_time = time.monotonic()
    return result


async def _fetch_pages(
    request: ClientRequest,
    member: Member,
    token: VerifiedToken,
    method: str,
    result: MemberList,
    reservation: Reservation,
) -> None:
    list_field = METHODS[method].list_field
    assert list_field is not None
    meta = read_object(request.params, "_meta")
    meta.pop("progressToken", None)
    params = {"_meta": Raw(encode_json(meta))} if meta else {}
    decoder = ListDecoder(MAX_MESSAGE_BYTES)
    for _ in range(MAX_LIST_PAGES):
        # This task can outlast `request`, and with it the guard's budget for the body.
        reserve_bytes(reservation, _BODY_COPY_COUNT * request.body_byte_count + result.byte_count)
        message = Envelope(secrets.token_urlsafe(12), method, params)
        page, context = await _fetch_page(request, member, token, message)
        result.credentials = context.credentials
        result.is_reusable &= context.outcome not in ("refused", "held", "ended")
        if page is None:
            result.ttl = UNSUPPORTED_METHOD_TTL
            return
        items = decoder.decode_page(page.get(list_field.key, b"null"))
        byte_count = len(page[list_field.key])
        result.byte_count += byte_count + _ITEM_OVERHEAD_BYTES * len(items)
        reserve_bytes(reservation, result.byte_count)
        result.ttl = min(result.ttl, max(0, read_member(page, "ttlMs", float) or 0) / 1000)
        if byte_count > THREAD_OFFLOAD_BYTES:
            await run_parser(_add_items, result, items, member.name, method, list_field.name_key)
        else:
            _add_items(result, items, member.name, method, list_field.name_key)
        if read_member(page, "nextCursor", str) is None:
            return
        params = params | {"cursor": page["nextCursor"].copy()}
        del page, items  # The wait for the next page must not keep this one in memory.
    raise build_upstream_error(f"The list exceeds {MAX_LIST_PAGES} pages.")


async def _fetch_page(
    request: ClientRequest, member: Member, token: VerifiedToken, message: Envelope
) -> tuple[dict[str, Raw] | None, RequestContext]:
    """Return the result of `message`, or None if the member lacks the method, and its context."""
    response = Envelope()

    async def store_response(reply: Envelope) -> None:
        nonlocal response
        response = response if reply.method else reply

    with closing(ResponseReader(store_response)) as reader:
        context = await member.send_request(request, token, message, reader.send_event)
    if response.result is None and read_member(response.error, "code", int) != METHOD_NOT_FOUND:
        status, reason = reader.response.status, context.reason or "no result"
        raise build_upstream_error(f"The response has HTTP status {status} ({reason}).")
    return response.result, context


def _add_items(result: MemberList, items: list[Raw], prefix: str, method: str, key: str) -> None:
    """Add each of `items` that has a string at `key`. Any other item would invalidate the list."""
    pattern = ITEM_PATTERNS[method]
    for item_json in items:
        item = apply_pattern(item_json, pattern, prefix)
        if isinstance(item, dict) and isinstance(public_name := item.get(key), str):
            result.items.append(encode_json(item))
            if is_alias(public_name):
                name = msgspec.json.decode(decode_object(item_json)[key])
                result.aliases.setdefault(public_name, name)
