"""An upstream's response, which its connection fills while one task reads it."""

import asyncio

from authz.gateway.http_client.errors import UpstreamError
from authz.gateway.timers import get_timer_queue
from authz.guard.mcp.errors import Headers

# The connection stops reading from its socket while more than this many bytes are unread.
MAX_UNREAD_BYTES = 128 * 1024


class UpstreamResponse:
    """The status, headers and body of one response. Call `close` unless it `is_at_end`."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        # Zero until the headers are complete. Header names are in lower case.
        self.status = 0
        self.headers: Headers = []
        # Whether the body ends only when the connection closes (RFC 9112 §6.3).
        self.is_close_delimited = True
        # True once `read_chunk` has returned the last part of the body.
        self.is_at_end = False
        # None once the response has ended, because the connection then serves other requests.
        self._transport: asyncio.Transport | None = transport
        self._loop = loop
        self._chunks: list[bytes] = []
        self._unread_bytes = 0
        self._failure_cause: str | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_received(self) -> bool:
        """Whether the body has ended, so that `read_chunk` does not wait."""
        return self._transport is None

    def get_header(self, name: bytes) -> bytes:
        """Return the first value of the header with the lowercase `name`, or empty bytes."""
        return next((value for other_name, value in self.headers if other_name == name), b"")

    def peek_complete_body(self) -> bytes | None:
        """Return the body if it has all arrived. Call this method before `read_chunk`."""
        if self._transport or self._failure_cause:
            return None
        return b"".join(self._chunks)

    async def wait_for_headers(self, timeout: float) -> None:
        """Raise `UpstreamError` unless the headers are complete within `timeout` seconds."""
        await self._wait_for_progress(timeout, "response")
        if not self.status:
            raise UpstreamError(self._failure_cause or "the response has no status")

    async def read_chunk(self, timeout: float | None) -> bytes:
        """Return the unread bytes of the body, which are empty only at its end.

        Raise `UpstreamError` if the body is interrupted, or is silent for `timeout` seconds.
        """
        if not self._chunks:
            if self._transport:
                await self._wait_for_progress(timeout, "data")
            if self._failure_cause and not self._chunks:
                raise UpstreamError(self._failure_cause)
        chunk, self._chunks = b"".join(self._chunks), []
        if self._transport is None:
            self.is_at_end = self._failure_cause is None
        elif self._unread_bytes > MAX_UNREAD_BYTES:
            self._transport.resume_reading()
        self._unread_bytes = 0
        return chunk

    def close(self) -> None:
        """Close the connection if the response is incomplete, which cancels an MCP call."""
        if transport := self._transport:
            self.end_body("the response was closed")
            transport.abort()

    def set_status(self, status: int) -> None:
        self.status = status
        self._wake_reader()

    def append_chunk(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._unread_bytes += len(chunk)
        if self._unread_bytes > MAX_UNREAD_BYTES and self._transport:
            self._transport.pause_reading()
        self._wake_reader()

    def end_body(self, failure_cause: str | None = None) -> None:
        """Mark the body as complete, or as interrupted by `failure_cause`."""
        if transport := self._transport:
            if self._unread_bytes > MAX_UNREAD_BYTES:
                transport.resume_reading()
            self._transport, self._failure_cause = None, failure_cause
            self._wake_reader()

    async def _wait_for_progress(self, timeout: float | None, expected: str) -> None:
        self._waiter = waiter = self._loop.create_future()
        if timeout is None:
            await waiter
            return
        timer_queue = get_timer_queue(self._loop, timeout)
        timer_queue.add_callback(self._wake_reader)
        status = self.status
        try:
            await waiter
        finally:
            timer_queue.discard_callback(self._wake_reader)
        if self._transport and self.status == status and not self._chunks:
            raise UpstreamError(f"no {expected} within {timeout:g} s", is_timeout=True)

    def _wake_reader(self) -> None:
        if (waiter := self._waiter) and not waiter.done():
            waiter.set_result(None)
