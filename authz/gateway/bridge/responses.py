"""The response to one client request: plain JSON, unless there is something to stream."""

from contextlib import closing

import msgspec

from authz.gateway.errors import build_upstream_error
from authz.gateway.message_budget import create_reservation, reserve_bytes
from authz.gateway.messages import MessageTranslator
from authz.gateway.responses import ProxyResponse
from authz.guard.identity import Caller
from authz.guard.mcp import sse
from authz.guard.mcp.errors import GuardError
from authz.guard.middleware.asgi_scope import AsgiScope


class BridgeResponse:
    """Writes JSON-RPC messages to `response`, with their task IDs and states bound to `caller`."""

    def __init__(
        self,
        scope: AsgiScope,
        response: ProxyResponse,
        translator: MessageTranslator,
        caller: Caller,
        request_byte_count: int,
    ) -> None:
        self.request_byte_count = request_byte_count
        self._scope, self._response = scope, response
        self._translator, self._caller = translator, caller
        self.is_streaming = False

    @property
    def can_stream(self) -> bool:
        accept = dict(self._scope["headers"]).get(b"accept", b"*/*")
        return self.is_streaming or b"text/event-stream" in accept or b"*/*" in accept

    async def start_stream(self) -> None:
        if not self.is_streaming:
            self.is_streaming = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
            await self._response.send_headers(200, headers)

    async def send_keep_alive(self) -> None:
        """Start the event stream with a comment, because a server may delay bare headers."""
        await self.start_stream()
        await self._response.send_chunk(sse.KEEP_ALIVE_COMMENT, True)

    async def send_event(self, message: bytes) -> None:
        """Send a notification or a server request."""
        await self.start_stream()
        await self._send_chunk(sse.encode_event(self._sign_message(message)), True)

    async def send_final_message(self, message: bytes, status: int = 200) -> None:
        message = self._sign_message(message)
        if self.is_streaming:
            return await self._send_chunk(sse.encode_event(message), False)
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(message)),
        ]
        await self._response.send_headers(status, headers)
        return await self._send_chunk(message, False)

    async def end_stream(self) -> None:
        """End the response as an event stream without a JSON-RPC response."""
        await self.start_stream()
        await self._response.send_chunk(b"", False)

    async def _send_chunk(self, chunk: bytes, has_more: bool) -> None:
        """Send `chunk`, which stays in memory for as long as the client takes to read it."""
        with closing(create_reservation()) as reservation:
            reserve_bytes(reservation, len(chunk))
            await self._response.send_chunk(chunk, has_more)

    def _sign_message(self, message: bytes) -> bytes:
        try:
            return self._translator.sign_message(message, self._caller)
        except msgspec.DecodeError, GuardError:
            description = "The MCP server sent an invalid task ID or requestState."
            raise build_upstream_error(description) from None
