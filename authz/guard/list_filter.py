"""Removes the items that a caller cannot use from a list, and publishes each tool's scopes."""

import functools
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Raw

from authz.common.json_containers import MAX_UNCOUNTED_BYTES, decode_array, decode_object
from authz.guard.identity import Caller
from authz.guard.mcp.message import get_first_byte
from authz.guard.mcp.methods import LIST_FIELDS, LIST_METHODS, ListField
from authz.guard.policy.evaluation import can_use_target, can_use_template, find_target_scopes
from authz.guard.policy.policy import Policy
from authz.guard.policy.targets import resolve_directory

# The limit for all lists of one result, and separately for the files of each skill.
MAX_RESULT_ITEMS = 500_000

# OpenAI's Apps SDK reads this member of a tool, and its copy in the tool's `_meta`.
_SCHEMES_KEY = "securitySchemes"
_SCHEMES_OVERHEAD_BYTES = len(f',"{_SCHEMES_KEY}":,"_meta":{{"{_SCHEMES_KEY}":}}')
_DIRECTORY_MIME_TYPE = "inode/directory"
_SCHEMES_CACHE_SIZE = 256
# The growth of a result is reported in steps of this many bytes.
_GROWTH_STEP_BYTES = 64 * 1024


class _SecurityScheme(msgspec.Struct):
    scopes: tuple[str, ...] = ()


_decode_string = msgspec.json.Decoder(str).decode
_decode_schemes = msgspec.json.Decoder(list[_SecurityScheme]).decode


class _ScopedTool:
    """A tool that gains its `schemes` during encoding, so that a list is not copied twice."""

    __slots__ = ("schemes", "tool_json")

    def __init__(self, tool_json: Raw, schemes: Raw) -> None:
        self.tool_json, self.schemes = tool_json, schemes

    def build_members(self) -> object:
        tool, schemes_member = decode_object(self.tool_json), {_SCHEMES_KEY: self.schemes}
        return tool | schemes_member | {"_meta": _decode_meta(tool) | schemes_member}


def encode_filtered_message(message: object) -> bytes:
    """Encode a `message` that contains the values returned by `ListFilter.filter_field`."""
    return msgspec.json.encode(message, enc_hook=_ScopedTool.build_members)


def has_marker(field: ListField, value_json: Raw) -> bool:
    """Return whether `value_json` is a value of `field`, and not another use of its key.

    Raise `JsonSizeError` if it has too many items or keys to be inspected.
    """
    if field.marker_key is None:
        return True
    with suppress(msgspec.ValidationError):
        items = [value_json] if field.is_single_item else decode_array(value_json, MAX_RESULT_ITEMS)
        return any(field.marker_key in decode_object(item) for item in items)
    return False


class ListFilter:
    """Filters the lists of one result for `caller`.

    `reserve_growth` is called with the number of bytes that the filter has added to the result.
    """

    def __init__(
        self, policy: Policy, caller: Caller, reserve_growth: Callable[[int], None]
    ) -> None:
        self._policy, self._caller, self._reserve_growth = policy, caller, reserve_growth
        self._added_bytes = self._reserved_bytes = self._item_count = 0

    def filter_field(self, field: ListField, value_json: Raw) -> object:
        """Return the allowed part of `value_json`, or None for a denied single item.

        Raise `msgspec.DecodeError` if `value_json` is malformed or has too many values.
        """
        filter_item = self._filter_tool if field.target_kind == "tools" else self._filter_item
        if field.is_single_item:
            return filter_item(field, value_json)
        items = (filter_item(field, item) for item in self._decode_items(value_json))
        return [item for item in items if item is not None]

    def _decode_items(self, items_json: Raw) -> list[Raw]:
        items = decode_array(items_json, MAX_RESULT_ITEMS - self._item_count)
        self._item_count += len(items)
        return items

    def _filter_item(self, field: ListField, item_json: Raw) -> object:
        item = decode_object(item_json)
        if not self._can_use_item(field, item):
            return None
        files_json = item.get(field.files_key) if field.files_key else None
        # A generated skill has the string "dynamic" instead of an array.
        if files_json is None or get_first_byte(files_json) == b'"':
            return item_json
        files = decode_array(files_json, MAX_RESULT_ITEMS)
        allowed_files = [
            file for file in files if self._filter_item(LIST_FIELDS["resources"], file)
        ]
        if len(allowed_files) == len(files):
            return item_json
        return Raw(msgspec.json.encode(item | {field.files_key: allowed_files}))

    def _can_use_item(self, field: ListField, item: dict[str, Raw]) -> bool:
        policy, name = self._policy, _decode_string(item.get(field.name_key, b""))
        if field.is_template:
            return can_use_template(policy, self._caller, name)
        target = field.target_kind, name
        if field.target_kind == "events" and not policy.has_event_rules:
            target = "methods", LIST_METHODS[field.key]
        elif field.target_kind == "resources" and _is_directory(item):
            target = resolve_directory(policy, name)
        return can_use_target(policy, self._caller, target)

    def _filter_tool(self, field: ListField, tool_json: Raw) -> object:
        tool, caller = decode_object(tool_json), self._caller
        name = _decode_string(tool.get(field.name_key, b""))
        scopes = find_target_scopes(self._policy, caller, (field.target_kind, name))
        if not scopes:
            return None if scopes is None else tool_json
        # The application may check scopes itself. Those of another issuer cannot be requested.
        for scope in _parse_declared_scopes(tool):
            if scope in caller.scopes or scope in caller.obtainable_scopes:
                scopes += (scope,)
        schemes = _encode_schemes(scopes)
        self._added_bytes += 2 * len(schemes) + _SCHEMES_OVERHEAD_BYTES
        if self._added_bytes > self._reserved_bytes:
            self._reserved_bytes = self._added_bytes + _GROWTH_STEP_BYTES
            self._reserve_growth(self._reserved_bytes)
        return _ScopedTool(tool_json, schemes)


def _is_directory(resource: dict[str, Raw]) -> bool:
    mime_type = bytes(resource.get("mimeType", b""))
    return mime_type.startswith(b'"inode') and _decode_string(mime_type) == _DIRECTORY_MIME_TYPE


def _decode_meta(tool: dict[str, Raw]) -> dict[str, Raw]:
    meta_json = tool.get("_meta")
    return decode_object(meta_json) if meta_json and get_first_byte(meta_json) == b"{" else {}


def _parse_declared_scopes(tool: dict[str, Raw]) -> list[str]:
    """Return the scopes in the application's own `securitySchemes`, if valid and small."""
    schemes_json = tool.get(_SCHEMES_KEY) or _decode_meta(tool).get(_SCHEMES_KEY)
    if schemes_json and len(schemes_json) <= MAX_UNCOUNTED_BYTES:
        with suppress(msgspec.DecodeError):
            schemes = _decode_schemes(schemes_json)
            return sorted({scope for scheme in schemes for scope in scheme.scopes})
    return []


@functools.lru_cache(_SCHEMES_CACHE_SIZE)
def _encode_schemes(scopes: tuple[str, ...]) -> Raw:
    return Raw(msgspec.json.encode([{"type": "oauth2", "scopes": list(dict.fromkeys(scopes))}]))
