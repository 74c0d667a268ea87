"""In-process requests to the guard of a member, which applies the member's own rules."""

import time
from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Raw

from authz.common.cache import BoundedCache
from authz.common.json_containers import JsonSizeError
from authz.gateway.bridge.http_headers import encode_header_value
from authz.gateway.bridge.messages import Envelope, parse_envelope
from authz.gateway.bridge.sessions import SESSION_SCOPE_KEY, ClientSession
from authz.gateway.errors import build_upstream_error
from authz.gateway.subrequests import ResponseParser, prepend_event
from authz.gateway.upstream import GuardedUpstream
from authz.guard.identity import Caller
from authz.guard.mcp.errors import ChallengeError, Headers, HttpResponse
from authz.guard.middleware.asgi_scope import MEMBER_SCOPE_KEY, REQUEST_SCOPE_KEY, AsgiScope
from authz.guard.middleware.asgi_stream import AsgiEvent, Receive, Send
from authz.guard.middleware.discovery import parse_asgi_target
from authz.guard.pipeline.pipeline import Pipeline
from authz.guard.pipeline.request import MemberRequest, RequestContext
from authz.guard.tokens.verifier import TOKEN_CACHE_SIZE, VerifiedToken

MAX_MESSAGE_BYTES = 16 << 20

# These headers apply only to the request to the virtual server.
_REMOVED_HEADERS = frozenset(
    {b"authorization", b"dpop", b"origin", b"accept-encoding", b"last-event-id"}
    | {b"content-length", b"transfer-encoding", b"mcp-name"}
)


class ClientRequest(msgspec.Struct):
    """A request to a virtual server, which the guard `pipeline` has authenticated."""

    scope: AsgiScope
    context: RequestContext
    pipeline: Pipeline
    token: VerifiedToken
    # Empty if the request has no body.
    envelope: Envelope
    body_byte_count: int
    # None in the stateless revision.
    session: ClientSession | None = None

    @property
    def params(self) -> dict[str, Raw]:
        return self.envelope.params or {}

    def build_challenge_headers(self, error: ChallengeError) -> Headers:
        """Return a member's challenge as one that a token for the virtual server can satisfy."""
        self.context.target = parse_asgi_target(self.scope)
        builder = self.pipeline.response_builder
        return builder.build_challenge_headers(self.context, self.widen_challenge(error))

    def widen_challenge(self, error: ChallengeError) -> ChallengeError:
        """Add the scopes of the other members to `error`, so that a new token keeps them."""
        if error.scopes:
            error.scopes = tuple(dict.fromkeys((*self.token.caller.scopes, *error.scopes)))
        return error


class Member:
    """The server `upstream` within one virtual server, in which its name is its prefix."""

    def __init__(self, upstream: GuardedUpstream) -> None:
        name = upstream.settings.name
        assert name is not None
        self.name, self.upstream, self.resource = name, upstream, upstream.guard.resource
        self.last_failure_cause: str | None = None
        self.name_prefix = f"{name}_"
        self._path = upstream.guard.locations.path_suffixes[0] or "/"
        self._change_times: BoundedCache[str, float] = BoundedCache(TOKEN_CACHE_SIZE)

    def accepts_token(self, token: VerifiedToken) -> bool:
        """Return False if only a DPoP-bound token would be accepted."""
        return not (
            token.dpop_jkt is None and self.upstream.guard.pipeline.token_verifier.is_dpop_required
        )

    def expire_lists(self, caller: Caller) -> None:
        self._change_times.put(caller.subject, time.monotonic())

    def get_change_time(self, caller: Caller) -> float:
        """Return the monotonic time of the latest `expire_lists` for `caller`."""
        return self._change_times.get(caller.subject) or 0

    async def send_request(
        self,
        request: ClientRequest,
        token: VerifiedToken,
        message: Envelope,
        send: Send,
        *,
        target_name: str | None = None,
        receive: Receive | None = None,
        is_recorded: bool = False,
    ) -> RequestContext:
        """Send `message` for `request`, and return the state of the member's guard afterwards.

        A `message` without a method is a GET request. `receive` reports the client's disconnect.
        Without it, the response goes to the virtual server itself.
        """
        body, removed_headers = b"", _REMOVED_HEADERS
        headers: Headers = []
        if message.method:
            members = {"id": message.id, "method": message.method, "params": message.params or {}}
            body = msgspec.json.encode({"jsonrpc": "2.0"} | members)
        if receive is None:
            removed_headers |= {b"accept", b"mcp-method"}
            headers.append((b"accept", b"application/json, text/event-stream"))
            if request.session is None:
                headers.append((b"mcp-method", message.method.encode()))
        if target_name is not None and request.session is None:
            headers.append((b"mcp-name", encode_header_value(target_name)))
        headers += [pair for pair in request.scope["headers"] if pair[0] not in removed_headers]
        member_request = MemberRequest(token, request.build_challenge_headers, is_recorded)
        scope = {
            **request.scope,
            "method": "POST" if body else "GET",
            "path": self._path,
            "headers": headers,
            MEMBER_SCOPE_KEY: member_request,
            SESSION_SCOPE_KEY: request.session,
        }
        del scope[REQUEST_SCOPE_KEY]
        receive_event = prepend_event({"type": "http.request", "body": body}, receive)
        self.upstream.member_request_count += 1
        try:
            await self.upstream.member_app(scope, receive_event, send)
        finally:
            self.upstream.member_request_count -= 1
            # A suspended call or a session outlives `request`, and must not keep its body.
            del scope[MEMBER_SCOPE_KEY]
            if member_request.context:
                member_request.context.build_challenge_headers = None
        assert member_request.context is not None
        return member_request.context


class ResponseReader:
    """Passes each JSON-RPC message in a member's response to `handle_message`.

    `send_event` raises `GuardError` if a message is invalid or too large. Call `close` after use.
    """

    def __init__(
        self,
        handle_message: Callable[[Envelope], Awaitable[None]],
        on_stream_start: Callable[[], None] | None = None,
    ) -> None:
        self._handle_message, self._on_stream_start = handle_message, on_stream_start
        self._parser = ResponseParser()

    @property
    def is_stream(self) -> bool:
        return self._parser.is_stream

    @property
    def response(self) -> HttpResponse:
        """The response, unless it was an event stream."""
        return HttpResponse(self._parser.status or 502, self._parser.headers, self._parser.body)

    def close(self) -> None:
        self._parser.close()

    async def send_event(self, event: AsgiEvent) -> None:
        parser = self._parser
        messages = parser.parse_event(event)
        if event["type"] == "http.response.start" and parser.is_stream and self._on_stream_start:
            self._on_stream_start()
        if parser.buffered_byte_count > MAX_MESSAGE_BYTES:
            raise build_upstream_error(f"A message exceeds {MAX_MESSAGE_BYTES >> 20} MiB.")
        for message_json in messages if parser.is_stream or parser.status in (200, 404) else ():
            try:
                message = parse_envelope(message_json)
            except ValueError:
                raise build_upstream_error("The MCP server's response is not JSON-RPC.") from None
            try:
                await self._handle_message(message)
            except JsonSizeError as error:
                raise build_upstream_error(f"A message is too large: {error}.") from None
