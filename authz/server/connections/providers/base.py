"""The authorization code flow that every kind of provider shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from httpx2 import BaseTransport

from authz.common.clock import Deadline, current_deadline
from authz.errors import AuthzError, ConfigurationError, ServiceUnavailableError
from authz.server.connections.provider import (
    PROVIDER_TIMEOUT,
    InvalidGrantError,
    ProviderAuthorization,
    ProviderTokens,
    get_callback_path,
)
from authz.server.connections.providers.responses import normalize_token_response, parse_tokens
from authz.server.oauth_client.client import OAuthClient
from authz.server.oauth_client.token_errors import TokenErrorResponse
from authz.server.remote_issuer import FETCH_WAIT_TIMEOUT
from authz.server.settings.connections import ConnectionSettings

# The seconds for all requests of one method call, which may also wait for discovery.
REQUEST_TIMEOUT = PROVIDER_TIMEOUT - FETCH_WAIT_TIMEOUT - 1

_CONFIGURATION_ERRORS = (
    *("invalid_request", "invalid_scope", "invalid_target", "unsupported_grant_type"),
    "redirect_uri_mismatch",  # GitHub and Google
    "deleted_client",  # Google
    "invalid_resource",  # Microsoft
)


def start_deadline() -> AbstractContextManager[object]:
    """Limit the requests in this context to REQUEST_TIMEOUT, unless a deadline is running."""
    return current_deadline.set(current_deadline.get(Deadline(REQUEST_TIMEOUT)))


@dataclass(frozen=True, slots=True)
class TokenServer:
    """Where the codes and tokens of one authorization are sent, and by which client."""

    client: OAuthClient
    token_endpoint: str
    revocation_endpoint: str | None = None
    # Added to each token request.
    parameters: Mapping[str, str] = field(default_factory=dict)


class BaseProvider(ABC):
    """Implements `OAuthProvider`. `issuer` is this server's, and `transport` sends all requests."""

    def __init__(self, config: ConnectionSettings, issuer: str, transport: BaseTransport) -> None:
        self.config = config
        self.transport = transport
        self.redirect_uri = issuer + get_callback_path(config.name)

    @abstractmethod
    def begin_authorization(self, state: str, code_verifier: str) -> ProviderAuthorization: ...

    @abstractmethod
    def get_token_server(self, context: str) -> TokenServer:
        """Return the server of the authorization that produced `context`."""

    def list_scopes(self) -> tuple[str, ...]:
        return self.config.scopes

    def redeem_code(
        self, context: str, parameters: Mapping[str, str], code_verifier: str
    ) -> ProviderTokens:
        if not (code := parameters.get("code")):
            raise InvalidGrantError("The authorization response has no code parameter.")
        grant = {"grant_type": "authorization_code", "code": code, "code_verifier": code_verifier}
        return self.request_tokens(context, grant)

    def refresh_tokens(self, context: str, refresh_token: str) -> ProviderTokens:
        return self.request_tokens(context, {"refresh_token": refresh_token})

    def revoke_tokens(self, context: str, access_token: str, refresh_token: str | None) -> bool:
        server = self.get_token_server(context)
        if not (url := server.revocation_endpoint):
            return False
        # Revoking a refresh token need not revoke its access token (RFC 7009 §2.1).
        tokens = {"refresh_token": refresh_token, "access_token": access_token}
        with start_deadline():
            responses = [
                server.client.revoke_token(url, token, hint)
                for hint, token in tokens.items()
                if token
            ]
        # Only the first response counts, because a server may be unable to revoke access tokens.
        if responses and not responses[0].is_success:
            raise ServiceUnavailableError(f"{url} returned HTTP {responses[0].status_code}.")
        return True

    def probe_client_credentials(self, context: str) -> TokenErrorResponse:
        """Redeem a random authorization code, and return the provider's error response."""
        server = self.get_token_server(context)
        with start_deadline():
            return server.client.probe_credentials(server.token_endpoint, **server.parameters)

    def request_tokens(self, context: str, grant: Mapping[str, str]) -> ProviderTokens:
        server = self.get_token_server(context)
        url = server.token_endpoint
        with start_deadline():
            response = server.client.request_tokens(url, {**server.parameters, **grant})
        if not isinstance(response, TokenErrorResponse):
            return self.parse_tokens(response)
        error = self.classify_error(context, response)
        if any(value and value in (response.error or "") for value in grant.values()):
            response = replace(response, error=None)  # The provider echoed a credential.
        fix = (
            f" Check client_id, the client secret and scopes of the connection "
            f"'{self.config.name}', and that {self.redirect_uri} is registered."
        )
        raise error(f"{url} returned {response}.{fix if error is ConfigurationError else ''}")

    def parse_tokens(self, fields: Mapping[str, Any]) -> ProviderTokens:
        return parse_tokens(fields)

    def classify_error(self, context: str, response: TokenErrorResponse) -> type[AuthzError]:
        """Return the error type for `response`. An unknown error never ends a connection."""
        # access_denied is also the response of a firewall, or of a policy that may change.
        if (response.is_grant_rejected and response.error != "access_denied") or (
            response.is_ambiguous and response.describes_invalid_refresh_token
        ):
            return InvalidGrantError
        if response.is_client_rejected or response.error in _CONFIGURATION_ERRORS:
            return ConfigurationError
        return ServiceUnavailableError

    def create_client(
        self, client_id: str, client_secret: str | None, auth_method: str | Callable[..., Any]
    ) -> OAuthClient:
        return OAuthClient(
            client_id=client_id,
            client_secret=client_secret,
            auth_method=auth_method,
            redirect_uri=self.redirect_uri,
            transport=self.transport,
            normalize_response=normalize_token_response,
        )

    def create_configured_client(self, secret_auth_method: str) -> OAuthClient:
        """Return the client of the settings, which is a public client if it has no secret."""
        assert self.config.client_id
        secret = self.config.read_client_secret()
        auth_method = secret_auth_method if secret else "none"
        return self.create_client(self.config.client_id, secret, auth_method)

    def apply_configured_parameters(self, defaults: Mapping[str, str]) -> dict[str, str]:
        """Return `defaults` updated with `authorization_parameters`, without empty values."""
        parameters = {**defaults, **self.config.authorization_parameters}
        return {name: value for name, value in parameters.items() if value}

    def get_configured_resource(self) -> dict[str, str]:
        """Return the configured `resource` parameter, which token requests repeat (RFC 8707)."""
        resource = self.config.authorization_parameters.get("resource")
        return {"resource": resource} if resource else {}


def build_scope_parameters(scopes: Sequence[str]) -> dict[str, str]:
    # Providers ignore offline_access without prompt=consent (OpenID Connect Core §11).
    return {"scope": " ".join(scopes), "prompt": "consent" if "offline_access" in scopes else ""}
