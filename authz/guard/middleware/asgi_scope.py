"""Reads and edits the request in an ASGI scope, and names the guard's scope keys."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from authz.guard.middleware.asgi_stream import (
    AsgiEvent,
    Receive,
    Send,
)
from authz.guard.pipeline.completion import restrict_encodings
from authz.guard.pipeline.pipeline import Pipeline
from authz.guard.pipeline.request import MemberRequest, RequestContext

AsgiScope = MutableMapping[str, Any]
AsgiApp = Callable[[AsgiScope, Receive, Send], Awaitable[None]]

# The gateway's proxy stores the `GuardError` with which it has responded under this scope key.
PROXY_ERROR_SCOPE_KEY = "authz.proxy_error"
# The `RequestContext`, which the gateway's virtual servers, tool locks and connections read.
REQUEST_SCOPE_KEY = "authz.request"
# The `MemberRequest`, which replaces the Authorization header.
MEMBER_SCOPE_KEY = "authz.member_request"

# A body whose Content-Length has at most this many digits has its size checked after reading.
SHORT_LENGTH_DIGITS = 4
ACCEPT_ENCODING_HEADER = b"accept-encoding"


def build_request_context(pipeline: Pipeline, scope: AsgiScope) -> RequestContext:
    header_pairs = scope["headers"]
    headers = dict(header_pairs)
    if len(headers) != len(header_pairs):
        headers = _join_repeated_headers(header_pairs)
    request = RequestContext(scope["method"], scope["path"], headers, pipeline.policy)
    if MEMBER_SCOPE_KEY in scope:
        member_request: MemberRequest = scope[MEMBER_SCOPE_KEY]
        assert member_request.token.member == pipeline.resource
        request.verified_token, request.is_recorded = (
            member_request.token,
            member_request.is_recorded,
        )
        request.build_challenge_headers = member_request.build_challenge_headers
        member_request.context = request
    return request


def _join_repeated_headers(header_pairs: Iterable[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    values_by_name: dict[bytes, list[bytes]] = {}
    for name, value in header_pairs:
        values_by_name.setdefault(name, []).append(value)
    return {name: b",".join(values) for name, values in values_by_name.items()}


def detect_complete_body(
    request: RequestContext, first_event: AsgiEvent, receive: Receive
) -> tuple[AsgiEvent, Receive]:
    """Clear `more_body` if `first_event` already contains all of a short body.

    Granian sets `more_body` even on a complete body, and another `receive` would switch threads.
    Return the event, and the callable that receives later events.
    """
    content_length = request.headers.get(b"content-length", b"")
    body_length = len(first_event.get("body", b""))
    if len(content_length) <= SHORT_LENGTH_DIGITS and content_length == b"%d" % body_length:
        return {**first_event, "more_body": False}, _skip_remaining_body(receive)
    return first_event, receive


def _skip_remaining_body(receive: Receive) -> Receive:
    """Wrap `receive` to discard the remaining body events, which the guard has not authorized."""
    has_more_body = True

    async def receive_after_body() -> AsgiEvent:
        nonlocal has_more_body
        while has_more_body:
            event = await receive()
            if event["type"] != "http.request":
                return event
            has_more_body = event.get("more_body", False)
        return await receive()

    return receive_after_body


def replace_body(scope: AsgiScope, body: bytes) -> AsgiEvent:
    """Return the event that carries `body`, and set its length in `scope`."""
    remove_header(scope, b"transfer-encoding")
    replace_header(scope, b"content-length", b"%d" % len(body))
    return {"type": "http.request", "body": body, "more_body": False}


def restrict_asgi_encodings(scope: AsgiScope, request: RequestContext) -> None:
    """Keep the application from choosing a compression that hides the response's status."""
    accepted = request.headers[ACCEPT_ENCODING_HEADER]
    if (restricted := restrict_encodings(accepted)) != accepted:
        replace_header(scope, ACCEPT_ENCODING_HEADER, restricted)


def remove_header(scope: AsgiScope, name: bytes) -> None:
    scope["headers"] = [header for header in scope["headers"] if header[0] != name]


def replace_header(scope: AsgiScope, name: bytes, value: bytes) -> None:
    remove_header(scope, name)
    scope["headers"].append((name, value))
