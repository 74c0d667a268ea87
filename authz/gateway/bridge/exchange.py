"""Relays one client request to a server, and the server's messages back to the client."""

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable

from authz.gateway.bridge.calls import Call
from authz.gateway.bridge.connection import Connection
from authz.gateway.bridge.messages import (
    LOG_LEVELS,
    SUBSCRIPTION_ID_KEY,
    Envelope,
    JsonObject,
    encode_message,
    read_member,
    read_object,
)
from authz.gateway.bridge.responses import BridgeResponse
from authz.gateway.bridge.translation import find_missing_capability
from authz.gateway.errors import build_timeout_error
from authz.guard.mcp.methods import CUSTOM_METHOD, METHODS
from authz.guard.middleware.asgi_scope import AsgiScope

# After this many silent seconds a response becomes an event stream, which the guard keeps alive.
STREAM_DELAY = 10.0
# Each message restarts a call's timeout, until the call has lasted this many seconds.
MAX_CALL_SECONDS = 3600


class Exchange(ABC):
    """The logic common to clients of all revisions. `serve_request` raises `GuardError`."""

    def __init__(
        self, connection: Connection, scope: AsgiScope, request: Envelope, response: BridgeResponse
    ) -> None:
        self._connection, self._scope = connection, scope
        self._request, self._response = request, response
        self._params: JsonObject = request.params or {}
        self._meta = read_object(self._params, "_meta")
        self._params.pop("_meta", None)

    @abstractmethod
    async def serve_request(self) -> None: ...

    @abstractmethod
    def _get_log_level(self) -> str | None:
        """Return the lowest level of the log messages that the client receives, or None."""

    @abstractmethod
    def _get_capabilities(self) -> JsonObject: ...

    def _start_call(self, owner: Hashable, params: JsonObject, meta: JsonObject) -> Call:
        call = Call(self._request.method, self._scope, owner)
        if call.method == "tasks/result":
            call.task_id = read_member(params, "taskId", str)
        self._connection.start_call(call, params, meta)
        return call

    async def _relay_notifications(self, call: Call) -> Envelope:
        """Return the response to `call`, or a server request that the client supports."""
        start_time = time.monotonic()
        max_duration = max(MAX_CALL_SECONDS, self._connection.timeout)
        timeout: float | None = self._connection.timeout
        while True:
            message = await self._receive_message(call, timeout)
            if not message.method:
                return message
            if message.id is not None:
                if (name := find_missing_capability(message, self._get_capabilities())) is None:
                    return message
                call.server_request_ids.discard(message.id)
                text = f"The client has not declared the capability {name}."
                self._connection.reject_request(message.id, text)
            else:
                await self._send_notification(message)
            if METHODS.get(call.method, CUSTOM_METHOD).is_stream:
                timeout = None  # The guard ends a subscription when its token expires.
            elif time.monotonic() > start_time + max_duration:
                raise build_timeout_error(f"The call was cancelled after {max_duration:g} s.")

    async def _receive_message(self, call: Call, timeout: float | None) -> Envelope:
        remaining_seconds = timeout
        if timeout is not None and timeout > STREAM_DELAY and not self._response.is_streaming:
            if message := await call.queue.get_message(STREAM_DELAY):
                return message
            remaining_seconds = timeout - STREAM_DELAY
            if self._response.can_stream:
                await self._response.send_keep_alive()
        if message := await call.queue.get_message(remaining_seconds):
            return message
        raise self._connection.build_timeout_error()

    async def _send_notification(self, message: Envelope) -> None:
        params: JsonObject = message.params or {}
        if message.method == "notifications/progress":
            if "progressToken" not in self._meta:
                return
            params["progressToken"] = self._meta["progressToken"]
        elif message.method == "notifications/message":
            level, min_level = read_member(params, "level", str), self._get_log_level()
            if (
                min_level not in LOG_LEVELS
                or level not in LOG_LEVELS[LOG_LEVELS.index(min_level) :]
            ):
                return
        else:
            self._restore_subscription_id(params)
        if self._response.can_stream:
            await self._response.send_event(encode_message(method=message.method, params=params))

    def _restore_subscription_id(self, members: JsonObject) -> None:
        members["_meta"] = read_object(members, "_meta") | {SUBSCRIPTION_ID_KEY: self._request.id}
