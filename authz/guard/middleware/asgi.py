"""The ASGI middleware, which runs the request pipeline before the application."""

import asyncio
import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from authz.common.tracebacks import drop_tracebacks
from authz.errors import ServiceUnavailableError
from authz.guard.approvals.client import RELEASE_SCOPE_KEY, build_issuer_unreachable_error
from authz.guard.elicitation import PendingError
from authz.guard.issuer.sync import SYNC_TIMEOUT
from authz.guard.mcp.errors import GuardError, HttpResponse
from authz.guard.middleware.asgi_dispatch import dispatch_request
from authz.guard.middleware.asgi_monitor import StreamMonitor
from authz.guard.middleware.asgi_scope import (
    ACCEPT_ENCODING_HEADER,
    REQUEST_SCOPE_KEY,
    SHORT_LENGTH_DIGITS,
    AsgiApp,
    AsgiScope,
    build_request_context,
    detect_complete_body,
    replace_body,
    restrict_asgi_encodings,
)
from authz.guard.middleware.asgi_stream import (
    THREAD_OFFLOAD_BYTES,
    AsgiEvent,
    AsgiStream,
    Receive,
    Send,
    send_response,
)
from authz.guard.middleware.discovery import fetch_asgi_document, parse_asgi_target
from authz.guard.middleware.long_poll import run_asgi_long_poll
from authz.guard.middleware.offload import flush_audit_log, flush_observers, run_parser
from authz.guard.middleware.request_body import BodyReader
from authz.guard.middleware.request_ids import needs_request_id, read_asgi_request_id
from authz.guard.middleware.tracking import wrap_asgi_send
from authz.guard.pipeline.paths import RouteKind
from authz.guard.pipeline.pipeline import SLOW_BODY_SECONDS, Pipeline
from authz.guard.pipeline.request import RequestContext
from authz.guard.pipeline.webhooks import bind_webhook
from authz.guard.policy.evaluation import describe_target
from authz.guard.response_filter import ResponseFilter
from authz.guard.tokens.verifier import IssuerNotSyncedError

_WEBSOCKET_POLICY_VIOLATION = 1008


class _ThreadState(threading.local):
    """The state shared by all requests of one thread, and therefore of one event loop."""

    def __init__(self) -> None:
        self.monitor: StreamMonitor | None = None


class AsgiGuardMiddleware:
    """An ASGI application that passes only authorized requests to `app`."""

    def __init__(self, pipeline: Pipeline, app: AsgiApp) -> None:
        self.app = app
        # Defining `__getattr__` slows every attribute access on the class. The request path
        # therefore reads this one attribute, and its steps are functions instead of methods.
        self._dependencies = pipeline, app, _ThreadState()

    def __getattr__(self, name: str) -> Any:
        """Return the attribute `name` of `app`, such as the `lifespan` that FastMCP reads."""
        return getattr(object.__getattribute__(self, "app"), name)

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        """Route and authenticate the request, read its body, authorize it and dispatch it."""
        # A coroutine adds about 2% to the cost of a request, so a rare step is awaited only if its
        # condition is true.
        pipeline, app, thread_state = self._dependencies
        if scope["type"] != "http":
            return await _serve_non_http_scope(pipeline, app, scope, receive, send)
        request = build_request_context(pipeline, scope)
        if request.path not in pipeline.path_router.resource_paths:
            route_kind = pipeline.path_router.classify_request(request, scope.get("root_path", ""))
            if route_kind is RouteKind.UNGUARDED:
                return await app(scope, receive, send)
            if route_kind is not RouteKind.GUARDED:
                response = await _build_discovery_response(
                    pipeline, app, scope, request, route_kind
                )
                return await send_response(send, response, request.method)
        body_reader = event = result = None
        if pipeline.observers:
            result = pipeline.begin_request()
            if ACCEPT_ENCODING_HEADER in request.headers:
                restrict_asgi_encodings(scope, request)
        try:
            try:
                preflight = pipeline.authenticate_request(request)
            except IssuerNotSyncedError as error:
                preflight = await _retry_after_sync(error, pipeline.authenticate_request, request)
            if preflight is not None:
                return await send_response(send, preflight, request.method)
            if request.dpop_proof is not None:
                await pipeline.dpop_verifier.consume_proof_async(request.dpop_proof)
            if len(request.headers.get(b"content-length", b"")) > SHORT_LENGTH_DIGITS:
                pipeline.parse_content_length(request)
            monitor = thread_state.monitor
            if not (monitor and monitor.is_running and asyncio.current_task(monitor.loop)):
                monitor = thread_state.monitor = StreamMonitor(pipeline)
            event = await monitor.receive_first_event(receive)
            if event.get("more_body"):
                event, receive = detect_complete_body(request, event, receive)
                if event["more_body"]:
                    body_reader = BodyReader(request.caller, pipeline.max_body)
                    event = await body_reader.read_body(event, receive)
            if event["type"] != "http.request":
                return None  # The client disconnected.
            event, response_filter = await _authorize_request(pipeline, request, scope, event)
        except GuardError as error:
            drop_tracebacks(error)
            if needs_request_id(request, error):
                body = event.get("body", b"") if event else None
                error.request_id = await read_asgi_request_id(body, receive)
            send = wrap_asgi_send(result, send)
            return await _send_error_response(pipeline, request, scope, error, receive, send)
        else:
            if pipeline.tracer is not None:
                app = pipeline.tracer.wrap_asgi_app(app, request)
            stream = AsgiStream(pipeline, request, event, receive, send, response_filter, result)
            return await dispatch_request(app, scope, stream, monitor)
        finally:
            if body_reader is not None:
                body_reader.close()
            if result is not None:
                pipeline.complete_request(request, result)


def _classify_scope(pipeline: Pipeline, scope: AsgiScope) -> RouteKind:
    return pipeline.path_router.classify_path(scope["path"], scope.get("root_path", ""))


async def _serve_non_http_scope(
    pipeline: Pipeline, app: AsgiApp, scope: AsgiScope, receive: Receive, send: Send
) -> None:
    """Pass lifespan events and unguarded WebSockets to `app`, and close guarded WebSockets."""

    async def flush_and_send(event: AsgiEvent) -> None:
        # Some servers exit through a signal, so Python does not wait for the background threads.
        if event["type"].startswith("lifespan.shutdown"):
            if pipeline.decision_logger:
                await flush_audit_log(pipeline.decision_logger)
            await flush_observers(pipeline.observers)
        await send(event)

    if scope["type"] == "lifespan":
        for issuer in pipeline.issuers:
            issuer.request_sync()
        for observer in pipeline.observers:
            observer.start()
        await app(scope, receive, flush_and_send)
    elif _classify_scope(pipeline, scope) is RouteKind.UNGUARDED:
        await app(scope, receive, send)
    else:
        # WebSocket messages would reach the application without authorization.
        await send({"type": "websocket.close", "code": _WEBSOCKET_POLICY_VIOLATION})


async def _build_discovery_response(
    pipeline: Pipeline,
    app: AsgiApp,
    scope: AsgiScope,
    request: RequestContext,
    route_kind: RouteKind,
) -> HttpResponse:
    if route_kind is RouteKind.DOCUMENT:
        document_type = pipeline.path_router.document_types[request.path]
        return await fetch_asgi_document(app, scope, request, document_type)
    request.target = parse_asgi_target(scope)
    if route_kind is RouteKind.PROBE:
        return await _run_after_sync(pipeline.response_builder.build_probe_response, request)
    return await _run_after_sync(pipeline.response_builder.build_metadata_response, request)


async def _authorize_request(
    pipeline: Pipeline, request: RequestContext, scope: AsgiScope, body_event: AsgiEvent
) -> tuple[AsgiEvent, ResponseFilter | None]:
    """Apply the policy, with its connections, approvals and rate limits, to the request.

    Return the body event for the application, and the response filter or None.
    """
    body = body_event.get("body", b"")
    if pipeline.clock() - request.timestamp > SLOW_BODY_SECONDS:
        await _run_after_sync(pipeline.authenticate_request, request)
    if len(body) > THREAD_OFFLOAD_BYTES:
        await run_parser(pipeline.authorize_request, request, body)
    else:
        pipeline.authorize_request(request, body)
    scope[REQUEST_SCOPE_KEY] = request
    if pipeline.is_virtual:
        return body_event, None
    if request.connection_names:
        step = pipeline.connection_step
        assert step is not None
        if not step.use_cached_credentials(request, body):
            if (new_body := await step.require_connections_async(request, body)) is not body:
                body, body_event = new_body, replace_body(scope, new_body)
            await _run_after_sync(pipeline.authenticate_request, request)
    if request.approval_rule is not None:
        body_event = await _require_approval(pipeline, request, scope, body)
    if request.message.spec.has_webhook:
        body_event = replace_body(scope, bind_webhook(request, body_event["body"]))
    if request.policy.has_rate_limits:
        return body_event, await pipeline.finalize_request_async(request)
    return body_event, pipeline.finalize_request(request)


async def _require_approval(
    pipeline: Pipeline, request: RequestContext, scope: AsgiScope, body: bytes
) -> AsgiEvent:
    """Consume the call's approval. Return the approved body, and set its length in `scope`."""
    assert pipeline.approval_client is not None
    try:
        approved_body = await pipeline.approval_client.backchannel.run_in_thread(
            lambda: pipeline.require_approval(request, body)
        )
    except ServiceUnavailableError:
        raise build_issuer_unreachable_error(describe_target(request.message.targets[0])) from None
    assert request.consumed_approval is not None
    scope[RELEASE_SCOPE_KEY] = functools.partial(
        pipeline.approval_client.release_approval, request.consumed_approval
    )
    return replace_body(scope, approved_body)


async def _send_error_response(
    pipeline: Pipeline,
    request: RequestContext,
    scope: AsgiScope,
    error: GuardError,
    receive: Receive,
    send: Send,
) -> None:
    """Send the response for `error`, as a long poll if the client can wait for the user."""
    if isinstance(error, PendingError) and error.request_state:
        return await run_asgi_long_poll(pipeline, request, error, receive, send)
    request.target = parse_asgi_target(scope)
    response = pipeline.build_error_response(request, error)
    if error.status == 408 and scope.get("http_version") == "1.1":
        # The server would otherwise keep waiting for the rest of the body (RFC 9110 §15.5.9).
        response.headers.append((b"connection", b"close"))
    return await send_response(send, response, request.method)


async def _run_after_sync[T](
    step: Callable[[RequestContext, bool], T], request: RequestContext
) -> T:
    """Run `step`. If the issuer's state is stale, wait for a sync and run `step` once more."""
    try:
        return step(request, False)
    except IssuerNotSyncedError as error:
        return await _retry_after_sync(error, step, request)


async def _retry_after_sync[T](
    error: IssuerNotSyncedError, step: Callable[[RequestContext, bool], T], request: RequestContext
) -> T:
    """Wait up to SYNC_TIMEOUT for the issuer named in `error` to sync, then run `step` again."""
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.wrap_future(error.issuer.request_sync()), SYNC_TIMEOUT)
    return step(request, True)
