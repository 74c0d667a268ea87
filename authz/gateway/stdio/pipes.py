"""Non-blocking pipes to a child process, with bounded buffers."""

import asyncio
import os
from collections import deque
from contextlib import closing

from authz.gateway.bridge.transport import MessageDroppedError
from authz.gateway.message_budget import create_reservation

MAX_MESSAGE_BYTES = 32 << 20
MAX_UNSENT_BYTES = 16 << 20
STALL_TIMEOUT = 30

_READ_SIZE = 64 << 10
_EXCERPT_BYTES = 100
# A reader pauses for `_PAUSE_SECONDS` after `_BURST_COST`, so that a flood blocks only its writer.
_PAUSE_SECONDS = 0.01
_BURST_COST = 64


class PipeReader:
    """Reads from `descriptor`, which it owns. Only a waiting consumer causes a read."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._is_watching = self._is_closed = False
        self._lines: deque[bytes] = deque()
        self._budget = _BURST_COST

    def raise_budget(self) -> None:
        """Allow the response to one more request without a pause."""
        self._budget = min(self._budget + 8, 16 * _BURST_COST)

    async def read_chunk(self, cost: int = 1) -> bytes:
        """Return the next bytes, or b"" at the end."""
        self._budget -= cost
        if self._budget < 0:
            await self._pause_reading()
        while not self._is_closed:
            if not self._is_watching:
                self._loop.add_reader(self._descriptor, self._wake_consumer)
                self._is_watching = True
            self._waiter = self._loop.create_future()
            await self._waiter
            try:
                return b"" if self._is_closed else os.read(self._descriptor, _READ_SIZE)
            except BlockingIOError:
                continue
        return b""

    async def read_line(self) -> bytes | None:
        """Return the next line, or None at the end.

        For a line over MAX_MESSAGE_BYTES, return its two ends, joined by a NUL byte. Raise
        `OverflowError` if it continues for as many bytes again. If the memory budget is exhausted,
        raise `MessageDroppedError` with the two ends.
        """
        self._budget -= 1
        if self._budget < 0:
            await self._pause_reading()
        if len(self._lines) > 1:  # The last item is the start of an incomplete line.
            return self._lines.popleft()
        line = bytearray(self._lines.pop() if self._lines else b"")
        length, is_dropped = len(line), False
        with closing(create_reservation(self)) as reservation:
            while chunk := await self.read_chunk():
                self._lines.extend(chunk.split(b"\n"))
                length += len(self._lines[0])
                line += self._lines.popleft()
                if is_dropped or length > MAX_MESSAGE_BYTES or not reservation.resize(length):
                    is_dropped = True
                    reservation.close()
                    line[_EXCERPT_BYTES:-_EXCERPT_BYTES] = b"\0"
                if self._lines:
                    if is_dropped and length <= MAX_MESSAGE_BYTES:
                        raise MessageDroppedError(bytes(line))
                    return bytes(line)
                if length > 2 * MAX_MESSAGE_BYTES:
                    raise OverflowError
        return None

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_result(None)

    async def _pause_reading(self) -> None:
        self._budget = _BURST_COST
        await asyncio.sleep(_PAUSE_SECONDS)

    def _wake_consumer(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
        else:
            self._loop.remove_reader(self._descriptor)
            self._is_watching = False


class PipeWriter:
    """Writes to `descriptor`, which it owns."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray()
        self._is_closed = False
        self._last_write_at = 0.0

    @property
    def is_stalled(self) -> bool:
        """Whether the reader has accepted none of the buffered bytes for STALL_TIMEOUT seconds."""
        return bool(self._buffer) and self._loop.time() - self._last_write_at > STALL_TIMEOUT

    def write_line(self, line: bytes) -> None:
        """Write or buffer `line`.

        Raise `BrokenPipeError` if the pipe is closed, and `BlockingIOError` if the buffer is full.
        """
        if len(self._buffer) > MAX_UNSENT_BYTES:
            raise BlockingIOError
        if not self._is_closed:
            is_waiting = bool(self._buffer)
            self._buffer += line + b"\n"
            if not is_waiting:
                self._write_buffer()
                if self._buffer:
                    self._loop.add_writer(self._descriptor, self._resume_writing)
        if self._is_closed:
            raise BrokenPipeError

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._buffer.clear()
            self._loop.remove_writer(self._descriptor)
            os.close(self._descriptor)

    def _resume_writing(self) -> None:
        self._write_buffer()
        if not self._buffer and not self._is_closed:
            self._loop.remove_writer(self._descriptor)

    def _write_buffer(self) -> None:
        try:
            del self._buffer[: os.write(self._descriptor, self._buffer)]
            self._last_write_at = self._loop.time()
        except BlockingIOError:
            pass
        except OSError:
            self.close()
