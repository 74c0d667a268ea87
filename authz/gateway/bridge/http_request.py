"""One in-process request to a `ReverseProxy`, whose response is parsed as JSON-RPC messages."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from authz.gateway.bridge.messages import Envelope, parse_envelope
from authz.gateway.errors import build_upstream_error
from authz.gateway.sessions import SESSION_HEADER
from authz.gateway.subrequests import ResponseParser, prepend_event
from authz.guard.middleware.asgi_scope import PROXY_ERROR_SCOPE_KEY, AsgiApp, AsgiScope
from authz.guard.middleware.asgi_stream import AsgiEvent
from authz.guard.response_filter import MAX_RESULT_BYTES

# Receives a message and its size in bytes.
RouteMessage = Callable[[Envelope, int], None]

_MAX_SESSION_ERROR_BYTES = 1024


class UpstreamRequest:
    """The request `scope` with `body`. `send_request` sets the response's attributes."""

    def __init__(self, scope: AsgiScope, body: bytes) -> None:
        self._scope = scope
        self._receive = prepend_event({"type": "http.request", "body": body})
        self._parser = ResponseParser()
        self.session_id: bytes | None = dict(scope["headers"]).get(SESSION_HEADER)
        # Set when an event stream starts, or when any other response ends.
        self.is_settled = asyncio.Event()
        self.status = 0
        self.new_session_id: bytes | None = None
        # The JSON-RPC response in a body whose status is 400 or higher.
        self.error_response: Envelope | None = None
        self.is_session_expired = False

    async def send_request(self, proxy: AsgiApp, route_message: RouteMessage) -> None:
        """Pass each message of a successful response to `route_message`, or raise `GuardError`."""
        try:
            await proxy(self._scope, self._receive, partial(self._process_event, route_message))
        finally:
            self._parser.close()
            self.is_settled.set()
        if (error := self._scope.get(PROXY_ERROR_SCOPE_KEY)) is not None:
            if error.reason != "unknown_session":
                raise error
            self.status = 404
        if self.status >= 400:
            self._read_error(self._parser.body)

    def _read_error(self, body: bytes) -> None:
        with suppress(ValueError):
            self.error_response = parse_envelope(body)
        # The specification requires 404, but servers that follow an SDK's example return 400.
        mentions_session = b"session" in body[:_MAX_SESSION_ERROR_BYTES].lower()
        self.is_session_expired = self.session_id is not None and (
            self.status == 404 or (self.status == 400 and mentions_session)
        )

    async def _process_event(self, route_message: RouteMessage, event: AsgiEvent) -> None:
        if PROXY_ERROR_SCOPE_KEY in self._scope:
            return
        parser = self._parser
        messages = parser.parse_event(event)
        if event["type"] == "http.response.start":
            self.status = parser.status
            self.new_session_id = dict(parser.headers).get(SESSION_HEADER)
            if parser.status == 200 and parser.is_stream:
                self.is_settled.set()
        if parser.buffered_byte_count > MAX_RESULT_BYTES:
            raise build_upstream_error(
                f"The MCP server's response exceeds {MAX_RESULT_BYTES >> 20} MiB. The call has run."
            )
        for data in messages:
            if data and parser.status == 200:
                route_message(_parse_message(data), len(data))
        if parser.is_stream:
            await asyncio.sleep(0)  # The proxy does not suspend while the server floods it.


def _parse_message(data: bytes) -> Envelope:
    try:
        return parse_envelope(data)
    except ValueError:
        message = "The MCP server's response is not valid JSON-RPC. The call may have run."
        raise build_upstream_error(message) from None
