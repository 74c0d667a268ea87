"""The ASGI plumbing of the requests that the gateway makes to its own applications."""

import asyncio
from functools import partial

from authz.gateway.message_budget import create_reservation, reserve_bytes
from authz.guard.mcp import sse
from authz.guard.mcp.errors import Headers
from authz.guard.middleware.asgi_stream import AsgiEvent, Receive


def prepend_event(event: AsgiEvent, receive: Receive | None = None) -> Receive:
    """Return a callable that returns `event`, and then the events of `receive`.

    Without `receive`, no disconnect follows, so only cancellation ends the request early.
    """
    events = [event]

    async def receive_event() -> AsgiEvent:
        if events:
            return events.pop()
        return await (receive() if receive else asyncio.Future[AsgiEvent]())

    return receive_event


class ResponseParser:
    """Splits one response into messages. Limit `buffered_byte_count`, and call `close`."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: Headers = []
        # The complete body, unless the response is an event stream.
        self.body = b""
        self._body_buffer = bytearray()
        self._event_parser: sse.EventRewriter | None = None
        self._messages: list[bytes] = []
        self._reservation = create_reservation()

    @property
    def is_stream(self) -> bool:
        return self._event_parser is not None

    @property
    def buffered_byte_count(self) -> int:
        if parser := self._event_parser:
            return parser.buffered_byte_count
        return len(self._body_buffer) + len(self.body)

    def parse_event(self, event: AsgiEvent) -> list[bytes]:
        """Return the messages that `event` completes: the data of SSE events, or the whole body.

        Raise `GuardError` if the memory budget is exhausted.
        """
        # The callback references this list, because a reference to `self` would form a cycle.
        messages = self._messages
        if event["type"] == "http.response.start":
            self.status, self.headers = event["status"], event["headers"]
            if sse.is_event_stream(self.headers):
                self._event_parser = sse.EventRewriter(partial(_append_message, messages))
        elif parser := self._event_parser:
            parser.rewrite_chunk(event.get("body", b""))
            if not event.get("more_body"):
                parser.flush()
        else:
            self._body_buffer += event.get("body", b"")
            if not event.get("more_body"):
                self.body, self._body_buffer = bytes(self._body_buffer), bytearray()
                self.close()
                return [self.body]
        reserve_bytes(self._reservation, self.buffered_byte_count)
        completed_messages = messages.copy()
        messages.clear()
        return completed_messages

    def close(self) -> None:
        """Discard an incomplete message, and release its memory budget."""
        self._body_buffer = bytearray()
        self._reservation.close()


def _append_message(messages: list[bytes], data: bytes) -> bytes:
    messages.append(data)
    return b""
