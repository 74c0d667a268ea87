"""The response filter, which removes denied items from lists and marks results as private."""

import logging
import re

import msgspec
from msgspec import Raw

from authz.common.json_containers import MAX_OBJECT_KEYS, decode_object
from authz.common.json_depth import MAX_JSON_DEPTH, check_json_depth
from authz.common.memory_budget import SMALL_BUFFER_BYTES, MemoryBudget, Reservation
from authz.common.segmented_buffer import SegmentedBuffer
from authz.guard.identity import Caller
from authz.guard.list_filter import (
    MAX_RESULT_ITEMS,
    ListFilter,
    encode_filtered_message,
    has_marker,
)
from authz.guard.mcp import sse
from authz.guard.mcp.errors import INTERNAL_ERROR, GuardError, Headers, build_rpc_error
from authz.guard.mcp.message import Message
from authz.guard.mcp.methods import LIST_FIELDS
from authz.guard.policy.policy import Policy

MAX_RESULT_BYTES = 64 << 20
# The limits for all results that a process buffers. Rewriting briefly doubles a result's memory. A
# caller's limit holds two results, because the gateway can pass one result through two filters.
MAX_BUFFERED_BYTES_PER_CALLER = 2 * MAX_RESULT_BYTES
MAX_BUFFERED_BYTES = 3 * MAX_RESULT_BYTES

_ORIGINAL_BODY_HEADERS = frozenset(
    {b"content-length", b"content-encoding", b"etag", b"cache-control"}
)
_LIST_FIELD_PATTERN = re.compile(rb'"(?:%s)"\s*:\s*\[' % "|".join(LIST_FIELDS).encode())

_budget = MemoryBudget()

log = logging.getLogger("authz.guard")


class ResponseFilter:
    """Rewrites one response. A subclass overrides `_rewrite_message`.

    Call `filter_headers`, then `filter_chunk` and `release_output` for each chunk, then `close`.

    If `is_result_expected` is false, a message that cannot contain a list is forwarded unparsed.
    """

    def __init__(
        self, policy: Policy, caller: Caller, message: Message, *, is_result_expected: bool = True
    ) -> None:
        self._is_result_expected = is_result_expected
        self._policy, self._caller, self._message = policy, caller, message
        self._event_rewriter: sse.EventRewriter | None = None
        self._body_buffer: SegmentedBuffer | None = None
        self._content_length = 0
        self._reservation = Reservation(
            _budget,
            (caller.issuer, caller.subject),
            MAX_BUFFERED_BYTES_PER_CALLER,
            MAX_BUFFERED_BYTES,
        )

    def filter_headers(self, status: int, headers: Headers) -> Headers:
        """Return the headers to send, and choose between SSE, JSON and no filtering of the body."""
        if status == 202 and self._message.id is not None:
            # MCP gives this status no body, but a client can read one that a server sends anyway.
            self._is_result_expected = False
        elif not 200 <= status < 300 or status in (202, 204):
            return headers
        new_headers = [
            header for header in headers if header[0].lower() not in _ORIGINAL_BODY_HEADERS
        ]
        new_headers.append((b"cache-control", b"no-store, no-transform"))
        if sse.is_event_stream(headers):
            self._event_rewriter = sse.EventRewriter(self._rewrite_message)
            return new_headers
        if self._message.method is None:
            return headers
        self._body_buffer = SegmentedBuffer()
        for name, value in headers:
            if name.lower() == b"content-length" and value.isdigit():
                self._content_length = int(value[:18])
        new_headers = [header for header in new_headers if header[0].lower() != b"content-type"]
        return [*new_headers, (b"content-type", b"application/json")]

    @property
    def is_buffering_body(self) -> bool:
        """Whether the body is withheld until its final chunk, so the status can still change."""
        return self._body_buffer is not None

    def count_rewritten_bytes(self, chunk: bytes, has_more: bool) -> int:
        """Return the maximum number of bytes that `filter_chunk` would parse for `chunk`."""
        if has_more and not (self._event_rewriter and (b"\n" in chunk or b"\r" in chunk)):
            return 0
        return self._count_buffered_bytes() + len(chunk)

    def filter_chunk(self, chunk: bytes, has_more: bool) -> bytes:
        """Process `chunk` and return the bytes to send, which are empty while buffering.

        `has_more` is false for the final chunk. Raise `GuardError` if a result exceeds
        MAX_RESULT_BYTES or the memory budget. The response must then be terminated.
        """
        event_rewriter, body_buffer = self._event_rewriter, self._body_buffer
        if event_rewriter:
            self._reserve_bytes(event_rewriter.buffered_byte_count + len(chunk))
            output = event_rewriter.rewrite_chunk(chunk)
            return output if has_more else output + event_rewriter.flush()
        if body_buffer is None:
            return chunk
        self._reserve_bytes(max(body_buffer.byte_count + len(chunk), self._content_length))
        if has_more or body_buffer.byte_count:
            body_buffer.append(chunk)
            if has_more:
                return b""
            chunk = body_buffer.pop_content()
        return self._rewrite_message(bytes(chunk))

    def release_output(self) -> None:
        """Release the budget of the output of `filter_chunk`, once that output has been sent."""
        self._reservation.resize(self._count_buffered_bytes())

    def close(self) -> None:
        """Release the buffers and their budget. The filter must not be used afterwards."""
        # This also breaks the reference cycle through the rewriter's callback.
        self._event_rewriter = self._body_buffer = None
        self._reservation.close()

    def _count_buffered_bytes(self) -> int:
        if event_rewriter := self._event_rewriter:
            return event_rewriter.buffered_byte_count
        return self._body_buffer.byte_count if self._body_buffer else 0

    def _reserve_bytes(self, byte_count: int) -> None:
        if byte_count <= SMALL_BUFFER_BYTES:
            return
        if byte_count > MAX_RESULT_BYTES:
            # Only for status 200 do all clients report the JSON-RPC error.
            raise GuardError(
                "result_too_large", self._report_withheld_response(), 200, INTERNAL_ERROR
            )
        if not self._reservation.resize(byte_count):
            if self._body_buffer:
                self._body_buffer.clear()  # Other results can already use the released budget.
            message = (
                "The server's response was withheld: concurrent large results are limited to "
                f"{MAX_BUFFERED_BYTES_PER_CALLER >> 20} MiB per caller and "
                f"{MAX_BUFFERED_BYTES >> 20} MiB in total. The call has run. Try again shortly."
            )
            raise GuardError("too_many_results", message, 503, INTERNAL_ERROR, retry_after=2)

    def _rewrite_message(self, message_json: bytes) -> bytes:
        """Return one filtered JSON-RPC message, or a JSON-RPC error if it cannot be parsed."""
        if not self._is_result_expected and not _LIST_FIELD_PATTERN.search(message_json):
            return message_json
        try:
            check_json_depth(message_json)
            response = decode_object(message_json)
            if "result" not in response:
                if "error" in response or "method" in response:
                    return message_json
                return self._build_unreadable_response_error()
            result = decode_object(response["result"])
            filtered_lists = self._filter_lists(result, len(message_json))
            expected_field = self._message.spec.list_field
            if None in filtered_lists.values() or (expected_field and not filtered_lists):
                return self._build_unreadable_response_error()
            if not filtered_lists and "contents" not in result:
                return message_json
            # The encoder decodes each tool's `_meta`.
            return encode_filtered_message(
                response | {"result": result | filtered_lists | {"cacheScope": "private"}}
            )
        except msgspec.DecodeError:
            return self._build_unreadable_response_error()

    def _filter_lists(self, result: dict[str, Raw], message_length: int) -> dict[str, object]:
        """Return the filtered value of each list field in `result`."""
        list_filter = ListFilter(
            self._policy,
            self._caller,
            lambda added_bytes: self._reserve_bytes(message_length + added_bytes),
        )
        return {
            key: list_filter.filter_field(field, result[key])
            for key, field in LIST_FIELDS.items()
            if key in result
            and (field is self._message.spec.list_field or has_marker(field, result[key]))
        }

    def _build_unreadable_response_error(self) -> bytes:
        description = self._report_withheld_response()
        return msgspec.json.encode(build_rpc_error(self._message.id, INTERNAL_ERROR, description))

    def _report_withheld_response(self) -> str:
        """Log that the response cannot be parsed, and return the description for the client."""
        description = (
            "The server's response was withheld: the guard could not parse it as an uncompressed "
            f"MCP result of at most {MAX_RESULT_BYTES >> 20} MiB and {MAX_JSON_DEPTH} levels of "
            f"nesting, with at most {MAX_RESULT_ITEMS:,} list items and {MAX_OBJECT_KEYS:,} keys."
        )
        log.warning("%s: %s", self._message.method or "GET", description)
        return description
