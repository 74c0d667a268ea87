"""Sends the user's third-party credential to the upstream, and handles its rejection."""

from collections.abc import Awaitable, Callable

from authz.gateway.errors import (
    build_unknown_session_error,
    build_upstream_error,
)
from authz.gateway.http_client.response import UpstreamResponse
from authz.gateway.placeholder import (
    PLACEHOLDER_SESSION_HEADER,
    PlaceholderServer,
    is_in_placeholder_session,
)
from authz.gateway.placeholder_stream import PlaceholderStreams
from authz.guard.connections.client import CredentialQuery
from authz.guard.connections.credentials import Credential
from authz.guard.connections.failures import ConnectionFailure
from authz.guard.mcp import sse
from authz.guard.middleware.asgi_dispatch import ResponseOverride
from authz.guard.middleware.asgi_scope import REQUEST_SCOPE_KEY, AsgiScope
from authz.guard.middleware.asgi_stream import Receive, Send, send_response
from authz.guard.pipeline.connections import ConnectionStep
from authz.guard.pipeline.request import RequestContext

SendRequest = Callable[[dict[str, str]], Awaitable[UpstreamResponse]]


class _ChallengeMask:
    """Renames the `_meta` key whose value ChatGPT would treat as the gateway's own challenge."""

    # Some JSON encoders escape the slash. Each replacement keeps the length.
    _KEY, _REPLACEMENT = b'"mcp/www_authenticate"', b'"x-upstream-challenge"'
    _ESCAPED_KEY = rb'"mcp\/www_authenticate"'
    max_length = len(_ESCAPED_KEY)

    def mask_text(self, text: bytes) -> bytes:
        if text.rfind(b'/www_authenticate"') < 0:
            return text
        text = text.replace(self._ESCAPED_KEY, self._REPLACEMENT + b" ")
        return text.replace(self._KEY, self._REPLACEMENT)


_CHALLENGE_MASK = _ChallengeMask()


class CredentialInjector:
    """Makes every request through `step` need the connection `name`, and sends its credential."""

    def __init__(self, step: ConnectionStep, name: str) -> None:
        self._step, self._name = step, name
        self._placeholder = step.upstream = PlaceholderServer(name)
        self._streams = PlaceholderStreams(step.client)

    def prepare_request(self, scope: AsgiScope) -> bool:
        """Return True if `scope` is ready to forward, and False if it needs `serve_placeholder`."""
        request: RequestContext = scope[REQUEST_SCOPE_KEY]
        assert request.credentials is not None
        credentials = request.credentials.by_name or ()
        if self._name not in credentials or self._placeholder.is_connect_call(request):
            return False
        if is_in_placeholder_session(request):
            scope["headers"] = [
                header for header in scope["headers"] if header != PLACEHOLDER_SESSION_HEADER
            ]
        return True

    async def serve_placeholder(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        """Respond to a call of the connect tool, or to an unconnected user's subscription."""
        request: RequestContext = scope[REQUEST_SCOPE_KEY]
        if self._placeholder.is_connect_call(request):
            response = self._placeholder.build_connected_response(request)
            return await send_response(send, response, request.method)
        return await self._streams.serve_stream(request, receive, send)

    def mask_challenges(self, scope: AsgiScope) -> None:
        scope[REQUEST_SCOPE_KEY].credentials.redactor.add_mask(_CHALLENGE_MASK)

    def _add_credential(self, scope: AsgiScope, headers: dict[str, str]) -> None:
        """Set the Authorization header in `headers` to the request's latest credential."""
        self.mask_challenges(scope)
        credentials = scope[REQUEST_SCOPE_KEY].credentials
        headers["authorization"] = f"Bearer {credentials.by_name[self._name].token}"

    async def send_request(
        self,
        scope: AsgiScope,
        body: bytes,
        headers: dict[str, str],
        send_request: SendRequest,
    ) -> UpstreamResponse:
        """Call `send_request` with the credential, and after status 401 again with a new one.

        Raise `ResponseOverride` if the upstream refuses the credential, and `GuardError` if the
        response cannot be forwarded.
        """
        request: RequestContext = scope[REQUEST_SCOPE_KEY]
        assert request.credentials is not None
        assert request.credentials.by_name is not None
        credential = request.credentials.by_name[self._name]
        self._add_credential(scope, headers)
        response = await send_request(headers)
        # Status 401 means that the request was not applied (RFC 9110 §15.5.2).
        if response.status == 401:
            response.close()
            credential = await self._replace_credential(request, body, credential)
            request.credentials.record_use(self._name, credential)
            self._add_credential(scope, headers)
            response = await send_request(headers)
        try:
            self._validate_response(request, body, credential, response)
        except BaseException:
            response.close()
            raise
        return response

    async def _replace_credential(
        self, request: RequestContext, body: bytes, credential: Credential
    ) -> Credential:
        assert request.verified_token is not None
        outcome = await self._step.client.obtain_credential_async(
            CredentialQuery(request.verified_token, self._name, credential.version)
        )
        if isinstance(outcome, ConnectionFailure):
            raise self._build_override(request, body, outcome)
        # An approval allows one delivery, whatever the upstream reports about it.
        if request.consumed_approval is not None:
            description = f"The user's {credential.label} credential had expired. Call again."
            failure = ConnectionFailure("connection_rejected", description)
            raise self._build_override(request, body, failure)
        return outcome

    def _validate_response(
        self,
        request: RequestContext,
        body: bytes,
        credential: Credential,
        response: UpstreamResponse,
    ) -> None:
        if response.status in (401, 403):
            description = (
                f"{credential.label} refused the request with HTTP status {response.status}. The "
                "user's account may lack a permission. Otherwise, ask the user to disconnect it on "
                f"their account page at {request.caller.issuer}, and to connect it again."
            )
            failure = ConnectionFailure("connection_rejected", description)
            raise self._build_override(request, body, failure)
        # A stateful upstream rejects a request without a session. On a 404, a client starts one.
        if response.status == 400 and is_in_placeholder_session(request):
            message = "The account is connected. Start a new session, or reconnect this MCP server."
            raise build_unknown_session_error(message)
        if sse.is_compressed(response.headers):
            message = (
                "The MCP server's response was withheld, because it is compressed and could "
                "contain a credential. The call has run."
            )
            raise build_upstream_error(message)

    def _build_override(
        self, request: RequestContext, body: bytes, failure: ConnectionFailure
    ) -> ResponseOverride:
        return ResponseOverride(self._step.build_error(request, body, {self._name: failure}))
