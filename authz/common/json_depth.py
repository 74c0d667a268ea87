"""The nesting limit for untrusted JSON, checked before a parser reads the text.

A parser's own limit is the interpreter's recursion limit, which varies with the Python version and
with the thread's stack size. The depth is the maximum number of nested arrays and objects, so
`[{}]` has depth 2.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

import msgspec

# This limit is above the depth limits of policy conditions (64) and approval requests (32), and
# below the 201 levels that the MCP Python SDK's parser accepts.
MAX_JSON_DEPTH = 128

# The chunk size bounds the memory usage, the time for which the GIL is held, and the number of
# bytes that are scanned after the depth limit is exceeded.
_CHUNK_SIZE = 32 * 1024
_BLOCK_SIZE = 128

# As signed bytes, an opening bracket becomes 1 and a closing bracket -1.
_BRACKET_TO_DELTA = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NON_STRUCTURAL = bytes(byte for byte in range(256) if byte not in b'[]{}"')

_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode


class JsonDepthError(msgspec.DecodeError, ValueError):
    """The text exceeds the nesting limit.

    The base classes let an `except` clause for msgspec or `json` decoding errors catch this error.
    """


def decode_json[T](text: bytes | str, target_type: type[T]) -> T:
    """Decode untrusted `text` as `target_type`. Raise `msgspec.DecodeError` if it is invalid.

    Text that exceeds MAX_JSON_DEPTH raises the subclass `JsonDepthError`.
    """
    check_json_depth(text)
    return msgspec.json.decode(text, type=target_type)


def check_json_depth(text: bytes | str, max_depth: int = MAX_JSON_DEPTH) -> None:
    """Raise `JsonDepthError` if the nesting depth of `text` exceeds `max_depth`, in linear time.

    Bytes must be UTF-8. `text` need not be valid JSON: the depth is exact up to the first syntax
    error, where a parser stops.
    """
    if isinstance(text, str):
        text = text.encode("utf-8", "surrogatepass")
    if len(text) <= max_depth or _is_opening_bracket_count_within_limit(text, max_depth):
        return
    depth = 0
    for deltas in _iter_depth_deltas(text):
        for start in range(0, len(deltas), _BLOCK_SIZE):
            block = deltas[start : start + _BLOCK_SIZE]
            opening_count = block.count(1)
            # Only a block that could exceed the limit is summed bracket by bracket.
            if (
                depth + opening_count > max_depth
                and depth + max(accumulate(memoryview(block).cast("b"))) > max_depth
            ):
                raise JsonDepthError(f"the JSON exceeds the maximum nesting depth of {max_depth}")
            depth += 2 * opening_count - len(block)


def check_json_depth_in_any_encoding(data: bytes) -> None:
    """Check the depth of `data` before a library passes it to `json.loads`.

    `json.loads` accepts UTF-16 and UTF-32 as well as UTF-8.
    """
    with suppress(UnicodeDecodeError):  # `json.loads` raises the same error before it parses.
        check_json_depth(data.decode(json.detect_encoding(data), "surrogatepass"))


def _is_opening_bracket_count_within_limit(text: bytes, max_count: int) -> bool:
    """Return whether `text` has at most `max_count` opening brackets, including in strings."""
    # `replace` and `find` use memchr, which is many times faster than `count`.
    if len(text) <= _CHUNK_SIZE:
        stripped_text = text.replace(b"[", b"", max_count + 1).replace(b"{", b"", max_count + 1)
        return len(text) - len(stripped_text) <= max_count
    bracket_count = 0
    for bracket in b"[{":
        index = -1
        while (index := text.find(bracket, index + 1)) >= 0:
            bracket_count += 1
            if bracket_count > max_count:
                return False
    return True


def _iter_depth_deltas(text: bytes) -> Iterator[bytes]:
    """Yield, chunk by chunk, one signed byte for each bracket that is outside a string."""
    start, in_string = 0, False
    while chunk := text[start : start + _CHUNK_SIZE]:
        start += len(chunk)
        if (len(chunk) - len(chunk.rstrip(b"\\"))) % 2:
            start += 1  # The next chunk must not begin with the escaped character.
        if in_string and _is_string_content(chunk):
            continue
        if b"\\" in chunk:
            # Escape sequences are replaced with spaces instead of deleted, because `replace` scans
            # the chunk once if the length is unchanged, and twice otherwise.
            chunk = chunk.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        # Removing two adjacent quotes does not change whether any bracket is inside a string.
        parts = chunk.translate(_BRACKET_TO_DELTA, _NON_STRUCTURAL).replace(b'""', b"").split(b'"')
        yield b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0


def _is_string_content(chunk: bytes) -> bool:
    """Return True only if `chunk` has no unescaped quote.

    `chunk` is parsed with msgspec, which is the fastest way to scan escape sequences.
    """
    if b'"' not in chunk:
        return True
    try:
        _decode_raw(b'"%b"' % chunk)
    except msgspec.DecodeError:
        return False
    return True
