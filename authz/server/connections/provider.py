"""The interface to the OAuth provider of one connection. The `providers` package implements it.

Every method blocks, is thread-safe, and returns or raises within PROVIDER_TIMEOUT. Callers run it
in the connection's thread pool, outside any transaction. A method that sends a code or a refresh
token never retries. No error message and no log record contains a credential, or text from a
response that could contain one.

The methods raise only these errors:

    InvalidGrantError        The provider no longer accepts the code or the refresh token.
    ProviderChangedError     The same, but inferred from settings, metadata or `invalid_client`.
    ServiceUnavailableError  The provider is down, slow, rate-limited or sent a malformed response.
    ConfigurationError       The operator must act, for example after `invalid_client`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from authz.errors import AuthzError

# The total seconds for one method call. The refresh lease lasts longer.
PROVIDER_TIMEOUT = 20
CONNECTIONS_PATH = "/connections"


def get_callback_path(connection_name: str) -> str:
    """Return the redirect URI's path. One path per connection prevents mix-up (RFC 9700 §4.4.2)."""
    return f"{CONNECTIONS_PATH}/{connection_name}/callback"


class InvalidGrantError(AuthzError):
    """The provider returned `invalid_grant` or its equivalent, so the user must connect again."""


class ProviderChangedError(InvalidGrantError):
    """The grant's server or registered client seems to be gone. The cause may be temporary."""


@dataclass(frozen=True, slots=True)
class ProviderAuthorization:
    """An authorization request. The caller checks the response's `state` and `iss` parameters."""

    url: str = field(repr=False)
    # What the provider discovered or registered for this request, in a format of its own that
    # every later release can read. The caller stores it encrypted and passes it to the other
    # methods, so that changed metadata cannot redirect a code or a token to another server.
    context: str = field(default="", repr=False)
    # The value that an `iss` parameter must have, if it is known (RFC 9207 §2.4).
    issuer: str | None = None
    # True if the provider's metadata promises an `iss` parameter.
    requires_issuer: bool = False


@dataclass(frozen=True, slots=True)
class ProviderTokens:
    """A token response, parsed leniently so that a rotated refresh token is never lost.

    The caller stores `refresh_token` before it validates `access_token`, which is empty if the
    response has no usable bearer token. Any other field that is absent or malformed is None.
    """

    access_token: str = field(repr=False)
    refresh_token: str | None = field(default=None, repr=False)
    expires_in: int | None = None
    scopes: tuple[str, ...] | None = None


class OAuthProvider(Protocol):
    def list_scopes(self) -> tuple[str, ...]:
        """Return the scopes that an authorization requests, for display."""

    def begin_authorization(self, state: str, code_verifier: str) -> ProviderAuthorization:
        """Return the request for the user's browser, with the S256 challenge of `code_verifier`."""

    def redeem_code(
        self, context: str, parameters: Mapping[str, str], code_verifier: str
    ) -> ProviderTokens:
        """Redeem the `code` in `parameters`, which are the callback's query parameters."""

    def refresh_tokens(self, context: str, refresh_token: str) -> ProviderTokens: ...

    def revoke_tokens(self, context: str, access_token: str, refresh_token: str | None) -> bool:
        """Revoke the tokens. Return False if the provider has no revocation endpoint."""
