"""JSON-RPC messages whose values stay undecoded, so that unknown fields pass through unchanged."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from authz.common.json_containers import (
    MAX_UNCOUNTED_BYTES,
    CountedKey,
    decode_object,
    decode_with_key_limit,
)
from authz.common.json_depth import check_json_depth
from authz.guard.mcp.message import get_first_byte

# The revisions in which a client starts with `initialize`, newest first.
SESSION_REVISIONS = "2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_ID_KEY = "io.modelcontextprotocol/subscriptionId"
RELATED_TASK_KEY = "io.modelcontextprotocol/related-task"
TASKS_EXTENSION = "io.modelcontextprotocol/tasks"

URL_ELICITATION_REQUIRED = -32042
MISSING_CAPABILITY = -32021
UNSUPPORTED_REVISION = -32022
LOG_LEVELS = "debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"
# A decoded value needs many times the memory of its text. Commas approximate the number of values.
MAX_DECODED_COMMAS = 20_000

# The members of a JSON object. A value is either `Raw` or decoded.
JsonObject = dict[str, Any]


class Envelope(msgspec.Struct, gc=False):
    """A request, notification or response. `method` is empty in a response."""

    id: int | str | None = None
    method: str = ""
    params: dict[str, Raw] | None = None
    result: dict[str, Raw] | None = None
    error: dict[str, Raw] | None = None


class _CountedEnvelope(Envelope, gc=False):
    params: dict[CountedKey, Raw] | None = None  # type: ignore[assignment]
    result: dict[CountedKey, Raw] | None = None  # type: ignore[assignment]
    error: dict[CountedKey, Raw] | None = None  # type: ignore[assignment]


encode_json = msgspec.json.Encoder().encode
_decode_envelope = msgspec.json.Decoder(Envelope).decode


def parse_envelope(data: bytes) -> Envelope:
    """Parse the untrusted `data`. Raise `ValueError` unless it is one JSON-RPC message."""
    check_json_depth(data)
    if not data.isascii():
        data.decode()  # msgspec does not validate the UTF-8 in a Raw value.
    if len(data) <= MAX_UNCOUNTED_BYTES:
        envelope = _decode_envelope(data)
    else:
        envelope = decode_with_key_limit(data, _CountedEnvelope)
    if not envelope.method and (envelope.result is None) == (envelope.error is None):
        raise ValueError("a message must have a method, a result or an error")
    return envelope


def encode_message(**members: object) -> bytes:
    """Return a JSON-RPC message on one line, without the `members` that are None."""
    message: JsonObject = {"jsonrpc": "2.0"}
    for name, value in members.items():
        if value is not None:
            message[name] = value
    # A Raw value keeps its whitespace, and a line break would start another message.
    return encode_json(message).replace(b"\n", b" ").replace(b"\r", b" ")


def read_member[T](members: Mapping[str, Raw] | None, key: str, value_type: type[T]) -> T | None:
    """Return the decoded member `key`, or None if it is absent or does not have `value_type`.

    An object or array with over MAX_DECODED_COMMAS commas also gives None.
    """
    if members is None or key not in members or _is_too_large_to_decode(members[key]):
        return None
    try:
        return msgspec.json.decode(members[key], type=value_type)
    except msgspec.DecodeError:
        return None


def _is_too_large_to_decode(value_json: Raw) -> bool:
    return (
        len(value_json) > MAX_DECODED_COMMAS
        and get_first_byte(value_json) != b'"'
        and bytes(value_json).count(b",") > MAX_DECODED_COMMAS
    )


def read_object(members: Mapping[str, Raw] | None, key: str) -> JsonObject:
    """Return the undecoded members of the object at `key`. Any other value gives an empty dict."""
    if members is None or key not in members:
        return {}
    try:
        return decode_object(members[key])
    except msgspec.DecodeError:
        return {}
