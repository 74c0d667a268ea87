"""A connection to a Streamable HTTP server for one caller.

Each message passes through the server's `ReverseProxy`, which adds the caller's identity or
credential, and detects failures.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from authz.gateway.approvals import APPROVED_CALL_SCOPE_KEY
from authz.gateway.bridge.calls import Call
from authz.gateway.bridge.connection import HANDSHAKE_METHODS, Connection
from authz.gateway.bridge.handshake import negotiate_revision
from authz.gateway.bridge.http_headers import (
    HeaderParameters,
    build_routing_headers,
    find_header_parameters,
)
from authz.gateway.bridge.http_request import UpstreamRequest
from authz.gateway.bridge.messages import Envelope, read_member
from authz.gateway.errors import build_upstream_error
from authz.gateway.sessions import SESSION_HEADER
from authz.guard.identity import Caller, current_caller
from authz.guard.mcp.errors import HEADER_MISMATCH, GuardError
from authz.guard.mcp.headers import STATELESS_REVISION
from authz.guard.mcp.message import EMPTY_MESSAGE
from authz.guard.middleware.asgi_dispatch import ResponseOverride
from authz.guard.middleware.asgi_scope import REQUEST_SCOPE_KEY, AsgiApp, AsgiScope

PROBE_TIMEOUT = 10
CLOSE_TIMEOUT = 2
# Some servers send the headers of a GET stream only with its first event.
_STREAM_START_TIMEOUT = 0.5
_MAX_BACKGROUND_REQUESTS = 256
_REPLACED_HEADERS = b"accept", b"content-type", b"content-length", b"last-event-id"


class HttpConnection(Connection):
    """Call `set_request` for each client request, then `ensure_connected` and `release_request`."""

    def __init__(self, proxy: AsgiApp, timeout: float) -> None:
        super().__init__(is_shared=False, timeout=timeout)
        self._proxy = proxy
        self._session_id: bytes | None = None
        self._handshake_lock = asyncio.Lock()
        self._header_parameters: HeaderParameters = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._call_tasks: dict[Call, asyncio.Task[None]] = {}
        self._notification_task: asyncio.Task[None] | None = None
        self._stream_task: asyncio.Task[None] | None = None
        self._offers_stream = True
        # True if a response suggests that the server no longer has the negotiated revision.
        self.is_outdated = False

    def set_request(self, scope: AsgiScope, caller: Caller) -> None:
        """Use the headers and credentials of `scope` for messages that belong to no call."""
        self._scope, self._caller = _copy_scope(scope), caller

    def release_request(self, scope: AsgiScope) -> None:
        """Drop the reference to the body of `scope`, whose request has ended."""
        if self._scope.get(REQUEST_SCOPE_KEY) is scope.get(REQUEST_SCOPE_KEY):
            self._scope = _remove_message(self._scope)

    async def ensure_connected(self) -> None:
        """Negotiate the revision if needed, and reopen the session's GET stream if it has ended."""
        is_stream_closed = self._stream_task is not None and self._stream_task.done()
        is_ready = self.revision and not self._handshake_lock.locked()
        if is_ready and not (is_stream_closed and self._offers_stream):
            return
        probe_timeout = min(PROBE_TIMEOUT, self.timeout)
        try:
            # The deadline includes the wait for a concurrent request's handshake.
            async with asyncio.timeout(probe_timeout + self.timeout):
                async with self._handshake_lock:
                    if not self.revision:
                        await self._run_handshake(probe_timeout)
                    request = await self._open_stream()
                # A first GET can also give 404 because the server has no route for that method.
                if is_stream_closed and request and request.is_session_expired:
                    await self._renew_session(request.session_id)
        except TimeoutError:
            raise self.build_timeout_error() from None

    def send_message(self, message: bytes) -> None:
        if len(self._tasks) < len(self._call_tasks) + _MAX_BACKGROUND_REQUESTS:
            self._notification_task = self._start_task(self._send_ignoring_errors("POST", message))

    async def close(self) -> None:
        await super().close()
        for task in self._tasks:
            task.cancel()
        if self._session_id is not None:
            task = self._start_task(self._send_ignoring_errors("DELETE", b""))
            await asyncio.wait([task], timeout=CLOSE_TIMEOUT)
            task.cancel()

    def _transmit_request(self, call: Call, message: bytes) -> None:
        task = self._call_tasks[call] = self._start_task(self._run_call(call, message), call.caller)
        task.add_done_callback(lambda _: self._call_tasks.pop(call))

    def end_call(self, call: Call) -> None:
        # The stream of a completed call is read to its end, so that its socket can be reused.
        if call.id in self.calls and (task := self._call_tasks.get(call)):
            task.cancel()
        super().end_call(call)

    def _cancel_request(self, call: Call) -> None:
        if not self.is_stateless:  # For a stateless server, the disconnect is the cancellation.
            super()._cancel_request(call)

    def _start_task(
        self, coroutine: Coroutine[Any, Any, None], caller: Caller | None = None
    ) -> asyncio.Task[None]:
        """Run `coroutine` as `caller`, or else as the latest caller, whose token may differ."""
        task = asyncio.create_task(coroutine)
        task.get_context().run(current_caller.set, caller or self._caller)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run_handshake(self, probe_timeout: float | None) -> None:
        await negotiate_revision(self, probe_timeout, self.timeout)
        # A server may reject a request that overtakes `notifications/initialized`.
        if self._notification_task:
            await asyncio.wait([self._notification_task], timeout=self.timeout)

    async def _renew_session(self, expired_session_id: bytes | None) -> None:
        async with self._handshake_lock:
            if self._session_id != expired_session_id:
                return
            self.subscriptions.end_listeners(build_upstream_error("The session has expired."))
            if self._stream_task:
                self._stream_task.cancel()
            self._stream_task, self._offers_stream = None, True
            try:
                await self._run_handshake(None)
            except GuardError as error:
                self.set_error(error)
                raise
            await self._open_stream()

    async def _open_stream(self) -> UpstreamRequest | None:
        """Open the GET stream, on which some servers also send the requests of a call."""
        is_open = self._stream_task is not None and not self._stream_task.done()
        if self._session_id is None or is_open or not self._offers_stream:
            return None
        request = self._build_request(_remove_message(self._scope), "GET", b"")
        self._stream_task = self._start_task(self._read_stream(request))
        with suppress(TimeoutError):
            await asyncio.wait_for(request.is_settled.wait(), _STREAM_START_TIMEOUT)
        return request

    async def _read_stream(self, request: UpstreamRequest) -> None:
        with suppress(GuardError, ResponseOverride):
            await request.send_request(self._proxy, self.route_message)
        # Status 409 means that the server has not yet noticed the end of the previous stream.
        if 400 <= request.status < 500 and request.status != 409:
            self._offers_stream = False
        else:
            self.subscriptions.end_listeners(build_upstream_error("The stream has ended."))

    async def _send_ignoring_errors(self, http_method: str, message: bytes) -> None:
        request = self._build_request(self._scope, http_method, message)
        with suppress(GuardError, ResponseOverride):
            await request.send_request(self._proxy, lambda *_: None)

    async def _run_call(self, call: Call, message: bytes) -> None:
        error: Exception = build_upstream_error("The MCP server's response has no result.")
        try:
            if call.scope and APPROVED_CALL_SCOPE_KEY in call.scope:
                request = await self._post_approved_call(call, message)
            else:
                request = await self._post_call_with_retry(call, message)
            if request.status == 400 and request.session_id is None:
                self.is_outdated = call.method not in HANDSHAKE_METHODS
            response = request.error_response
            if response and response.id == call.id and not request.is_session_expired:
                self.route_message(response, 0)
            elif call.method == "server/discover":
                self.route_message(Envelope(call.id, error={}), 0)
            elif request.status >= 400:
                error = build_upstream_error(f"The MCP server returned HTTP {request.status}.")
        except (GuardError, ResponseOverride) as failure:
            error = failure
        finally:
            self.fail_call(call, error)

    async def _post_call_with_retry(self, call: Call, message: bytes) -> UpstreamRequest:
        request = await self._post_call(call, message)
        if request.is_session_expired:
            await self._renew_session(request.session_id)
        elif self._is_header_mismatch(call, request.error_response):
            await self._load_header_parameters()
        else:
            return request
        return await self._post_call(call, message)

    async def _post_approved_call(self, call: Call, message: bytes) -> UpstreamRequest:
        """Remove the causes of a retry in advance, because an approval allows one delivery."""
        with suppress(GuardError):
            if self._session_id is not None:
                await self.send_request("ping", {})
            elif self.is_stateless and call.method == "tools/call":
                await self._load_header_parameters()
        request = await self._post_call(call, message)
        if request.is_session_expired:
            raise build_upstream_error("The MCP server's session had expired. Call again.")
        return request

    async def _load_header_parameters(self) -> None:
        self._header_parameters = find_header_parameters(await self.list_items("tools"))

    async def _post_call(self, call: Call, message: bytes) -> UpstreamRequest:
        is_handshake = call.method in HANDSHAKE_METHODS
        if not is_handshake and self._handshake_lock.locked():
            async with self._handshake_lock:
                pass
        scope = self._scope if call.scope is None else _copy_scope(call.scope)
        if call.scope:
            scope[APPROVED_CALL_SCOPE_KEY] = call.scope.get(APPROVED_CALL_SCOPE_KEY)
        request = self._build_request(scope, "POST", message, call.method)

        def route_message(message: Envelope, byte_count: int) -> None:
            if call.method == "initialize":
                self._session_id = request.new_session_id
            self.route_message(message, byte_count, call)

        await request.send_request(self._proxy, route_message)
        return request

    def _is_header_mismatch(self, call: Call, response: Envelope | None) -> bool:
        is_tool_call = self.is_stateless and call.method == "tools/call"
        code = read_member(response.error if response else None, "code", int)
        return is_tool_call and code == HEADER_MISMATCH

    def _build_request(
        self, scope: AsgiScope, http_method: str, message: bytes, rpc_method: str = ""
    ) -> UpstreamRequest:
        headers = [*scope["headers"], (b"accept", b"application/json, text/event-stream")]
        if message:
            headers.append((b"content-type", b"application/json"))
        if self.is_stateless or rpc_method == "server/discover":
            headers.append((b"mcp-protocol-version", STATELESS_REVISION.encode()))
            headers += build_routing_headers(message, self._header_parameters)
        elif rpc_method != "initialize":
            headers.append((b"mcp-protocol-version", self.revision.encode()))
            if self._session_id is not None:
                headers.append((SESSION_HEADER, self._session_id))
        return UpstreamRequest({**scope, "method": http_method, "headers": headers}, message)


def _remove_message(scope: AsgiScope) -> AsgiScope:
    """Return `scope` without its parsed message, which references the whole request body."""
    if REQUEST_SCOPE_KEY not in scope:
        return scope
    context = replace(scope[REQUEST_SCOPE_KEY], message=EMPTY_MESSAGE, build_challenge_headers=None)
    return {**scope, REQUEST_SCOPE_KEY: context}


def _copy_scope(scope: AsgiScope) -> AsgiScope:
    """Return what the proxy reads from `scope`, without the headers that describe its message."""
    headers = [
        (name, value)
        for name, value in scope["headers"]
        if name not in _REPLACED_HEADERS and not name.startswith(b"mcp-")
    ]
    copied_scope = {"headers": headers, "query_string": scope["query_string"]}
    if REQUEST_SCOPE_KEY in scope:
        copied_scope[REQUEST_SCOPE_KEY] = scope[REQUEST_SCOPE_KEY]
    return copied_scope
