"""The headers that repeat parts of a request's body in the stateless revision."""

import base64
import re
from collections.abc import Iterable, Iterator
from functools import reduce

from authz.gateway.bridge.messages import JsonObject, parse_envelope, read_member, read_object
from authz.guard.mcp.errors import Headers
from authz.guard.mcp.methods import CUSTOM_METHOD, METHODS

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

# The path of each argument that has an `x-mcp-header` annotation, by tool name and header name.
HeaderParameters = dict[str, dict[str, tuple[str, ...]]]


def find_header_parameters(tools: Iterable[JsonObject]) -> HeaderParameters:
    return {
        str(tool.get("name")): dict(_find_annotations(tool.get("inputSchema"), ()))
        for tool in tools
    }


def build_routing_headers(message: bytes, parameters: HeaderParameters) -> Headers:
    """Return Mcp-Method, Mcp-Name and the Mcp-Param headers for the request `message`."""
    request = parse_envelope(message)
    if not request.method:
        return []
    headers = [(b"mcp-method", encode_header_value(request.method))]
    spec = METHODS.get(request.method, CUSTOM_METHOD)
    if not (spec.name_header and spec.target_parameter):
        return headers
    name = read_member(request.params, spec.target_parameter, str) or ""
    headers.append((b"mcp-name", encode_header_value(name)))
    if request.method == "tools/call" and (paths := parameters.get(name)):
        arguments = read_object(request.params, "arguments")
        for header_name, path in paths.items():
            members = reduce(read_object, path[:-1], arguments)
            value = read_member(members, path[-1], object) if path else None
            if isinstance(value, str | int | float):
                text = str(value).lower() if isinstance(value, bool) else str(value)
                headers.append((f"mcp-param-{header_name}".encode(), encode_header_value(text)))
    return headers


def encode_header_value(value: str) -> bytes:
    """Return `value` as ASCII, in the Base64 format if it is not safe in a header."""
    is_safe = value.isascii() and value.isprintable() and value == value.strip()
    if is_safe and not (value.startswith("=?base64?") and value.endswith("?=")):
        return value.encode()
    return b"=?base64?%s?=" % base64.b64encode(value.encode())


def _find_annotations(
    schema: object, path: tuple[str, ...]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the lowercase header name and the path of each annotated property in `schema`."""
    if not isinstance(schema, dict):
        return
    if isinstance(name := schema.get("x-mcp-header"), str) and _HEADER_NAME.fullmatch(name):
        yield name.lower(), path
    if isinstance(properties := schema.get("properties"), dict):
        for key, property_schema in properties.items():
            yield from _find_annotations(property_schema, (*path, key))
