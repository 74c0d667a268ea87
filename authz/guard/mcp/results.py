"""Classifies the JSON-RPC response in a body that arrives in chunks, without buffering the body."""

import re
import zlib
from typing import Literal

from authz.guard.mcp.json_boundaries import JsonBoundaryTracker
from authz.guard.mcp.sse import split_lines

# `error` is a JSON-RPC error or a result with `isError`. `missing` means that the body has no
# complete response, and `unknown` that the body cannot be read.
ResultKind = Literal["success", "error", "missing", "unknown"]

SUPPORTED_ENCODINGS = (b"gzip", b"deflate", b"identity")
MAX_DECOMPRESSED_BYTES = 64 << 20

_MAX_HEAD_BYTES = 16 * 1024
_PLAIN_HEAD_BYTES = 512
_OVERLAP_BYTES = 64
_SLICE_BYTES = 64 * 1024
_LINE_ENDINGS = b"\r", b"\n"
_DATA_FIELD = b"data:"
# Skips scalar members such as `jsonrpc` and `id`, up to the key that gives the message's type.
_match_message_type = re.compile(
    rb'\s*+\{\s*+(?:"[^"]*+"\s*+:\s*+(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"|[-+.\w]++)\s*+,\s*+)*?'
    rb'"(result|error|method|params)"\s*+:\s*+[^n]'
).match
# The quotes inside a string are escaped, so this matches only a member of an object.
_ERROR_FLAG = re.compile(rb'"isError"(?<!\\"isError")\s*:\s*true')
# The envelope and the result enclose the flag.
_ERROR_FLAG_DEPTH = 2


def is_plain_success(body: bytes, is_complete: bool) -> bool:
    """Return True only if `body`, so far, has a complete result without an error.

    This recognizes the usual response several times faster than a scanner.
    """
    if body[:1] == b"{":
        if not is_complete or body[-1:] != b"}":
            return False
    elif not body.endswith((b"}\n\n", b"}\r\n\r\n")):
        return False
    # The key belongs to the first message's envelope if no other object opens before it.
    index = body.find(b'"result":{', 0, _PLAIN_HEAD_BYTES)
    if index < 0 or body.count(b"{", 0, index) != 1:
        return False
    # `rfind` is about 40% faster than `find`.
    index = body.rfind(b'"isError"')
    return index < 0 or (
        body.startswith(b'"isError":false', index) and body.rfind(b'"isError"', 0, index) < 0
    )


class MessageScanner:
    """Classifies one JSON-RPC message.

    The depth of an `isError` member is the number of objects that close after it. Nesting is
    therefore tracked only from the first such member on, and most results need only a search.
    """

    __slots__ = ("_head", "_min_flag_depth", "_nesting", "_overlap", "_type")

    def __init__(self) -> None:
        self._head = self._overlap = self._type = b""
        self._nesting: JsonBoundaryTracker | None = None
        self._min_flag_depth = 0

    def scan_chunk(self, chunk: bytes) -> None:
        if not self._type:
            chunk = self._head + chunk
            if match := _match_message_type(chunk):
                self._type = match[1]
            elif len(chunk) > _MAX_HEAD_BYTES:
                self._type = b"unknown"
            else:
                self._head = chunk
        if self._type == b"result":
            text = self._overlap + chunk
            if self._nesting is not None or text.rfind(b"isError") >= 0:
                self._track_error_flags(text, len(self._overlap))
            self._overlap = text[-_OVERLAP_BYTES:]

    def get_result_kind(self) -> ResultKind:
        """Return the kind of the message, after its final chunk."""
        if self._type != b"result":
            if self._type == b"error":
                return "error"
            return "unknown" if self._type == b"unknown" else "missing"
        if self._overlap.rstrip()[-1:] not in b"}":
            return "missing"
        if self._nesting and self._min_flag_depth - self._nesting.depth == _ERROR_FLAG_DEPTH:
            return "error"
        return "success"

    def _track_error_flags(self, text: bytes, start: int) -> None:
        """Track the flags that end after `start`, which is the index of the first new byte."""
        for match in _ERROR_FLAG.finditer(text):
            if match.end() <= start:
                continue
            if self._nesting is None:
                self._nesting = JsonBoundaryTracker()
            else:
                self._nesting.track_chunk(text[start : match.end()])
                self._min_flag_depth = min(self._min_flag_depth, self._nesting.depth)
            start = match.end()
        if self._nesting is not None:
            self._nesting.track_chunk(text[start:])


class EventStreamScanner:
    """Classifies the first response in an event stream, and skips notifications and requests."""

    __slots__ = ("_is_after_carriage_return", "_is_data", "_kind", "_line_start", "_message")

    def __init__(self) -> None:
        self._kind: ResultKind = "missing"
        self._message: MessageScanner | None = None
        # None until `_line_start` is long enough to identify the current line's field.
        self._is_data: bool | None = None
        self._line_start = b""
        self._is_after_carriage_return = False

    def scan_chunk(self, chunk: bytes) -> None:
        if not chunk or self._kind != "missing":
            return
        if self._is_after_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._is_after_carriage_return = chunk.endswith(b"\r")
        for fragment in split_lines(chunk):
            is_line_end, data = fragment.endswith(_LINE_ENDINGS), fragment
            if self._is_data is None:
                line, self._line_start = self._line_start + fragment, b""
                if line.startswith(_LINE_ENDINGS):
                    self._end_event()
                elif len(line) < len(_DATA_FIELD) and not is_line_end:
                    self._line_start = line
                else:
                    self._is_data, data = line.startswith(_DATA_FIELD), line[len(_DATA_FIELD) :]
            if self._is_data:
                self._message = self._message or MessageScanner()
                self._message.scan_chunk(data)
            if is_line_end:
                self._is_data = None

    def get_result_kind(self) -> ResultKind:
        """Return the kind of the first complete response so far."""
        return self._kind

    def _end_event(self) -> None:
        if self._message is not None and self._kind == "missing":
            self._kind = self._message.get_result_kind()
        self._message = None


class DecompressingScanner:
    """Passes up to MAX_DECOMPRESSED_BYTES of a gzip or deflate body to `scanner`."""

    def __init__(self, scanner: MessageScanner | EventStreamScanner) -> None:
        self._scanner = scanner
        # Adding 32 selects the gzip or zlib format by its header.
        self._decompressor = zlib.decompressobj(zlib.MAX_WBITS + 32)
        self._remaining_bytes = MAX_DECOMPRESSED_BYTES

    def scan_chunk(self, chunk: bytes) -> None:
        try:
            while self._remaining_bytes > 0 and not self._decompressor.eof:
                if not (output := self._decompressor.decompress(chunk, _SLICE_BYTES)):
                    return
                self._remaining_bytes -= len(output)
                self._scanner.scan_chunk(output)
                chunk = self._decompressor.unconsumed_tail
        except zlib.error:
            self._remaining_bytes = 0

    def get_result_kind(self) -> ResultKind:
        return self._scanner.get_result_kind() if self._remaining_bytes > 0 else "unknown"


ResultScanner = MessageScanner | EventStreamScanner | DecompressingScanner
