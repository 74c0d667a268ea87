"""Runs the application inside the span of its request.

A request has a span only if its message was parsed, which follows authentication. A caller without
a valid token therefore causes no span, and its trace context is never read.
"""

import io
import sys
from collections.abc import Iterable
from contextlib import suppress
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from opentelemetry import context
from opentelemetry.trace import Span, TracerProvider, set_span_in_context

from authz.common.clock import Clock
from authz.errors import ConfigurationError
from authz.guard.mcp.errors import GuardError
from authz.guard.middleware.asgi_scope import AsgiApp, AsgiScope, replace_body
from authz.guard.middleware.asgi_stream import THREAD_OFFLOAD_BYTES, AsgiEvent, Receive, Send
from authz.guard.middleware.offload import run_parser
from authz.guard.pipeline.completion import RequestResult
from authz.guard.pipeline.pipeline import Pipeline
from authz.guard.pipeline.request import RequestContext
from authz.guard.telemetry.propagation import build_carrier, inject_into_body
from authz.guard.telemetry.spans import end_span, start_span

_TRACE_HEADERS = b"traceparent", b"tracestate"


def enable_tracing(provider: TracerProvider, pipeline: Pipeline) -> None:
    """Record the spans of `pipeline` with `provider`."""
    if not isinstance(provider, TracerProvider):
        raise ConfigurationError(
            f"tracer_provider is {provider!r}, but must be a TracerProvider, such as "
            "opentelemetry.trace.get_tracer_provider()."
        )
    tracer = pipeline.tracer = RequestTracer(provider, pipeline.resource, pipeline.clock)
    # The other observers read the trace ID that the tracer sets.
    pipeline.observers.insert(0, tracer)


class RequestTracer:
    """The `AppTracer` that starts spans, and the `RequestObserver` that ends them."""

    def __init__(self, provider: TracerProvider, resource: str, clock: Clock) -> None:
        self._tracer = provider.get_tracer("authz.guard")
        self._resource, self._clock = resource, clock

    def wrap_asgi_app(self, app: AsgiApp, request: RequestContext) -> AsgiApp:
        async def run_in_span(scope: AsgiScope, receive: Receive, send: Send) -> None:
            # The MCP SDK and FastMCP record the server span of each message that reaches them.
            span = self._start_span(request, is_server_span="mcp.server" not in sys.modules)
            app_context = set_span_in_context(span)
            if not (carrier := build_carrier(app_context)):
                return await app(scope, receive, send)
            body = (await receive()).get("body", b"")
            if len(body) > THREAD_OFFLOAD_BYTES:
                with suppress(GuardError):  # Under overload, the client's context stays in place.
                    body = await run_parser(inject_into_body, body, carrier)
            else:
                body = inject_into_body(body, carrier)
            scope["headers"] = [
                *(header for header in scope["headers"] if header[0] not in _TRACE_HEADERS),
                *((key.encode(), value.encode()) for key, value in carrier.items()),
            ]
            unread_events = [replace_body(scope, body)]
            del body  # A long response must not keep the request body in memory.

            async def receive_body_first() -> AsgiEvent:
                return unread_events.pop() if unread_events else await receive()

            reset_token = context.attach(app_context)
            try:
                return await app(scope, receive_body_first, send)
            finally:
                context.detach(reset_token)

        return app if request.message.method is None else run_in_span

    def wrap_wsgi_app(self, app: WSGIApplication, request: RequestContext) -> WSGIApplication:
        def run_in_span(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            app_context = set_span_in_context(self._start_span(request, is_server_span=True))
            if carrier := build_carrier(app_context):
                body = inject_into_body(environ["wsgi.input"].read(), carrier)
                environ["wsgi.input"], environ["CONTENT_LENGTH"] = io.BytesIO(body), str(len(body))
                environ.pop("HTTP_TRACESTATE", None)
                environ.update({f"HTTP_{key.upper()}": value for key, value in carrier.items()})
                # The application and its iterator run in their own copy of the context variables,
                # so the span needs no `detach`.
                context.attach(app_context)
            return app(environ, start_response)

        return app if request.message.method is None else run_in_span

    def observe_request(self, request: RequestContext, result: RequestResult) -> None:
        if request.span is None and request.message.method is not None:
            self._start_span(request, is_server_span=True)
        if (span := request.span) is not None:
            request.span = None
            end_span(span, self._resource, request, result)

    def _start_span(self, request: RequestContext, *, is_server_span: bool) -> Span:
        elapsed_seconds = self._clock() - request.timestamp
        span = request.span = start_span(
            self._tracer, request, elapsed_seconds, is_server_span=is_server_span
        )
        if span.is_recording():
            request.span_trace_id = f"{span.get_span_context().trace_id:032x}"
        return span

    def start(self) -> None:
        """Do nothing, because the provider's owner exports the spans."""

    def flush(self, timeout: float) -> None:
        """Do nothing, because the provider's owner flushes the spans."""

    def stop(self) -> None:
        """Do nothing, because there is no background work."""
