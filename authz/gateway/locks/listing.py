"""Lists a backend's tools as the caller of a request would receive them."""

import asyncio
import secrets
from contextlib import closing, suppress
from typing import Any

import msgspec
from msgspec import Raw

from authz.common.json_depth import decode_json
from authz.common.memory_budget import Reservation
from authz.gateway.approvals import APPROVAL_SCOPE_KEYS
from authz.gateway.list_limits import MAX_LIST_BYTES, MAX_LIST_PAGES, ListDecoder
from authz.gateway.message_budget import BUDGET_REASON, reserve_bytes
from authz.gateway.subrequests import ResponseParser, prepend_event
from authz.guard.mcp.errors import INTERNAL_ERROR, GuardError
from authz.guard.mcp.message import MessageMeta, parse_message
from authz.guard.middleware.asgi_scope import (
    PROXY_ERROR_SCOPE_KEY,
    REQUEST_SCOPE_KEY,
    AsgiApp,
    AsgiScope,
    replace_body,
)
from authz.guard.middleware.asgi_stream import AsgiEvent
from authz.guard.pipeline.request import RequestContext

_CALL_HEADER_PREFIXES = b"mcp-name", b"mcp-method", b"mcp-param-", b"last-event-id"
# A client starts a new session after status 404, and selects another revision after status 400.
_FORWARDED_STATUSES = frozenset({400, 404, 429, 503, 504})


class _Page(msgspec.Struct):
    tools: Raw
    next_cursor: str | None = msgspec.field(default=None, name="nextCursor")


class _RpcError(msgspec.Struct):
    code: int
    message: str


class _Response(msgspec.Struct):
    id: Any = None
    result: _Page | None = None
    error: _RpcError | None = None


class _Exchange:
    """The ASGI `receive` and `send` of one request, whose response has at most `max_bytes`."""

    def __init__(self, request_id: str, max_bytes: int) -> None:
        self._request_id, self.remaining_bytes = request_id, max_bytes
        self.parser = ResponseParser()
        self.response = _Response()
        self._is_finished = asyncio.Event()

    async def receive_disconnect(self) -> AsgiEvent:
        # The server may leave an event stream open after the result.
        await self._is_finished.wait()
        return {"type": "http.disconnect"}

    async def send(self, event: AsgiEvent) -> None:
        self.remaining_bytes -= len(event.get("body", b""))
        if self.remaining_bytes < 0:
            raise build_listing_error(f"The list exceeds {MAX_LIST_BYTES >> 20} MiB.")
        for message_json in self.parser.parse_event(event):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                response = decode_json(message_json, _Response)
                if response.error or (response.result and response.id == self._request_id):
                    self.response = response
                    self._is_finished.set()


async def list_caller_tools(backend: AsgiApp, scope: AsgiScope, reservation: Reservation) -> bytes:
    """Return a JSON array of all tools, using the session, revision and credential in `scope`.

    Raise `GuardError` if the backend does not return the whole list, or `reservation` cannot grow.
    """
    tools: list[Raw] = []
    cursor, remaining_bytes, decoder = None, MAX_LIST_BYTES, ListDecoder()
    for _ in range(MAX_LIST_PAGES):
        request_id = f"authz-{secrets.token_hex(8)}"
        list_scope, body_event = _build_list_request(scope, request_id, cursor)
        exchange = _Exchange(request_id, remaining_bytes)
        with closing(exchange.parser):
            await backend(
                list_scope, prepend_event(body_event, exchange.receive_disconnect), exchange.send
            )
        if (page := exchange.response.result) is None:
            failure = list_scope.get(PROXY_ERROR_SCOPE_KEY)
            if failure and failure.reason == BUDGET_REASON:
                raise failure
            raise _convert_failure(exchange)
        try:
            tools += decoder.decode_page(page.tools)
        except msgspec.DecodeError as error:
            raise build_listing_error(f"The tools are invalid: {error}.") from None
        cursor, remaining_bytes = page.next_cursor, exchange.remaining_bytes
        # The comparison with the lock makes a copy of each definition.
        reserve_bytes(reservation, 2 * (MAX_LIST_BYTES - remaining_bytes))
        if cursor is None:
            return b"[%b]" % b",".join(tools)
    raise build_listing_error(f"The list exceeds {MAX_LIST_PAGES} pages.")


def build_listing_error(cause: str, status: int = 502, code: int = INTERNAL_ERROR) -> GuardError:
    return GuardError(
        "tool_list_failed",
        f"The call did not run, because the tool's definition could not be checked. {cause}",
        status,
        code,
        retry_after=2 if status in (429, 503) else None,
    )


def _convert_failure(exchange: _Exchange) -> GuardError:
    status = exchange.parser.status if exchange.parser.status in _FORWARDED_STATUSES else 502
    if (error := exchange.response.error) is None:
        return build_listing_error("The response to tools/list was invalid.", status)
    cause = f"tools/list failed: {error.message[:500]}"
    return build_listing_error(cause, status, error.code if status < 500 else INTERNAL_ERROR)


def _build_list_request(
    scope: AsgiScope, request_id: str, cursor: str | None
) -> tuple[AsgiScope, AsgiEvent]:
    request: RequestContext = scope[REQUEST_SCOPE_KEY]
    params: dict[str, object] = {} if cursor is None else {"cursor": cursor}
    if (meta := request.message.meta).version:
        params["_meta"] = MessageMeta(meta.version, meta.client_info, meta.capabilities)
    body = msgspec.json.encode(
        {"jsonrpc": "2.0", "id": request_id, "method": "tools/list", "params": params}
    )
    # The call's approval must not be spent on this request.
    list_scope = {key: value for key, value in scope.items() if key not in APPROVAL_SCOPE_KEYS}
    list_scope["headers"] = [
        *(header for header in scope["headers"] if not header[0].startswith(_CALL_HEADER_PREFIXES)),
        (b"mcp-method", b"tools/list"),
    ]
    body_event = replace_body(list_scope, body)
    list_scope[REQUEST_SCOPE_KEY] = msgspec.structs.replace(
        request,
        headers=dict(list_scope["headers"]),
        message=parse_message(body),
        consumed_approval=None,
    )
    return list_scope, body_event
