"""Serves one request from a client of a 2025 revision."""

import asyncio
import secrets
from collections.abc import Callable
from functools import partial

from authz.gateway.bridge.calls import MessageQueue
from authz.gateway.bridge.connection import Connection
from authz.gateway.bridge.exchange import Exchange
from authz.gateway.bridge.messages import (
    CAPABILITIES_KEY,
    LOG_LEVEL_KEY,
    Envelope,
    JsonObject,
    encode_message,
    read_member,
)
from authz.gateway.bridge.responses import BridgeResponse
from authz.gateway.bridge.sessions import ClientSession
from authz.gateway.bridge.translation import adapt_session_result, find_missing_capability
from authz.gateway.errors import build_upstream_error
from authz.guard.elicitation import REQUEST_STATE_KEY
from authz.guard.mcp.errors import INVALID_REQUEST, METHOD_NOT_FOUND, GuardError
from authz.guard.mcp.methods import TASK_METHOD_PREFIX
from authz.guard.middleware.asgi_scope import AsgiScope

MAX_ROUND_TRIPS = 32
MAX_PENDING_REQUESTS = 1024
# The wait, in seconds, before a retry for which the server has requested no input.
_RETRY_DELAY = 0.25


class _CallCancelledError(Exception):
    """The client has sent `notifications/cancelled`."""


class SessionExchange(Exchange):
    """Presents the `input_required` result of a stateless server as server requests."""

    def __init__(
        self,
        connection: Connection,
        scope: AsgiScope,
        request: Envelope,
        response: BridgeResponse,
        session: ClientSession,
    ) -> None:
        super().__init__(connection, scope, request, response)
        self._session = session
        # The queue on which the exchange currently waits.
        self._queue: MessageQueue | None = None
        self._is_cancelled = False

    async def serve_request(self) -> None:
        session, request_id = self._session, self._request.id
        session.cancel_callbacks[request_id] = self._cancel_call
        try:
            if self._connection.is_stateless:
                message = await self._run_round_trips()
            else:
                message = await self._run_call(self._params, self._meta)
        except _CallCancelledError:
            return await self._response.end_stream()
        finally:
            session.cancel_callbacks.pop(request_id, None)
            # While another call is in flight, a server request may belong to that call.
            if not session.cancel_callbacks:
                session.response_callbacks.clear()
        response = encode_message(id=request_id, result=message.result, error=message.error)
        del message  # A slow client must not keep two copies of the result in memory.
        return await self._response.send_final_message(response)

    def _get_log_level(self) -> str | None:
        return self._session.log_level or "debug"

    def _get_capabilities(self) -> JsonObject:
        return self._session.capabilities if self._response.can_stream else {}

    def _cancel_call(self) -> None:
        self._is_cancelled = True
        if self._queue:
            self._queue.set_error(_CallCancelledError())

    async def _run_call(self, params: JsonObject, meta: JsonObject) -> Envelope:
        """Make one call, forward the server's requests, and return the server's response."""
        if self._is_cancelled:
            raise _CallCancelledError
        call = self._start_call(self._session, params, meta)
        self._queue = call.queue
        try:
            while (message := await self._relay_notifications(call)).method:
                callback = partial(self._connection.forward_response, message.id)
                await self._send_request(message, callback)
        finally:
            self._connection.end_call(call)
        return message

    async def _send_request(
        self, request: Envelope, callback: Callable[[Envelope], object]
    ) -> None:
        """Send the server's `request` to the client, whose response is passed to `callback`."""
        request_id = secrets.token_urlsafe(12)
        callbacks = self._session.response_callbacks
        callbacks[request_id] = callback
        if len(callbacks) > MAX_PENDING_REQUESTS:
            del callbacks[next(iter(callbacks))]
        params: JsonObject = request.params or {}
        if read_member(params, "mode", str) == "url":
            params.setdefault("elicitationId", request_id)
        event = encode_message(id=request_id, method=request.method, params=params)
        await self._response.send_event(event)

    async def _run_round_trips(self) -> Envelope:
        """Call a stateless server, and retry with the client's input until the call completes."""
        if self._request.method.startswith(TASK_METHOD_PREFIX):
            description = "The gateway cannot translate tasks between protocol revisions."
            raise GuardError("not_bridged", description, 200, METHOD_NOT_FOUND)
        meta = self._meta | self._connection.build_meta()
        meta[CAPABILITIES_KEY] = self._session.capabilities
        if self._session.log_level:
            meta[LOG_LEVEL_KEY] = self._session.log_level
        params = self._params
        for _ in range(MAX_ROUND_TRIPS):
            message = await self._run_call(params, meta)
            if (result := message.result) is None:
                return message
            if read_member(result, "resultType", str) != "input_required":
                adapt_session_result(self._request.method, result)
                return message
            params = dict(self._params)
            if REQUEST_STATE_KEY in result:
                params[REQUEST_STATE_KEY] = result[REQUEST_STATE_KEY]
            if requests := read_member(result, "inputRequests", dict[str, Envelope]):
                params["inputResponses"] = {
                    key: await self._request_input(request) for key, request in requests.items()
                }
            else:
                await asyncio.sleep(_RETRY_DELAY)
        raise build_upstream_error(
            f"The MCP server still requires input after {MAX_ROUND_TRIPS} round trips."
        )

    async def _request_input(self, request: Envelope) -> JsonObject:
        """Return the client's result for `request`. Raise `GuardError` if it provides none."""
        if name := find_missing_capability(request, self._get_capabilities()):
            raise _build_input_error(f"the client has not declared the capability {name}")
        if self._is_cancelled:
            raise _CallCancelledError
        queue = self._queue = MessageQueue()
        await self._send_request(request, queue.put_message)
        timeout = self._connection.timeout
        if (reply := await queue.get_message(timeout)) is None:
            raise _build_input_error(f"the client did not respond within {timeout:g} s")
        if reply.result is None:
            raise _build_input_error(f"the client rejected {request.method}")
        return reply.result


def _build_input_error(cause: str) -> GuardError:
    description = f"The MCP server requires input, but {cause}."
    return GuardError("input_unavailable", description, 200, INVALID_REQUEST)
