"""Authentication of requests to the admin API and to SCIM (RFC 6750)."""

from collections.abc import Container
from dataclasses import dataclass
from wsgiref.types import WSGIEnvironment

from authz.protocol.access_token import AccessToken
from authz.protocol.jwt import InvalidJwtError
from authz.server.audit import Actor
from authz.server.clients.client import Client, ClientLookupError
from authz.server.clients.registry import ClientRegistry
from authz.server.oauth.tokens.access_tokens import AccessTokenVerifier
from authz.server.settings import Settings
from authz.server.settings.admin_resources import SCIM_PATH
from authz.server.wsgi.errors import OAuthRequestError


@dataclass(frozen=True, slots=True)
class AdminCaller:
    client: Client
    # The client as the actor of audit entries.
    actor: Actor
    # The scopes of the access token, including the implied ones.
    scopes: frozenset[str]


class AdminAuthenticator:
    def __init__(
        self,
        settings: Settings,
        token_verifier: AccessTokenVerifier,
        client_registry: ClientRegistry,
    ) -> None:
        self._settings = settings
        self._token_verifier = token_verifier
        self._client_registry = client_registry

    def authenticate_request(self, environ: WSGIEnvironment, path: str, scope: str) -> AdminCaller:
        """Return the caller, whose bearer token must have `scope` at the issuer's `path`.

        `path` is ADMIN_API_PATH or SCIM_PATH. Raise `OAuthRequestError` with status 401 or 403 and
        a challenge in `extra_headers`, or `ServiceUnavailableError` during an outage. SCIM also
        accepts a token for the admin API.
        """
        resource = self._settings.admin_resources[self._settings.issuer + path]
        audiences = self._settings.admin_resources if path == SCIM_PATH else [resource.url]
        token = self._verify_token(environ, resource.url, audiences)
        client = self._get_client(token)
        # An earlier release allowed a [[resources]] entry with this audience and any scope names,
        # so the token's scopes count only as far as the client's row confirms them.
        scopes = frozenset(token.scope.split()) & {*resource.expand_scopes(client.admin_scopes)}
        if scope not in scopes:
            description = f"The access token lacks the scope {scope}."
            raise build_scope_error("admin_scope", description, scope)
        return AdminCaller(client, Actor(f"client:{client.id}", environ.get("REMOTE_ADDR")), scopes)

    def _verify_token(
        self, environ: WSGIEnvironment, audience: str, accepted_audiences: Container[str]
    ) -> AccessToken:
        scheme, _, encoded_token = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
        if scheme.lower() != "bearer" or not encoded_token.strip():
            description = f"Send an access token for {audience} in 'Authorization: Bearer'."
            # A challenge needs a parameter, but no error code in this case (RFC 6750 §3, §3.1).
            raise build_token_error("no_token", description, challenge='Bearer realm="authz"')
        try:
            token = self._token_verifier.verify_active_token(encoded_token.strip()).token
        except InvalidJwtError as error:
            raise build_token_error("bad_token", f"The access token is invalid: {error}.") from None
        if token.aud not in accepted_audiences:
            description = f"The access token is for another resource. Request one for {audience}."
            raise build_token_error("other_resource", description)
        if token.sub != token.client_id or token.grant_id or token.act or token.cnf is not None:
            description = (
                "The access token is not a bearer token from the client_credentials grant."
            )
            raise build_token_error("bad_token", description)
        return token

    def _get_client(self, token: AccessToken) -> Client:
        try:
            return self._client_registry.get_client_for_token_request(token.client_id)
        except ClientLookupError as error:
            raise build_token_error(error.reason, str(error)) from None


def build_scope_error(reason: str, description: str, scope: str) -> OAuthRequestError:
    error = OAuthRequestError("insufficient_scope", reason, description, status=403)
    challenge = f'Bearer error="insufficient_scope", scope="{scope}"'
    error.extra_headers.append(("WWW-Authenticate", challenge))
    return error


def build_token_error(
    reason: str, description: str, challenge: str = 'Bearer error="invalid_token"'
) -> OAuthRequestError:
    error = OAuthRequestError("invalid_token", reason, description, status=401)
    error.extra_headers.append(("WWW-Authenticate", challenge))
    return error
