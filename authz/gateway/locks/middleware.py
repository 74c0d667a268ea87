"""The ASGI middleware between a server's guard and its backend, which enforces the lock."""

import asyncio
from collections.abc import Awaitable
from contextlib import closing
from dataclasses import dataclass, field

from authz.common.cache import BoundedCache
from authz.common.tracebacks import drop_tracebacks
from authz.gateway.locks.listing import build_listing_error, list_caller_tools
from authz.gateway.locks.lock import ToolLock
from authz.gateway.locks.responses import HANDSHAKE_METHODS, LockFilter, identify_viewer
from authz.gateway.message_budget import create_reservation
from authz.gateway.placeholder import PlaceholderServer
from authz.gateway.responses import build_error_response
from authz.gateway.settings import UpstreamSettings
from authz.gateway.subrequests import prepend_event
from authz.guard.mcp.errors import (
    GuardError,
    HttpResponse,
    PolicyDeniedError,
    build_json_response,
)
from authz.guard.middleware.asgi_scope import (
    PROXY_ERROR_SCOPE_KEY,
    REQUEST_SCOPE_KEY,
    AsgiApp,
    AsgiScope,
)
from authz.guard.middleware.asgi_stream import Receive, Send, send_response
from authz.guard.middleware.offload import run_parser
from authz.guard.pipeline.request import RequestContext
from authz.guard.pipeline.tool_errors import build_tool_error
from authz.protocol.urls import is_loopback

# Seconds for which a list of the server's tools is trusted for a caller's next calls, unless the
# gateway learns of a change. A remote list costs a network round trip, and counts in rate limits.
LOCAL_VERIFICATION_LIFETIME = 2
REMOTE_VERIFICATION_LIFETIME = 60
_MAX_VERIFICATIONS = 1024
_MAX_INLINE_BYTES = 64 * 1024
_NEVER = float("-inf")

_DEFINITION_METHODS = HANDSHAKE_METHODS | {"tools/list", None}


@dataclass(slots=True)
class _Verification:
    """The approved tools that the server last listed for one caller."""

    names: frozenset[str] = frozenset()
    start_time: float = _NEVER
    end_time: float = _NEVER
    # Concurrent calls wait for one list.
    mutex: asyncio.Lock = field(default_factory=asyncio.Lock)


class LockMiddleware:
    """Forwards a call only if the server currently lists its tool with an approved definition."""

    def __init__(self, lock: ToolLock, backend: AsgiApp, settings: UpstreamSettings) -> None:
        self._lock, self._backend = lock, backend
        self._placeholder = PlaceholderServer(settings.connection) if settings.connection else None
        self._timeout = settings.timeout
        is_local = settings.command or is_loopback(settings.upstream_url)
        self._lifetime = LOCAL_VERIFICATION_LIFETIME if is_local else REMOTE_VERIFICATION_LIFETIME
        # The bridge to a stdio server returns only the response that belongs to a request.
        self._filters_every_response = not settings.command
        self._selector_headers = (
            b"mcp-protocol-version",
            b"mcp-session-id",
            *(name.lower().encode() for name in settings.pass_headers),
        )
        self._verifications = BoundedCache[int, _Verification](_MAX_VERIFICATIONS)

    def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> Awaitable[None]:
        request: RequestContext = scope[REQUEST_SCOPE_KEY]
        if request.message.method == "tools/call":
            verification = self._get_verification(scope, request)
            if not self._is_verified(verification, request.message.targets[0][1]):
                return self._verify_and_forward(verification, scope, receive, send)
        return self._forward_request(scope, receive, send)

    def _get_verification(self, scope: AsgiScope, request: RequestContext) -> _Verification:
        """Return the entry for everything in `request` on which the server's list can depend."""
        caller = request.caller
        # A hash bounds the size of an entry. Python randomizes it in each process.
        key = hash(
            (
                (caller.issuer, caller.subject, caller.client_id, caller.scopes, caller.groups),
                bytes(request.message.meta.capabilities),
                scope["query_string"],
                *map(request.headers.get, self._selector_headers),
            )
        )
        if (verification := self._verifications.get(key)) is None:
            self._verifications.put(key, verification := _Verification())
        return verification

    def _is_verified(self, verification: _Verification, name: str) -> bool:
        lock = self._lock
        return (
            name in verification.names
            and lock.clock() < verification.end_time + self._lifetime
            and verification.start_time > lock.list_change_time
            and verification.start_time > lock.tool_change_times.get(name, _NEVER)
        )

    async def _verify_and_forward(
        self, verification: _Verification, scope: AsgiScope, receive: Receive, send: Send
    ) -> None:
        request: RequestContext = scope[REQUEST_SCOPE_KEY]
        if not (self._placeholder and self._placeholder.is_connect_call(request)):
            try:
                await self._verify_tool(verification, scope, request.message.targets[0][1])
            except GuardError as error:
                scope[PROXY_ERROR_SCOPE_KEY] = drop_tracebacks(error)
                return await send_response(send, _build_refusal(request, error), request.method)
        return await self._forward_request(scope, receive, send)

    async def _verify_tool(self, verification: _Verification, scope: AsgiScope, name: str) -> None:
        """Raise `GuardError` unless the server lists `name` with an approved definition."""
        arrival_time = self._lock.clock()
        try:
            async with asyncio.timeout(self._timeout), verification.mutex:
                if verification.start_time <= arrival_time and not self._is_verified(
                    verification, name
                ):
                    await self._list_tools(verification, scope)
        except TimeoutError:
            cause = f"tools/list did not complete within {self._timeout:g} s."
            raise build_listing_error(cause, 504) from None
        if name not in verification.names:
            raise PolicyDeniedError(
                "tool_not_approved",
                f"The tool {name[:128]!r} is unavailable: it is unknown, or it is new or has "
                "changed, and an administrator has not approved its definition.",
            )

    async def _list_tools(self, verification: _Verification, scope: AsgiScope) -> None:
        lock = self._lock
        start_time = lock.clock()
        with closing(create_reservation()) as reservation:
            tools_json = await list_caller_tools(self._backend, scope, reservation)
            if len(tools_json) > _MAX_INLINE_BYTES:
                tools = await run_parser(lock.approved.check_page, tools_json)
            else:
                tools = lock.approved.check_page(tools_json)
        lock.record_tools(identify_viewer(scope[REQUEST_SCOPE_KEY]), tools, is_complete=True)
        verification.names = tools.allowed_names
        verification.start_time, verification.end_time = start_time, lock.clock()

    def _forward_request(self, scope: AsgiScope, receive: Receive, send: Send) -> Awaitable[None]:
        method = scope[REQUEST_SCOPE_KEY].message.method
        if self._filters_every_response or method in _DEFINITION_METHODS:
            return self._forward_with_filter(scope, receive, send)
        return self._backend(scope, receive, send)

    async def _forward_with_filter(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        request: RequestContext = scope[REQUEST_SCOPE_KEY]
        is_first_page = False
        if request.message.method == "tools/list":
            body_event = await receive()
            is_first_page = b'"cursor"' not in body_event["body"]
            receive = prepend_event(body_event, receive)
        response_filter = LockFilter(self._lock, request, send, is_first_page=is_first_page)
        try:
            await self._backend(scope, receive, response_filter.send_event)
        finally:
            response_filter.close()
        # The upstream has failed inside a body, of which the client has received nothing.
        if response_filter.withheld_start_event and (error := scope.get(PROXY_ERROR_SCOPE_KEY)):
            await send_response(send, _build_refusal(request, error), request.method)


def _build_refusal(request: RequestContext, error: GuardError) -> HttpResponse:
    request_id = request.message.id
    if error.status == 200 and request_id is not None:
        result = build_tool_error(error.message, [])
        return build_json_response(200, {"jsonrpc": "2.0", "id": request_id, "result": result}, [])
    return build_error_response(
        error, request_id, request.headers.get(b"mcp-protocol-version", b"")
    )
