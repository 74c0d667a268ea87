"""The ASGI application that serves clients of any revision from connections to one server."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from authz.common.tracebacks import drop_tracebacks
from authz.gateway.bridge.connection import Connection
from authz.gateway.bridge.messages import (
    CAPABILITIES_KEY,
    SESSION_REVISIONS,
    UNSUPPORTED_REVISION,
    VERSION_KEY,
    Envelope,
    parse_envelope,
    read_member,
    read_object,
)
from authz.gateway.bridge.responses import BridgeResponse
from authz.gateway.bridge.session_exchange import SessionExchange
from authz.gateway.bridge.sessions import (
    SessionManager,
    build_empty_response,
    build_result_response,
)
from authz.gateway.bridge.stateless_exchange import StatelessExchange
from authz.gateway.bridge.streams import (
    serve_listen_request,
    serve_session_stream,
    update_subscription,
)
from authz.gateway.bridge.translation import describe_server
from authz.gateway.disconnects import DisconnectWatcher
from authz.gateway.messages import MessageTranslator
from authz.gateway.outline import RequestOutline
from authz.gateway.responses import ProxyResponse, validate_http_method
from authz.guard.identity import caller
from authz.guard.mcp.errors import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    GuardError,
    HttpResponse,
    RequestId,
    build_json_response,
    build_rpc_error,
)
from authz.guard.mcp.headers import STATELESS_REVISION
from authz.guard.mcp.methods import NOTIFICATION_PREFIX
from authz.guard.middleware.asgi_scope import PROXY_ERROR_SCOPE_KEY, REQUEST_SCOPE_KEY, AsgiScope
from authz.guard.middleware.asgi_stream import Receive, Send, send_response

# Provides an open connection for the request's `caller()`, or raises `GuardError`. The lease lasts
# until the response ends, which for a subscription can be the lifetime of the access token.
LeaseConnection = Callable[[AsgiScope], AbstractAsyncContextManager[Connection]]

_SUBSCRIBE_METHODS = "resources/subscribe", "resources/unsubscribe"
# These methods would change the state of a connection for all of its clients.
_SESSION_METHODS = frozenset({"initialize", "ping", "logging/setLevel", *_SUBSCRIBE_METHODS})
_STATELESS_METHODS = frozenset({"server/discover", "subscriptions/listen"})


class Bridge:
    """Serves `resource` behind its guard. `key` binds sessions, tasks and states to a caller."""

    def __init__(self, lease_connection: LeaseConnection, key: str, resource: str) -> None:
        self._lease_connection, self._resource = lease_connection, resource
        self._sessions = SessionManager(key, resource)
        self._translator = MessageTranslator(key, resource)

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        body = (await receive()).get("body", b"")
        proxy_response = ProxyResponse(send, scope["method"], body)
        revision = dict(scope["headers"]).get(b"mcp-protocol-version", b"")
        response = BridgeResponse(scope, proxy_response, self._translator, caller(), len(body))
        try:
            with DisconnectWatcher(receive):
                validate_http_method(scope["method"], body)
                outline = proxy_response.request_outline
                message = self._parse_body(body, outline) if scope["method"] == "POST" else None
                if is_stateless_revision(revision):
                    reply = await self._serve_stateless_client(scope, message, response)
                elif not (reply := validate_session_revision(revision, message)):
                    reply = await self._serve_session_client(scope, message, response)
                if reply is not None:
                    await send_response(send, reply, scope["method"])
        except GuardError as error:
            scope[PROXY_ERROR_SCOPE_KEY] = drop_tracebacks(error)
            await proxy_response.send_error(error, revision)

    def _parse_body(self, body: bytes, outline: RequestOutline) -> Envelope:
        try:
            message = parse_envelope(self._translator.unwrap_request(body, outline, caller()))
        except ValueError as error:
            raise GuardError("not_json_rpc", f"The body is not JSON-RPC: {error}"[:200]) from None
        # A server that dispatches on the method alone would cancel another client's call.
        if message.id is not None and message.method.startswith(NOTIFICATION_PREFIX):
            raise GuardError("not_json_rpc", "A notification must not have an id.")
        return message

    async def _serve_stateless_client(
        self, scope: AsgiScope, request: Envelope | None, response: BridgeResponse
    ) -> HttpResponse | None:
        """Return a complete response, or None after writing to `response`."""
        if request is None:
            return HttpResponse(405, [(b"allow", b"POST"), (b"content-length", b"0")])
        if request.id is None or not request.method:
            return build_empty_response(202)
        if error_response := validate_stateless_request(request):
            return error_response
        async with self._lease_connection(scope) as connection:
            if request.method == "server/discover":
                description = describe_server(connection, is_stateless_client=True)
                return build_result_response(request.id, description)
            if request.method == "subscriptions/listen" and not connection.is_stateless:
                await serve_listen_request(connection, request, response)
            else:
                await StatelessExchange(connection, scope, request, response).serve_request()
        return None

    async def _serve_session_client(
        self, scope: AsgiScope, message: Envelope | None, response: BridgeResponse
    ) -> HttpResponse | None:
        """Return a complete response, or None after writing to `response`."""
        sessions, current_caller = self._sessions, caller()
        if message and message.method == "initialize" and message.id is not None:
            async with self._lease_connection(scope) as connection:
                description = describe_server(connection, is_stateless_client=False)
            return sessions.build_initialize_response(message, current_caller, description)
        session = sessions.find_session(scope, current_caller)
        if scope["method"] == "DELETE":
            session.close()
            return build_empty_response(200)
        if message and (reply := sessions.handle_message(session, message, current_caller)):
            return reply
        if message and message.method in _STATELESS_METHODS:
            description_text = f"{message.method} requires revision {STATELESS_REVISION}."
            raise GuardError("unknown_method", description_text, 200, METHOD_NOT_FOUND)
        async with self._lease_connection(scope) as connection:
            if message is None:
                request = scope[REQUEST_SCOPE_KEY]
                await serve_session_stream(connection, session, self._resource, request, response)
            elif message.method in _SUBSCRIBE_METHODS:
                sessions.retain_session(session, current_caller)
                await update_subscription(connection, session, self._resource, message)
                return build_result_response(message.id, {})
            else:
                await SessionExchange(connection, scope, message, response, session).serve_request()
        return None


def is_stateless_revision(revision: bytes) -> bool:
    """Return whether the MCP-Protocol-Version `revision` selects the stateless protocol."""
    return revision >= STATELESS_REVISION.encode()


def validate_session_revision(revision: bytes, message: Envelope | None) -> HttpResponse | None:
    """Return the error response if the MCP-Protocol-Version `revision` is unknown, else None."""
    text = revision.decode("latin-1")
    # The body of `initialize` negotiates the revision.
    if not text or text in SESSION_REVISIONS or (message and message.method == "initialize"):
        return None
    return _build_revision_response(message.id if message else None, text)


def validate_stateless_request(request: Envelope) -> HttpResponse | None:
    """Return the error response if `request` is invalid in the stateless revision, else None."""
    meta = read_object(request.params, "_meta")
    revision = read_member(meta, VERSION_KEY, str)
    status = 400
    if revision is None or CAPABILITIES_KEY not in meta:
        code, text = INVALID_PARAMS, f"params._meta requires {VERSION_KEY} and {CAPABILITIES_KEY}."
    elif revision != STATELESS_REVISION:
        return _build_revision_response(request.id, revision)
    elif request.method in _SESSION_METHODS:
        status, code = 404, METHOD_NOT_FOUND
        text = f"{request.method} is not part of revision {STATELESS_REVISION}."
    else:
        return None
    return build_json_response(status, build_rpc_error(request.id, code, text), [])


def _build_revision_response(request_id: RequestId, revision: str) -> HttpResponse:
    text = f"Use the protocol revision {STATELESS_REVISION}, or negotiate one with initialize."
    data = {"supported": [STATELESS_REVISION], "requested": revision[:40]}
    error = build_rpc_error(request_id, UNSUPPORTED_REVISION, text, data)
    return build_json_response(400, error, [])
