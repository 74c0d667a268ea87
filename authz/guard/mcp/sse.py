"""Encoding, boundary tracking and streaming rewriting of server-sent events."""

import io
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable

from authz.guard.mcp.errors import Headers

KEEP_ALIVE_COMMENT = b": keep-alive\n\n"

_FORWARDED_FIELDS = frozenset({b"event", b"id", b"retry"})
_LINE_ENDINGS = b"\r", b"\n"
# A chunk is split into lines in slices of this size, which bounds the size of the temporary copies.
_SLICE_BYTES = 64 * 1024


def encode_event(data: bytes) -> bytes:
    return b"event: message\ndata: %s\n\n" % data


def split_lines(chunk: bytes) -> list[bytes]:
    """Return the lines of `chunk`, with their line endings."""
    # Most chunks of a large result have no line ending, which `find` detects 20 times faster.
    if chunk and chunk.find(b"\n") < 0 and chunk.find(b"\r") < 0:
        return [chunk]
    return chunk.splitlines(keepends=True)


def is_event_stream(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    for name, value in headers:
        if name.lower() == b"content-type":
            return value.lower().startswith(b"text/event-stream")
    return False


def is_compressed(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    return any(
        name.lower() == b"content-encoding" and value.lower() != b"identity"
        for name, value in headers
    )


def is_uncompressed_event_stream(headers: Headers) -> bool:
    return is_event_stream(headers) and not is_compressed(headers)


def can_insert_events(headers: Headers) -> bool:
    """Return whether `headers` describe an uncompressed event stream without a fixed length."""
    return is_uncompressed_event_stream(headers) and all(
        name.lower() != b"content-length" for name, _ in headers
    )


class EventBoundaryTracker:
    """Tracks whether a stream is between events, where a comment or an event can be inserted."""

    def __init__(self) -> None:
        self._is_in_line = False
        self._is_in_event = False
        self._is_after_carriage_return = False

    @property
    def is_at_boundary(self) -> bool:
        return not (self._is_in_line or self._is_in_event)

    def track_chunk(self, chunk: bytes) -> None:
        if not chunk:
            return
        if self._is_after_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._is_after_carriage_return = chunk.endswith(b"\r")
        if chunk.endswith((b"\n\n", b"\n\r\n")):
            self._is_in_line = self._is_in_event = False
            return
        for fragment in split_lines(chunk):
            if not self._is_in_line and not fragment.startswith(b":"):
                self._is_in_event = not fragment.startswith(_LINE_ENDINGS)
            self._is_in_line = not fragment.endswith(_LINE_ENDINGS)


class EventRewriter:
    """Applies `rewrite_data` to the data of each event in a stream.

    The output consists of complete events and comments. Only the current event is buffered, so
    keep-alive comments are not delayed.
    """

    def __init__(self, rewrite_data: Callable[[bytes], bytes]) -> None:
        self._rewrite_data = rewrite_data
        # Unlike a bytearray, BytesIO converts its content to bytes without a copy.
        self._line_buffer = io.BytesIO()
        self._field_buffer = io.BytesIO()
        self._data_buffer = io.BytesIO()
        self._data_line_count = 0
        self._is_after_carriage_return = False

    @property
    def buffered_byte_count(self) -> int:
        return self._line_buffer.tell() + self._field_buffer.tell() + self._data_buffer.tell()

    def rewrite_chunk(self, chunk: bytes) -> bytes:
        """Consume `chunk` and return the output that is ready to send."""
        output = io.BytesIO()
        for start in range(0, len(chunk), _SLICE_BYTES):
            chunk_slice = chunk[start : start + _SLICE_BYTES]
            if self._is_after_carriage_return:
                chunk_slice = chunk_slice.removeprefix(b"\n")
            self._is_after_carriage_return = chunk_slice.endswith(b"\r")
            for fragment in split_lines(chunk_slice):
                self._line_buffer.write(fragment.rstrip(b"\r\n"))
                if not fragment.endswith(_LINE_ENDINGS):
                    continue
                if self._line_buffer.tell():
                    self._process_line(_drain_buffer(self._line_buffer), output)
                else:
                    self._write_event(output)
        return output.getvalue()

    def flush(self) -> bytes:
        """Terminate an incomplete event at the end of the stream, and return its output."""
        return self.rewrite_chunk(b"\r\n\r\n") if self.buffered_byte_count else b""

    def _process_line(self, line: bytes, output: io.BytesIO) -> None:
        """Buffer a field, or write a comment to `output`. Lines with unknown fields are dropped."""
        line = line.removeprefix(BOM_UTF8)
        field = line[:8].partition(b":")[0]
        if field == b"data":
            if self._data_line_count:
                self._data_buffer.write(b"\n")
            self._data_line_count += 1
            value_index = len(b"data: " if line.startswith(b"data: ") else b"data:")
            self._data_buffer.write(memoryview(line)[value_index:])
        elif field in _FORWARDED_FIELDS:
            self._field_buffer.writelines((line, b"\n"))
        elif line.startswith(b":"):
            output.writelines((line, b"\n"))

    def _write_event(self, output: io.BytesIO) -> None:
        output.write(_drain_buffer(self._field_buffer))
        line_count, self._data_line_count = self._data_line_count, 0
        if line_count:
            data = _drain_buffer(self._data_buffer)
            if len(data) >= line_count:  # The data has more than its line separators.
                data = self._rewrite_data(data)
            output.writelines((b"data: ", data.replace(b"\n", b"\ndata: "), b"\n"))
        output.write(b"\n")


def _drain_buffer(buffer: io.BytesIO) -> bytes:
    """Return the content of `buffer`, and empty `buffer`."""
    content = buffer.getvalue()
    buffer.seek(0)
    buffer.truncate()
    return content
