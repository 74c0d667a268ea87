"""Adds a member's prefix to the names, URIs and task IDs in the JSON that the member sends."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from authz.common.json_containers import decode_array, decode_object
from authz.common.json_depth import check_json_depth
from authz.gateway.bridge.messages import RELATED_TASK_KEY
from authz.gateway.list_limits import MAX_LIST_ITEMS
from authz.gateway.virtual.names import add_name_prefix, add_task_prefix, add_uri_prefix
from authz.guard.identity import Caller
from authz.guard.mcp.message import Message
from authz.guard.policy.policy import Policy
from authz.guard.response_filter import ResponseFilter

# The positions of strings in a JSON value. A function takes the prefix and the string, a dict
# describes an object, and a list has the pattern of an array's items.
type Pattern = Callable[[str, str], str] | dict[str, Pattern] | list[Pattern]


_EMPTY_POLICY = Policy()

_decode_string = msgspec.json.Decoder(str).decode


def _add_link_prefix(prefix: str, uri: str) -> str:
    # A client fetches a web URL itself.
    return uri if uri.startswith(("https://", "http://")) else add_uri_prefix(prefix, uri)


_RESOURCE: Pattern = {"uri": add_uri_prefix}
_TASK: dict[str, Pattern] = {"taskId": add_task_prefix}
_CONTENT_BLOCK: Pattern = {"uri": _add_link_prefix, "resource": _RESOURCE}
_RESULT: dict[str, Pattern] = _TASK | {
    "content": [_CONTENT_BLOCK],
    "contents": [_RESOURCE],
    "messages": [{"content": _CONTENT_BLOCK}],
    "task": _TASK,
    # Not every user of the virtual server has access to the member.
    "cacheScope": lambda *_: "private",
    "_meta": {RELATED_TASK_KEY: _TASK},
}
# The status of a task contains the task's result.
_STATUS: dict[str, Pattern] = _RESULT | {"result": _RESULT}
MESSAGE_PATTERN: Pattern = {"result": _STATUS, "params": _STATUS | {"uri": add_uri_prefix}}
# The pattern of an item, for each list method that a virtual server supports.
ITEM_PATTERNS: dict[str, Pattern] = {
    "tools/list": {
        "name": add_name_prefix,
        "_meta": {
            "ui": {"resourceUri": add_uri_prefix},
            "ui/resourceUri": add_uri_prefix,
            "openai/outputTemplate": add_uri_prefix,
        },
    },
    "prompts/list": {"name": add_name_prefix},
    "resources/list": _RESOURCE,
    "resources/templates/list": {"uriTemplate": add_uri_prefix},
}


def apply_pattern(value_json: Raw | bytes, pattern: Pattern, prefix: str) -> Any:
    """Return an encodable copy of `value_json`, with `prefix` added where `pattern` matches.

    Other values are not decoded. Raise `msgspec.DecodeError` if `value_json` is not JSON, or has
    too many keys or items.
    """
    try:
        if isinstance(pattern, dict):
            members = decode_object(value_json)
            for key in pattern.keys() & members.keys():
                members[key] = apply_pattern(members[key], pattern[key], prefix)
            return members
        if isinstance(pattern, list):
            # Only one item is decoded at a time.
            return [
                Raw(msgspec.json.encode(apply_pattern(item, pattern[0], prefix)))
                for item in decode_array(value_json, MAX_LIST_ITEMS)
            ]
        return pattern(prefix, _decode_string(value_json))
    except msgspec.ValidationError:
        return Raw(value_json)


def needs_prefix(message_json: bytes) -> bool:
    return b'"uri"' in message_json or b'"taskId"' in message_json


class PrefixFilter(ResponseFilter):
    """Rewrites the response of the member `prefix` to a forwarded request."""

    def __init__(self, prefix: str, caller: Caller, message: Message) -> None:
        super().__init__(_EMPTY_POLICY, caller, message)
        self._prefix = prefix

    def _rewrite_message(self, message_json: bytes) -> bytes:
        if not needs_prefix(message_json):
            return message_json
        try:
            check_json_depth(message_json)
            return msgspec.json.encode(apply_pattern(message_json, MESSAGE_PATTERN, self._prefix))
        except msgspec.DecodeError:
            return self._build_unreadable_response_error()
