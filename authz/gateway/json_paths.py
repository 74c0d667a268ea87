"""Replaces one value in a JSON message, without decoding the other values."""

from collections.abc import Callable

import msgspec
from msgspec import Raw

from authz.guard.mcp.message import parse_object_members

JsonPath = tuple[str, ...]


def transform_json_value(text: bytes, path: JsonPath, transform: Callable[[bytes], bytes]) -> bytes:
    """Return the JSON `text` with `transform` applied to the encoded value at `path`.

    If there is no such value, or `transform` returns its argument, return the `text` object itself,
    which callers test with `is`. Raise `GuardError` if a key in `path` is ambiguous.
    """
    if not path:
        return transform(text)
    members = parse_object_members(text, path[:1]) if text.lstrip().startswith(b"{") else {}
    if path[0] not in members:
        return text
    old_value = bytes(members[path[0]])
    new_value = transform_json_value(old_value, path[1:], transform)
    return (
        text if new_value is old_value else msgspec.json.encode(members | {path[0]: Raw(new_value)})
    )
