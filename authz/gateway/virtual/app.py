"""The ASGI application behind a virtual server's guard."""

from collections import defaultdict
from collections.abc import Collection

from authz.common.tracebacks import drop_tracebacks
from authz.gateway.bridge.app import (
    is_stateless_revision,
    validate_session_revision,
    validate_stateless_request,
)
from authz.gateway.bridge.connection import GATEWAY_INFO
from authz.gateway.bridge.messages import (
    SERVER_INFO_KEY,
    TASKS_EXTENSION,
    Envelope,
    JsonObject,
    parse_envelope,
)
from authz.gateway.bridge.sessions import (
    SessionManager,
    build_empty_response,
    build_result_response,
)
from authz.gateway.bridge.translation import build_stateless_result
from authz.gateway.disconnects import DisconnectWatcher
from authz.gateway.errors import build_upstream_error
from authz.gateway.responses import validate_http_method
from authz.gateway.virtual.directory import MemberDirectory
from authz.gateway.virtual.forwarding import FORWARDED_METHODS, ResponseForwarder, resolve_target
from authz.gateway.virtual.list_cache import ListCache
from authz.gateway.virtual.listing import STEP_UP_TOOL_NAME, build_list_result
from authz.gateway.virtual.members import ClientRequest
from authz.gateway.virtual.rewriting import ITEM_PATTERNS
from authz.gateway.virtual.streams import MergedStream
from authz.guard.identity import Caller
from authz.guard.mcp.errors import (
    METHOD_NOT_FOUND,
    ChallengeError,
    GuardError,
    HttpResponse,
    build_unavailable_error,
)
from authz.guard.mcp.headers import STATELESS_REVISION
from authz.guard.middleware.asgi_dispatch import ResponseOverride
from authz.guard.middleware.asgi_scope import REQUEST_SCOPE_KEY, AsgiScope
from authz.guard.middleware.asgi_stream import Receive, Send, send_response
from authz.guard.middleware.discovery import parse_asgi_target
from authz.guard.pipeline.pipeline import Pipeline
from authz.guard.pipeline.request import RequestContext
from authz.guard.policy.evaluation import require_scopes

# Each stream holds a connection to every HTTP member.
MAX_STREAMS_PER_USER = 64

# The capabilities are constant, so that a handshake needs no member, and members can change.
_CAPABILITIES: JsonObject = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
}
_INITIALIZE_RESULT: JsonObject = {
    "capabilities": _CAPABILITIES | {"tasks": {"cancel": {}, "requests": {"tools": {"call": {}}}}},
    "serverInfo": GATEWAY_INFO,
}
_DISCOVER_RESULT = build_stateless_result(
    "server/discover",
    {
        "supportedVersions": [STATELESS_REVISION],
        "capabilities": _CAPABILITIES | {"extensions": {TASKS_EXTENSION: {}}},
        "_meta": {SERVER_INFO_KEY: GATEWAY_INFO},
    },
)
_STEP_UP_RESULT: JsonObject = {
    "resultType": "complete",
    "content": [{"type": "text", "text": "The user has granted access. List the tools again."}],
}
_EMPTY_ENVELOPE = Envelope()


class VirtualApp:
    """Serves the requests that `pipeline` has authenticated. `key` binds sessions to a caller."""

    def __init__(self, pipeline: Pipeline, key: str) -> None:
        self._pipeline = pipeline
        self._sessions = SessionManager(key, pipeline.resource)
        self._list_cache = ListCache(self._notify_change)
        self.directory = MemberDirectory([])
        # The open streams, by issuer and subject.
        self._streams: dict[tuple[str, str], set[MergedStream]] = defaultdict(set)

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope[REQUEST_SCOPE_KEY]
        try:
            request = self._parse_request(scope, context, (await receive()).get("body", b""))
            response = self._respond_to_protocol_message(request)
            response = response or await self._serve_request(request, receive, send)
        except GuardError as error:
            context.target = parse_asgi_target(scope)
            response = self._pipeline.build_error_response(context, drop_tracebacks(error))
        if response is not None:
            if context.outcome is None:
                self._pipeline.finalize_request(context)
            await send_response(send, response, scope["method"])

    def replace_directory(self, directory: MemberDirectory) -> None:
        self.directory.access_cache.close()
        self.directory = directory
        for streams in self._streams.values():
            for stream in streams:
                stream.replace_directory(directory)

    def close(self) -> None:
        self._list_cache.close()
        self.directory.access_cache.close()
        for streams in self._streams.values():
            for stream in streams:
                stream.close()

    def _parse_request(
        self, scope: AsgiScope, context: RequestContext, body: bytes
    ) -> ClientRequest:
        validate_http_method(scope["method"], body)
        try:
            envelope = parse_envelope(body) if body else _EMPTY_ENVELOPE
        except ValueError as error:
            raise GuardError("not_json_rpc", f"The body is not JSON-RPC: {error}"[:200]) from None
        assert context.verified_token is not None
        return ClientRequest(
            scope, context, self._pipeline, context.verified_token, envelope, len(body)
        )

    def _respond_to_protocol_message(self, request: ClientRequest) -> HttpResponse | None:
        """Return the response that needs no member, or None. Set `request.session`."""
        context, message, caller = request.context, request.envelope, request.token.caller
        revision = context.headers.get(b"mcp-protocol-version", b"")
        if is_stateless_revision(revision):
            if context.method != "POST":
                return HttpResponse(405, [(b"allow", b"POST"), (b"content-length", b"0")])
            if message.id is None or not message.method:
                return build_empty_response(202)
            response = validate_stateless_request(message)
            if response is None and message.method == "server/discover":
                return build_result_response(message.id, _DISCOVER_RESULT)
            return response
        if response := validate_session_revision(revision, message):
            return response
        if message.method == "initialize" and message.id is not None:
            return self._sessions.build_initialize_response(message, caller, _INITIALIZE_RESULT)
        session = request.session = self._sessions.find_session(request.scope, caller)
        if context.method == "DELETE":
            session.close()
            for stream in self._get_streams(caller):
                if stream.session is session:
                    stream.close()
            return build_empty_response(200)
        if message.method == "resources/subscribe":
            self._sessions.retain_session(session, caller)
        if context.method == "GET":
            return None
        return self._sessions.handle_message(session, message, caller)

    async def _serve_request(
        self, request: ClientRequest, receive: Receive, send: Send
    ) -> HttpResponse | None:
        """Return a complete response, or None after writing to `send`."""
        method = request.envelope.method
        if method in FORWARDED_METHODS:
            return await self._forward_request(request, receive, send)
        if method in ITEM_PATTERNS:
            result = await build_list_result(request, self.directory, self._list_cache)
            return build_result_response(request.envelope.id, result)
        if method == ("" if request.session else "subscriptions/listen"):
            return await self._serve_stream(request, receive, send)
        description = f"A virtual server does not support {method[:100]!r}. Connect to its member."
        raise GuardError(
            "unknown_method", description, 200 if request.session else 404, METHOD_NOT_FOUND
        )

    async def _forward_request(
        self, request: ClientRequest, receive: Receive, send: Send
    ) -> HttpResponse | None:
        directory, context = self.directory, request.context
        member, name, message = await resolve_target(request, directory, self._list_cache)
        token = await directory.require_token(request, member)
        if name == STEP_UP_TOOL_NAME and message.method == "tools/call":
            try:
                require_scopes(member.upstream.guard.policy, token.caller, [])
            except ChallengeError as error:
                raise request.widen_challenge(error) from None
            return build_result_response(message.id, _STEP_UP_RESULT)
        context.is_recorded = False
        for stream in self._get_streams(token.caller):
            stream.record_call(member)
        forwarder = ResponseForwarder(request, member, send)
        try:
            await member.send_request(
                request,
                token,
                message,
                forwarder.send_event,
                target_name=None if context.message.spec.is_reference_only else name,
                receive=receive,
                is_recorded=True,
            )
        except GuardError as error:
            raise ResponseOverride(drop_tracebacks(error)) from None
        finally:
            forwarder.close()
            if message.method == "tools/call":  # A call is the usual cause of a changed list.
                member.expire_lists(token.caller)
        if not forwarder.has_started:
            raise ResponseOverride(
                build_upstream_error("The MCP server's response was incomplete.")
            )
        return None

    async def _serve_stream(
        self, request: ClientRequest, receive: Receive, send: Send
    ) -> HttpResponse | None:
        stream, caller = MergedStream(request, self.directory), request.token.caller
        streams = self._streams[caller.issuer, caller.subject]
        if len(streams) >= MAX_STREAMS_PER_USER:
            description = f"A user can have at most {MAX_STREAMS_PER_USER} open streams. Close one."
            raise build_unavailable_error("too_many_streams", description)
        for other_stream in streams:
            if request.session and other_stream.session is request.session:
                other_stream.close()  # A session has one GET stream.
        streams.add(stream)
        try:
            with DisconnectWatcher(receive):
                return await stream.serve_client(send)
        finally:
            streams.remove(stream)
            if not streams:
                del self._streams[caller.issuer, caller.subject]
        return None

    def _get_streams(self, caller: Caller) -> Collection[MergedStream]:
        return self._streams.get((caller.issuer, caller.subject), ())

    def _notify_change(self, caller: Caller, list_method: str) -> None:
        for stream in self._get_streams(caller):
            stream.notify_change(list_method.partition("/")[0])
