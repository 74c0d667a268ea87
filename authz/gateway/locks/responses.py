"""Removes unapproved tools and instructions from a server's responses."""

import msgspec
from msgspec import Raw

from authz.common.encoding import hash_sha256
from authz.common.json_containers import decode_object
from authz.common.json_depth import check_json_depth
from authz.common.segmented_buffer import SegmentedBuffer
from authz.gateway.bridge.messages import read_member
from authz.gateway.locks.lock import ToolLock
from authz.guard.mcp import sse
from authz.guard.mcp.errors import GuardError, Headers
from authz.guard.mcp.message import get_first_byte, normalize_json_key
from authz.guard.middleware.asgi_dispatch import ResponseOverride
from authz.guard.middleware.asgi_stream import AsgiEvent, Send, run_filter
from authz.guard.pipeline.request import RequestContext
from authz.guard.response_filter import ResponseFilter

HANDSHAKE_METHODS = frozenset({"initialize", "server/discover"})

_FILTERED_KEYS = frozenset({"result", "tools", "instructions"})
_COMMON_KEYS = _FILTERED_KEYS | {
    *("jsonrpc", "id", "method", "params", "error"),
    *("_meta", "resultType", "content", "structuredContent", "isError"),
}
_BODY_HEADERS = b"content-length", b"content-encoding", b"etag"

_encode_json = msgspec.json.Encoder().encode


def identify_viewer(request: RequestContext) -> str:
    caller, revision = request.caller, request.headers.get(b"mcp-protocol-version")
    return hash_sha256(repr((caller.issuer, caller.subject, caller.client_id, revision)))


class LockFilter(ResponseFilter):
    """Filters the response to `request`, which the backend sends through `send_event`.

    A client matches a result to its request by ID alone, so every message is filtered, whichever
    request it answers. `is_first_page` is true for a `tools/list` without a cursor.
    """

    def __init__(
        self, lock: ToolLock, request: RequestContext, send: Send, *, is_first_page: bool
    ) -> None:
        super().__init__(request.policy, request.caller, request.message)
        self._lock, self._request, self._send = lock, request, send
        self._is_first_page = is_first_page
        self._allows_plain_text = False
        self.withheld_start_event: AsgiEvent | None = None

    async def send_event(self, event: AsgiEvent) -> None:
        if event["type"] == "http.response.start":
            event = {**event, "headers": self.filter_headers(event["status"], event["headers"])}
            if self.is_buffering_body:
                self.withheld_start_event = event
                return None
            return await self._send(event)
        has_more = event.get("more_body", False)
        try:
            chunk = await run_filter(self, event.get("body", b""), has_more)
        except GuardError as error:
            raise ResponseOverride(error) from None
        if has_more and not chunk:
            return None
        if start_event := self.withheld_start_event:
            self.withheld_start_event, headers = None, start_event["headers"]
            if self._allows_plain_text and chunk.startswith(b"{"):
                headers = _replace_content_type(headers, b"application/json")
            headers.append((b"content-length", b"%d" % len(chunk)))
            await self._send({**start_event, "headers": headers})
        await self._send({"type": "http.response.body", "body": chunk, "more_body": has_more})
        if has_more:
            self.release_output()
        return None

    def filter_headers(self, status: int, headers: Headers) -> Headers:
        """Filter every body, because some clients parse it whatever its status and type."""
        if status == 204:
            return headers
        if self._request.method == "GET" and status < 300:
            headers = _replace_content_type(headers, b"text/event-stream")
        if sse.is_event_stream(headers) or (status == 200 and self._message.method):
            return super().filter_headers(200, headers)
        self._body_buffer, self._allows_plain_text = SegmentedBuffer(), True
        return [header for header in headers if header[0] not in _BODY_HEADERS]

    def _rewrite_message(self, message_json: bytes) -> bytes:
        if not message_json or (self._allows_plain_text and b"{" not in message_json):
            return message_json
        try:
            check_json_depth(message_json)
            message = _decode_members(message_json)
            if (result_json := message.get("result")) and get_first_byte(result_json) == b"{":
                result = _decode_members(result_json)
                if "tools" in result:
                    self._filter_tools(result)
                if "instructions" in result or self._message.method in HANDSHAKE_METHODS:
                    self._filter_instructions(result)
                return _encode_json(message | {"result": result})
            method = read_member(message, "method", str)
        except msgspec.DecodeError, UnicodeDecodeError:
            return self._build_unreadable_response_error()
        if method == "notifications/tools/list_changed":
            self._lock.list_change_time = self._lock.clock()
        # Encoding the decoded members removes duplicate keys.
        return _encode_json(message)

    def _filter_tools(self, result: dict[str, Raw]) -> None:
        tools = self._lock.approved.check_page(bytes(result["tools"]))
        is_complete = self._is_first_page and bytes(result.get("nextCursor", b"null")) == b"null"
        self._lock.record_tools(identify_viewer(self._request), tools, is_complete=is_complete)
        result["tools"] = tools.allowed_json
        if tools.hidden:
            _disable_caching(result)

    def _filter_instructions(self, result: dict[str, Raw]) -> None:
        instructions = read_member(result, "instructions", str)
        if self._message.method in HANDSHAKE_METHODS:
            self._lock.record_instructions(identify_viewer(self._request), instructions)
        if not (instructions and self._lock.allows_instructions(instructions)):
            result.pop("instructions", None)
            if instructions:
                _disable_caching(result)


def remove_definitions[T](document: dict[str, T]) -> dict[str, T]:
    """Return a server card without the members that a client could take for definitions."""
    return {
        key: value
        for key, value in document.items()
        if normalize_json_key(key) not in _FILTERED_KEYS
    }


def _replace_content_type(headers: Headers, content_type: bytes) -> Headers:
    other_headers = (header for header in headers if header[0] != b"content-type")
    return [(b"content-type", content_type), *other_headers]


def _disable_caching(result: dict[str, Raw]) -> None:
    """Make a client fetch `result` again, so that an approval applies at once."""
    if "ttlMs" in result:
        result["ttlMs"] = Raw(b"0")


def _decode_members(object_json: bytes | Raw) -> dict[str, Raw]:
    """Return the members, except those that a lenient parser could take for a filtered member."""
    members = decode_object(object_json)
    if _COMMON_KEYS.issuperset(members):
        return members
    return {
        key: value
        for key, value in members.items()
        if key in _COMMON_KEYS or normalize_json_key(key) not in _FILTERED_KEYS
    }
