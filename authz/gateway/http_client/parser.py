"""A strict parser for HTTP/1.1 responses (RFC 9112).

h11 is too slow for the gateway. httptools must not be a dependency, because Uvicorn uses it
whenever it is installed, and then accepts request headers of any size.
"""

import re
from collections.abc import Callable

from authz.gateway.http_client.errors import UpstreamError
from authz.gateway.http_client.response import UpstreamResponse

# The limit for consecutive bytes outside the body: headers, interim responses and trailers.
MAX_HEADER_BYTES = 64 * 1024

_VERSION_PREFIX = b"HTTP/1."
_TEXT = rb"[\t\x20-\x7e\x80-\xff]*+"
_FIELDS = rb"((?:[-!#$%%&'*+.^_`|~0-9A-Za-z]++:%s\r\n)*+)\r\n" % _TEXT
_match_head = re.compile(rb"HTTP/1\.([01]) ([1-9]\d\d)(?: %s)?\r\n%s" % (_TEXT, _FIELDS)).match
_match_chunk_size = re.compile(rb"([0-9A-Fa-f]{1,16})[\t ]*+(?:;%s)?\r\n" % _TEXT).match
_match_trailers = re.compile(_FIELDS).match
# This also finds the end of a section with bare line feeds, which is invalid.
_search_empty_line = re.compile(rb"\n\r?\n").search

_FRAMING_HEADERS = frozenset({b"content-length", b"transfer-encoding"})
_CHUNKED = frozenset({(b"transfer-encoding", b"chunked")})
_STATUSES_WITHOUT_BODY = frozenset({204, 304})

# A step parses the data at an index and returns the next index, or None if it needs more data.
type _Step = Callable[[HttpResponseParser, bytes, int], int | None]


class HttpResponseParser:
    """Fills `response` from the bytes of its connection."""

    def __init__(self, response: UpstreamResponse) -> None:
        self.response = response
        self.is_complete = False
        # Whether the upstream keeps the connection open, and has sent nothing after the response.
        self.is_persistent = False
        self._step: _Step = HttpResponseParser._parse_head
        self._unparsed_data = b""
        # No empty line starts before this index, so that no byte is searched repeatedly.
        self._search_index = 0
        self._header_bytes = 0
        self._is_chunked = False
        # The bytes that remain of the current chunk, or of a body with a Content-Length.
        self._remaining_bytes = 0

    def parse_data(self, data: bytes) -> None:
        """Parse the next `data`. Raise `UpstreamError` if the response is invalid."""
        data, index = self._unparsed_data + data, 0
        while index < len(data) and not self.is_complete:
            if (next_index := self._step(self, data, index)) is None:
                break
            index = next_index
        if self.is_complete:
            self.is_persistent = self.is_persistent and index == len(data)
        else:
            self._unparsed_data = data[index:]
            self._search_index = len(self._unparsed_data) - len(b"\n\r")
            self._check_header_size(len(self._unparsed_data))

    def _parse_head(self, data: bytes, index: int) -> int | None:
        if not self._has_empty_line(data, index):
            if _VERSION_PREFIX.startswith(data[index : index + len(_VERSION_PREFIX)]):
                return None
            raise _build_syntax_error()
        match = self._count_match(_match_head(data, index))
        minor_version, status, field_lines = match[1], int(match[2]), match[3]
        if status == 101:
            raise _build_syntax_error()
        if status < 200:
            return match.end()
        self.is_persistent = minor_version == b"1"
        headers, framing_headers = self.response.headers, []
        for line in field_lines.splitlines():
            name, _, value = line.partition(b":")
            name, value = header = name.lower(), value.strip(b" \t")
            headers.append(header)
            if name in _FRAMING_HEADERS:
                framing_headers.append(header)
            elif name == b"connection" and b"close" in value.lower():
                self.is_persistent = False
        self._select_framing(status, framing_headers)
        self.response.set_status(status)
        return match.end()

    def _select_framing(self, status: int, framing_headers: list[tuple[bytes, bytes]]) -> None:
        """Select how the body ends (RFC 9112 §6.3). Any ambiguity is an error."""
        match framing_headers:
            case []:
                self._step = HttpResponseParser._parse_close_delimited_body
            case [(b"content-length", length)] if length.isdigit() and len(length) < 20:
                self._step, self._remaining_bytes = (
                    HttpResponseParser._parse_sized_data,
                    int(length),
                )
                self.is_complete = self._remaining_bytes == 0
            # Werkzeug repeats an application's own header, but applies the coding once.
            case _ if {(name, value.lower()) for name, value in framing_headers} == _CHUNKED:
                self._step, self._is_chunked = HttpResponseParser._parse_chunk_size, True
            case _:
                raise _build_syntax_error()
        self.response.is_close_delimited = not framing_headers
        self.is_complete = self.is_complete or status in _STATUSES_WITHOUT_BODY

    def _parse_close_delimited_body(self, data: bytes, index: int) -> int:
        self.response.append_chunk(data[index:])
        return len(data)

    def _parse_sized_data(self, data: bytes, index: int) -> int:
        chunk = data[index : index + self._remaining_bytes]
        self.response.append_chunk(chunk)
        self._header_bytes = 0
        self._remaining_bytes -= len(chunk)
        if not self._remaining_bytes:
            self._step, self.is_complete = HttpResponseParser._parse_chunk_end, not self._is_chunked
        return index + len(chunk)

    def _parse_chunk_size(self, data: bytes, index: int) -> int | None:
        if data.find(b"\n", index) < 0:
            return None
        match = self._count_match(_match_chunk_size(data, index))
        self._remaining_bytes = size = int(match[1], 16)
        self._step = (
            HttpResponseParser._parse_sized_data if size else HttpResponseParser._parse_trailers
        )
        return match.end()

    def _parse_chunk_end(self, data: bytes, index: int) -> int | None:
        if (line_ending := data[index : index + 2]) == b"\r":
            return None
        if line_ending != b"\r\n":
            raise _build_syntax_error()
        self._step = HttpResponseParser._parse_chunk_size
        return index + 2

    def _parse_trailers(self, data: bytes, index: int) -> int | None:
        """Validate and discard the trailers, which are usually empty."""
        if not (data.startswith((b"\r\n", b"\n"), index) or self._has_empty_line(data, index)):
            return None
        match = self._count_match(_match_trailers(data, index))
        self.is_complete = True
        return match.end()

    def _has_empty_line(self, data: bytes, index: int) -> bool:
        return _search_empty_line(data, max(index, self._search_index)) is not None

    def _count_match(self, match: re.Match[bytes] | None) -> re.Match[bytes]:
        """Add `match` to the header bytes and return it. Raise `UpstreamError` if it is None."""
        if match is None:
            raise _build_syntax_error()
        self._header_bytes += match.end() - match.start()
        self._check_header_size(0)
        return match

    def _check_header_size(self, unparsed_bytes: int) -> None:
        if self._header_bytes + unparsed_bytes > MAX_HEADER_BYTES:
            raise UpstreamError(f"the response headers exceed {MAX_HEADER_BYTES} bytes")


def _build_syntax_error() -> UpstreamError:
    return UpstreamError("the response is not valid HTTP/1.1")
