"""The response that the gateway sends to a client, and how a failure ends it."""

from authz.gateway.outline import parse_outline
from authz.guard.mcp import sse
from authz.guard.mcp.errors import (
    GuardError,
    Headers,
    HttpResponse,
    RequestId,
    build_json_response,
    build_rpc_error,
)
from authz.guard.middleware.asgi_stream import AsgiEvent, Send, send_response

ALLOWED_HTTP_METHODS = ("POST", "GET", "DELETE")


def validate_http_method(method: str, body: bytes) -> None:
    """Raise `GuardError` unless Streamable HTTP allows `method`, with `body` if there is one."""
    if method not in ALLOWED_HTTP_METHODS:
        raise GuardError("method", f"Use one of {', '.join(ALLOWED_HTTP_METHODS)}.", 405)
    # The guard authorized the message in the body, but the upstream would act on the HTTP method
    # alone.
    if body and method != "POST":
        raise GuardError("unexpected_body", "Only a POST may have a body.")


def build_error_response(error: GuardError, request_id: RequestId, revision: bytes) -> HttpResponse:
    """Return `error` as a JSON-RPC error. `revision` is the request's MCP-Protocol-Version."""
    data = {"reason": error.reason}
    rpc_error = build_rpc_error(request_id, error.code, error.message, data, revision)
    headers: Headers = []
    if error.status == 405:
        headers.append((b"allow", ", ".join(ALLOWED_HTTP_METHODS).encode()))
    if error.retry_after:
        headers.append((b"retry-after", b"%d" % error.retry_after))
    # Without a JSON-RPC request ID, a 200 would imply acceptance.
    status = 403 if error.status == 200 and request_id is None else error.status
    return build_json_response(status, rpc_error, headers)


class ProxyResponse:
    """The response to one request. The guard has already accepted `request_body`."""

    def __init__(self, send: Send, http_method: str, request_body: bytes) -> None:
        self._send, self._http_method = send, http_method
        self.request_outline = parse_outline(request_body)
        self._start_event: AsgiEvent = {}
        self._has_started = False
        self._is_event_stream = False
        self._boundary_tracker: sse.EventBoundaryTracker | None = None

    @property
    def is_subscription(self) -> bool:
        """Whether the response is an event stream from which the client expects no result."""
        return self._is_event_stream and (
            self._http_method == "GET" or self.request_outline.spec.is_stream
        )

    async def send_headers(self, status: int, headers: Headers) -> None:
        """Send the headers of an event stream at once, and others with the first chunk.

        Until then, a failure can still replace the status.
        """
        self._start_event = {"type": "http.response.start", "status": status, "headers": headers}
        self._is_event_stream = sse.is_event_stream(headers)
        if self._is_event_stream:
            if all(name != b"x-accel-buffering" for name, _ in headers):
                headers.append((b"x-accel-buffering", b"no"))
            if sse.can_insert_events(headers):
                self._boundary_tracker = sse.EventBoundaryTracker()
            self._has_started = True
            await self._send(self._start_event)

    async def send_chunk(self, chunk: bytes, has_more: bool) -> None:
        if not self._has_started:
            self._has_started = True
            await self._send(self._start_event)
        if self._boundary_tracker:
            self._boundary_tracker.track_chunk(chunk)
        await self._send({"type": "http.response.body", "body": chunk, "more_body": has_more})

    async def send_error(self, error: GuardError, revision: bytes) -> None:
        """Send `error` as the response, or as the final event of a call's event stream.

        Any other response stays unfinished, so that the server aborts the connection. `revision` is
        the request's MCP-Protocol-Version.
        """
        request_id = self.request_outline.id
        response = build_error_response(error, request_id, revision)
        if not self._has_started:
            await send_response(self._send, response, self._http_method)
        elif (
            self._boundary_tracker
            and self._boundary_tracker.is_at_boundary
            and request_id is not None
            and not self.is_subscription
        ):
            await self.send_chunk(sse.encode_event(response.body), False)
