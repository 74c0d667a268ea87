"""The differences between the messages of the 2025 revisions and the stateless revision."""

from typing import Literal

import msgspec
from msgspec import Raw

from authz.common.json_containers import JsonSizeError, decode_array
from authz.gateway.bridge.connection import Connection
from authz.gateway.bridge.messages import (
    MISSING_CAPABILITY,
    SERVER_INFO_KEY,
    TASKS_EXTENSION,
    UNSUPPORTED_REVISION,
    URL_ELICITATION_REQUIRED,
    Envelope,
    JsonObject,
    read_member,
    read_object,
)
from authz.gateway.errors import build_upstream_error
from authz.guard.list_filter import MAX_RESULT_ITEMS
from authz.guard.mcp.errors import HEADER_MISMATCH, INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND
from authz.guard.mcp.headers import STATELESS_REVISION
from authz.guard.mcp.message import get_first_byte
from authz.guard.mcp.methods import METHODS

_RESOURCE_NOT_FOUND = -32002
# The stateless revision forbids these codes of the 2025 revisions.
_REPLACEMENT_CODES: dict[int | None, int] = {
    _RESOURCE_NOT_FOUND: INVALID_PARAMS,
    URL_ELICITATION_REQUIRED: INTERNAL_ERROR,
}
_STATELESS_ERROR_STATUSES: dict[int | None, int] = {
    METHOD_NOT_FOUND: 404,
    HEADER_MISMATCH: 400,
    MISSING_CAPABILITY: 400,
    UNSUPPORTED_REVISION: 400,
}
_CACHEABLE_METHODS = frozenset(
    {"server/discover"}
    | {name for name, spec in METHODS.items() if spec.is_cacheable or spec.list_field}
)
_COMPLETE = Raw(b'"complete"')
_CAPABILITY_NAMES = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}


class _ObjectSchema(msgspec.Struct):
    type: Literal["object"]


class _SessionTool(msgspec.Struct, rename="camel"):
    output_schema: _ObjectSchema | None = None


_decode_tool = msgspec.json.Decoder(_SessionTool).decode


def describe_server(connection: Connection, *, is_stateless_client: bool) -> JsonObject:
    """Return the result of `server/discover`, or that of `initialize` without its revision."""
    capabilities = dict(connection.capabilities)
    if is_stateless_client != connection.is_stateless:
        # The two generations of tasks have different methods and results.
        capabilities.pop("tasks", None)
        if extensions := capabilities.get("extensions"):
            capabilities["extensions"] = {
                name: value for name, value in extensions.items() if name != TASKS_EXTENSION
            }
    elif tasks := capabilities.get("tasks"):
        capabilities["tasks"] = {name: value for name, value in tasks.items() if name != "list"}
    description: JsonObject = {"capabilities": capabilities}
    if connection.instructions is not None:
        description["instructions"] = connection.instructions
    if not is_stateless_client:
        return description | {"serverInfo": connection.server_info}
    description["supportedVersions"] = [STATELESS_REVISION]
    description["_meta"] = {SERVER_INFO_KEY: connection.server_info}
    return build_stateless_result("server/discover", description)


def build_stateless_result(method: str, result: JsonObject) -> JsonObject:
    """Add the members that the stateless revision requires to `result`, and return it."""
    result.setdefault("resultType", _COMPLETE)
    if method in _CACHEABLE_METHODS:
        result.setdefault("ttlMs", 0)
        # A stdio server cannot know that the gateway serves several users.
        result["cacheScope"] = "private"
    return result


def adapt_session_result(method: str, result: JsonObject) -> None:
    """Remove what would make a stateless server's `result` invalid for a 2025 client.

    Raise `GuardError` if the result's type has no equivalent.
    """
    if (result_type := read_member(result, "resultType", str)) not in (None, "complete"):
        raise build_upstream_error(
            f"The MCP server's result has the type {result_type!r:.60}, which requires a client of "
            f"revision {STATELESS_REVISION}. The call may have run."
        )
    if "structuredContent" in result and get_first_byte(result["structuredContent"]) != b"{":
        del result["structuredContent"]
    # One such tool invalidates the whole list, and an edited tool would differ from its lock.
    if method == "tools/list" and "tools" in result and get_first_byte(result["tools"]) == b"[":
        try:
            tools = decode_array(result["tools"], MAX_RESULT_ITEMS)
        except JsonSizeError as error:
            raise build_upstream_error(f"The MCP server's tools are invalid: {error}.") from None
        result["tools"] = [tool for tool in tools if _has_object_output(tool)]


def _has_object_output(tool_json: Raw) -> bool:
    try:
        _decode_tool(tool_json)
    except msgspec.DecodeError:
        return False
    return True


def build_stateless_error(error: JsonObject) -> tuple[int, JsonObject]:
    """Return the HTTP status and the JSON-RPC error for a client of the stateless revision."""
    code = read_member(error, "code", int)
    if code in _REPLACEMENT_CODES:
        return 200, error | {"code": _REPLACEMENT_CODES[code]}
    return _STATELESS_ERROR_STATUSES.get(code, 200), error


def build_url_input_result(error: JsonObject, capabilities: JsonObject) -> JsonObject | None:
    """Return the `input_required` result for the URL elicitations in a 2025 server's `error`.

    Return None for any other error, or if the client's `capabilities` do not allow the result.
    """
    if read_member(error, "code", int) != URL_ELICITATION_REQUIRED:
        return None
    elicitations = read_member(read_object(error, "data"), "elicitations", list[dict[str, Raw]])
    requests = [Envelope(method="elicitation/create", params=item) for item in elicitations or ()]
    if not requests or any(find_missing_capability(item, capabilities) for item in requests):
        return None
    input_requests = {
        f"url-{index}": {"method": request.method, "params": request.params}
        for index, request in enumerate(requests)
    }
    return {"resultType": "input_required", "inputRequests": input_requests}


def find_missing_capability(request: Envelope, capabilities: JsonObject) -> str | None:
    """Return the name of the client capability that the server's `request` lacks, or None."""
    name = _CAPABILITY_NAMES.get(request.method, request.method[:100])
    capability = capabilities.get(name)
    if request.method not in _CAPABILITY_NAMES or not isinstance(capability, dict):
        return name
    if name == "elicitation":
        mode = "url" if read_member(request.params, "mode", str) == "url" else "form"
        # An empty capability declares form mode.
        if mode not in capability and (mode == "url" or "url" in capability):
            return f"elicitation.{mode}"
    return None
