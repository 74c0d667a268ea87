"""Replaces credentials in a response with asterisks, without changing the response's length."""

import logging
import re
import time
from base64 import b64encode, urlsafe_b64encode
from functools import cache, cached_property
from html.entities import codepoint2name
from typing import Protocol

import msgspec

from authz.guard.mcp.errors import Headers

# A search blocks the event loop, so its CPU time is limited, and checked after each window.
MAX_SEARCH_CPU_SECONDS = 0.2
_SEARCH_WINDOW_BYTES = 64 * 1024
# Three levels of JSON in a JSON string turn the backslash of an escape into at most this many.
_MAX_BACKSLASH_COUNT = 7
_MAX_ESCAPE_BYTES = _MAX_BACKSLASH_COUNT + len("u0026amp;quot;")
# A segment is up to 64 letters and digits, a run of backslashes, or another character.
_SEGMENT = re.compile(rb"[A-Za-z0-9]{1,64}|\\+|.")
_PREFIX_SEGMENT_COUNT = 8
# A shorter Base64 text could occur by chance.
_BASE64_PREFIX_LENGTH = 12
_NO_STORE_HEADER = b"cache-control", b"no-store, no-transform"
_ASTERISKS_AND_LINE_ENDINGS = bytes(byte if byte in b"\r\n" else ord("*") for byte in range(256))

log = logging.getLogger("authz.guard")


class Mask(Protocol):
    """Overwrites a text that has no whitespace, and at most `max_length` bytes."""

    @property
    def max_length(self) -> int: ...

    def mask_text(self, text: bytes) -> bytes: ...


class SecretMask:
    """Matches `secret` with any of its punctuation escaped for JSON, a URL or HTML, or in Base64.

    A user chooses an API key and can influence a response, so a search takes linear time: a pattern
    finds only the secret's prefix, and the remaining segments are compared without backtracking.
    The text that remains after MAX_SEARCH_CPU_SECONDS is masked completely.
    """

    def __init__(self, secret: str) -> None:
        self.secret = secret.encode()
        segments: list[bytes] = _SEGMENT.findall(self.secret)
        self._prefix_segments = segments[:_PREFIX_SEGMENT_COUNT]
        self._prefix_length = sum(map(len, self._prefix_segments))
        runs = [segment for segment in segments if segment.isalnum()]
        self._anchor = max(runs, key=len, default=b"")
        run_length = sum(map(len, runs))
        encodings = _encode_base64(self.secret)
        self._base64_prefixes = tuple({item[:_BASE64_PREFIX_LENGTH] for item in encodings})
        escaped_length = run_length + (len(secret) - run_length) * _MAX_ESCAPE_BYTES
        self.max_length = max([escaped_length, *map(len, encodings)])

    def mask_text(self, text: bytes) -> bytes:
        # `rfind` is faster than `find`, and takes linear time because its argument is short.
        for prefix in self._base64_prefixes:
            if text.rfind(prefix) >= 0:
                for encoding in _encode_base64(self.secret):
                    text = text.replace(encoding, b"*" * len(encoding))
                break
        return text if text.rfind(self._anchor) < 0 else self._mask_escaped_secret(text)

    def _mask_escaped_secret(self, text: bytes) -> bytes:
        output, index = bytearray(text), 0
        deadline = time.thread_time() + MAX_SEARCH_CPU_SECONDS
        while index < len(text):
            if time.thread_time() >= deadline:
                log.warning(
                    "The search for a credential exceeded %g s, so the last %d bytes of a response "
                    "were replaced with asterisks.",
                    MAX_SEARCH_CPU_SECONDS,
                    len(text) - index,
                )
                output[index:] = text[index:].translate(_ASTERISKS_AND_LINE_ENDINGS)
                break
            window_end = index + _SEARCH_WINDOW_BYTES
            match = self._prefix_pattern.search(text, index, window_end + self.max_length)
            if match is None or match.start() >= window_end:
                index = window_end
                continue
            index, is_complete = self._match_suffix(text, match.end())
            if is_complete:
                output[match.start() : index] = b"*" * (index - match.start())
        # The loop skips an occurrence that begins inside a partial match.
        return bytes(output).replace(self.secret, b"*" * len(self.secret))

    @cached_property
    def _prefix_pattern(self) -> re.Pattern[bytes]:
        return re.compile(
            b"".join(
                segment if segment.isalnum() else _compile_escapes(segment[0]).pattern
                for segment in self._prefix_segments
            )
        )

    def _match_suffix(self, text: bytes, index: int) -> tuple[int, bool]:
        """Return the end of the segments that match from `index`, and whether all of them do."""
        # A stored list of segments could have 18 times the size of the secret.
        for segment_match in _SEGMENT.finditer(self.secret, self._prefix_length):
            if (segment := segment_match[0]).isalnum():
                if not text.startswith(segment, index):
                    return index, False
                index += len(segment)
            elif match := _compile_escapes(segment[0]).match(text, index):
                index = match.end()
            else:
                return index, False
        return index, True


def _encode_base64(secret: bytes) -> set[bytes]:
    """Return the characters that only `secret` determines, for each offset in an encoded text."""
    encodings = {
        encode(bytes(offset) + secret)[(0, 2, 3)[offset] : (offset + len(secret)) * 4 // 3]
        for offset in range(3)
        for encode in (b64encode, urlsafe_b64encode)
    }
    return {encoding for encoding in encodings if len(encoding) >= _BASE64_PREFIX_LENGTH}


@cache
def _compile_escapes(code: int) -> re.Pattern[bytes]:
    """Return the pattern of the punctuation character `code`, or of a run of backslashes."""
    entities = b"#0?%d|#x%02x" % (code, code)
    if name := codepoint2name.get(code):
        entities += b"|" + name.encode()
    # The ampersand of an HTML escape can itself be escaped for JSON and for HTML.
    escapes = rb"(?:&|u0026)(?:amp;)?(?:%s);|u%04x|%%(?:25)?%02x" % (entities, code, code)
    choices = rb"(?:(?i:%s)|\x%02x)" % (escapes, code)
    if code == ord("\\"):
        return re.compile(choices + b"{1,64}+")
    return re.compile(rb"\\{0,%d}+%s" % (_MAX_BACKSLASH_COUNT, choices))


class Redactor(msgspec.Struct, gc=False):
    """Applies `masks` to one response, including a match that spans several chunks."""

    masks: list[Mask]
    withheld_bytes: bytes = b""

    def __repr__(self) -> str:
        return f"Redactor({self.masks!r})"

    def add_mask(self, mask: Mask) -> None:
        if mask not in self.masks:
            self.masks.append(mask)

    def redact_headers(self, headers: Headers) -> Headers:
        """Mask the values of `headers`, and forbid caching, because the response is per user."""
        new_headers, values = [], []
        for header in headers:
            if header[0].lower() != b"cache-control":
                new_headers.append(header)
                values.append(header[1])
        all_values = b" ".join(values)
        for mask in self.masks:
            if mask.mask_text(all_values) is not all_values:
                new_headers = [(name, mask.mask_text(value)) for name, value in new_headers]
        new_headers.append(_NO_STORE_HEADER)
        return new_headers

    def redact_chunk(self, chunk: bytes, has_more: bool) -> bytes:
        """Return the bytes to send. The end of a line or of the body is never withheld."""
        text = self.withheld_bytes + chunk
        for mask in self.masks:
            text = mask.mask_text(text)
        if not has_more or text.endswith(b"\n"):
            self.withheld_bytes = b""
            return text
        start = max(0, len(text) + 1 - max(mask.max_length for mask in self.masks))
        end = max(start, *(text.rfind(space, start) + 1 for space in b" \n\r"))
        self.withheld_bytes = text[end:]
        return text[:end]
