"""Translates the task IDs and `requestState` values in the messages that the gateway forwards."""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from authz.gateway.outline import RequestOutline
from authz.gateway.request_state import RequestStateTranslator
from authz.gateway.tasks import TaskIdTranslator
from authz.guard.identity import Caller
from authz.guard.mcp import sse
from authz.guard.mcp.errors import GuardError, Headers
from authz.guard.mcp.message import EMPTY_MESSAGE, Message, parse_message
from authz.guard.policy.policy import Policy
from authz.guard.response_filter import ResponseFilter

# An `input_required` result is recognized by one of its large members within this many bytes.
INSPECTED_PREFIX_BYTES = 64 * 1024

_EMPTY_POLICY = Policy()

MessageSigner = Callable[[bytes, Caller], bytes]
# Receives the response's body if all of it has arrived, and otherwise None.
FilterSelector = Callable[[bytes | None], ResponseFilter | None]


class MessageTranslator:
    """Verifies the signed values in a request, and selects the filter that signs its response."""

    def __init__(self, key: str, resource: str) -> None:
        self._task_translator = TaskIdTranslator(key, resource)
        self._state_translator = RequestStateTranslator(key, resource)
        self._signers = self._task_translator.sign_task_ids, self._state_translator.sign_state

    def translate_request(
        self,
        method: str,
        body: bytes,
        outline: RequestOutline,
        headers: dict[str, str],
        caller: Caller,
    ) -> tuple[bytes, FilterSelector]:
        """Return `body` with the upstream's values, and the selector of the response's filter.

        `method` is the HTTP method. Mcp-Name is updated in `headers`. Raise `GuardError` if the
        request contains a value that was not issued to `caller`.
        """
        if not body:
            if method != "GET":
                return body, _select_no_filter
            return body, lambda _: _SigningFilter(self._signers, caller, EMPTY_MESSAGE)
        if outline.may_have_signed_values():
            body = self._state_translator.unwrap_state(body, caller)
            message = parse_message(body)
            body, may_return_task = self._task_translator.unwrap_task_ids(
                message, body, headers, caller
            )
            if may_return_task:
                return body, lambda _: _SigningFilter(self._signers, caller, message)
        # The guard requires Mcp-Method in every revision that has `requestState`.
        if "mcp-method" in headers and outline.spec.is_round_trip:
            return body, partial(self._select_state_filter, outline, caller)
        return body, _select_no_filter

    def _select_state_filter(
        self, outline: RequestOutline, caller: Caller, response_body: bytes | None
    ) -> ResponseFilter | None:
        if response_body is not None and not _may_require_input(response_body):
            return None
        signers = (self._state_translator.sign_state,)
        return _InputRequiredFilter(signers, caller, outline.build_message())

    def unwrap_request(self, body: bytes, outline: RequestOutline, caller: Caller) -> bytes:
        """Return `body` with the upstream's values, as `translate_request` does."""
        if not outline.may_have_signed_values():
            return body
        body = self._state_translator.unwrap_state(body, caller)
        return self._task_translator.unwrap_task_ids(parse_message(body), body, {}, caller)[0]

    def sign_message(self, message_json: bytes, caller: Caller) -> bytes:
        """Return one complete message from the upstream with its values signed for `caller`."""
        for sign_values in self._signers:
            message_json = sign_values(message_json, caller)
        return message_json


def _select_no_filter(_response_body: bytes | None) -> None:
    return None


def _may_require_input(message_json: bytes) -> bool:
    return b'"requestState"' in message_json or b'"inputRequests"' in message_json


class _SigningFilter(ResponseFilter):
    """Applies `signers` to each message that an upstream sends to `caller`."""

    def __init__(self, signers: Sequence[MessageSigner], caller: Caller, message: Message) -> None:
        super().__init__(_EMPTY_POLICY, caller, message)
        self._signers = signers

    def _rewrite_message(self, message_json: bytes) -> bytes:
        try:
            for sign_message in self._signers:
                message_json = sign_message(message_json, self._caller)
        except msgspec.DecodeError, GuardError:
            return self._build_unreadable_response_error()
        return message_json


class _InputRequiredFilter(_SigningFilter):
    """Rewrites only a message that may be an `input_required` result, and streams the others.

    A state that this filter misses stays unsigned, so the gateway accepts it from no caller.
    """

    def __init__(self, signers: Sequence[MessageSigner], caller: Caller, message: Message) -> None:
        super().__init__(signers, caller, message)
        self._is_enabled = False
        self._boundary_tracker: sse.EventBoundaryTracker | None = None
        # The start of the current message, until `_should_rewrite` is set for that message.
        self._prefix = bytearray()
        self._should_rewrite: bool | None = None

    def filter_headers(self, status: int, headers: Headers) -> Headers:
        if status != 200 or sse.is_compressed(headers):
            return headers
        self._is_enabled = True
        super().filter_headers(status, headers)
        if sse.is_event_stream(headers):
            self._boundary_tracker = sse.EventBoundaryTracker()
        return [header for header in headers if header[0] != b"content-length"]

    def filter_chunk(self, chunk: bytes, has_more: bool) -> bytes:
        if not self._is_enabled:
            return chunk
        if (tracker := self._boundary_tracker) is None:
            return self._filter_fragment(chunk, not has_more, has_more)
        output = []
        for line in sse.split_lines(chunk):
            tracker.track_chunk(line)
            output.append(self._filter_fragment(line, tracker.is_at_boundary, True))
        if not has_more:
            output.append(self._filter_fragment(b"", True, False))
        return b"".join(output)

    def _filter_fragment(self, fragment: bytes, ends_message: bool, has_more: bool) -> bytes:
        """Process a part of one JSON body or event, and return the bytes to send."""
        if self._should_rewrite is None:
            self._prefix += fragment
            if not ends_message and len(self._prefix) < INSPECTED_PREFIX_BYTES:
                return b""
            fragment, self._prefix = bytes(self._prefix), bytearray()
            self._should_rewrite = _may_require_input(fragment)
        if self._should_rewrite:
            fragment = super().filter_chunk(fragment, has_more)
        if ends_message:
            self._should_rewrite = None
        return fragment
