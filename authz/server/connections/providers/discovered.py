"""A provider that is discovered from `issuer` or `mcp_url`.

Metadata is used only to begin an authorization. Its code and its tokens go to the endpoints in its
context, so a later change of the metadata cannot redirect them.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec
from msgspec.structs import replace

from authz.common.clock import Clock
from authz.common.text import escape_unprintable
from authz.errors import AuthzError, ConfigurationError, ServiceUnavailableError
from authz.protocol.urls import get_origin, is_loopback
from authz.server.connections.provider import (
    ProviderAuthorization,
    ProviderChangedError,
    ProviderTokens,
)
from authz.server.connections.providers.base import (
    BaseProvider,
    TokenServer,
    build_scope_parameters,
    start_deadline,
)
from authz.server.connections.providers.client_document import AssertionSigner, get_document_path
from authz.server.connections.providers.client_store import ClientStore
from authz.server.connections.providers.discovery import Discovery, DiscoveryResult, ServerMetadata
from authz.server.connections.providers.registration import Registration, register_client
from authz.server.oauth_client.client import select_secret_auth_method
from authz.server.oauth_client.token_errors import TokenErrorResponse
from authz.server.settings.connections import ConnectionSettings

type ClientSource = Literal["settings", "document", "registration"]


class AuthorizationContext(msgspec.Struct, frozen=True, omit_defaults=True):
    """The server and the client of one authorization. The field names are stored."""

    issuer: str
    token_endpoint: str
    revocation_endpoint: str | None
    resource: str | None
    client_source: ClientSource
    client_id: str = ""
    # Only a registered client's secret is stored.
    client_secret: str | None = None
    auth_method: str = "none"

    @classmethod
    def from_json(cls, context: str) -> AuthorizationContext:
        return msgspec.json.decode(context, type=cls)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class DiscoveredProvider(BaseProvider):
    def __init__(
        self,
        config: ConnectionSettings,
        issuer: str,
        discovery: Discovery,
        client_store: ClientStore,
        assertion_signer: AssertionSigner,
        clock: Clock,
    ) -> None:
        super().__init__(config, issuer, discovery.transport)
        self.discovery = discovery
        self._own_issuer = issuer
        self._client_store = client_store
        self._assertion_signer = assertion_signer
        self._clock = clock

    def begin_authorization(self, state: str, code_verifier: str) -> ProviderAuthorization:
        result = self.discovery.get_result()
        metadata, context = result.metadata, self.create_context(result).to_json()
        server = self.get_token_server(context)
        parameters = self.apply_configured_parameters(
            {**build_scope_parameters(self.select_scopes(result)), **server.parameters}
        )
        url = server.client.build_authorization_url(
            metadata.authorization_endpoint, state, code_verifier, parameters
        )
        requires_issuer = bool(metadata.authorization_response_iss_parameter_supported)
        return ProviderAuthorization(url, context, metadata.issuer, requires_issuer)

    def list_scopes(self) -> tuple[str, ...]:
        scopes = self.config.scopes or self.discovery.get_result().scopes
        return tuple(map(escape_unprintable, scopes))

    def select_scopes(self, result: DiscoveryResult) -> list[str]:
        """Return the configured scopes, or else the MCP server's, with offline access."""
        scopes = list(self.config.scopes or result.scopes)
        # Without other scopes, offline_access would replace the server's default scopes.
        if scopes and "offline_access" in (result.metadata.scopes_supported or ()):
            scopes.append("offline_access")
        return list(dict.fromkeys(scopes))

    def select_client_source(self, metadata: ServerMetadata) -> ClientSource:
        """Return how this server identifies itself, in the order of preference that MCP gives."""
        if self.config.client_id:
            return "settings"
        if self._select_document_auth_method(metadata):
            return "document"
        if metadata.registration_endpoint:
            return "registration"
        raise ConfigurationError(
            f"{metadata.issuer} has no registration endpoint, and cannot use this server's Client "
            "ID Metadata Document, which needs an https issuer that the provider can reach. "
            f"Register a client with the redirect URI {self.redirect_uri}, and set client_id in "
            f"the connection '{self.config.name}'."
        )

    def create_context(self, result: DiscoveryResult) -> AuthorizationContext:
        """Select the client for a new authorization, and register it if necessary."""
        metadata = result.metadata
        revocation_url = metadata.revocation_endpoint
        # The revocation endpoint also receives the client secret, and is not pinned separately.
        origins = get_origin(metadata.issuer), get_origin(metadata.token_endpoint)
        context = AuthorizationContext(
            metadata.issuer,
            metadata.token_endpoint,
            revocation_url if revocation_url and get_origin(revocation_url) in origins else None,
            result.resource or self.get_configured_resource().get("resource"),
            self.select_client_source(metadata),
        )
        if not self._matches_expected_server(context):
            raise ConfigurationError(
                f"The token endpoint of {metadata.issuer} is {metadata.token_endpoint}, but "
                f"expected_token_origin is {self.config.expected_token_origin} in the connection "
                f"'{self.config.name}'. If the provider has moved, update that key."
            )
        with start_deadline():
            if context.client_source == "registration":
                return self._add_registration(context, metadata, self.select_scopes(result))
            if self.config.client_id:
                self._require_pinned_server(context)
                auth_method = select_secret_auth_method(
                    metadata.token_endpoint_auth_methods_supported
                )
                return replace(context, client_id=self.config.client_id, auth_method=auth_method)
        auth_method = self._select_document_auth_method(metadata) or "none"
        client_id = self._own_issuer + get_document_path(self.config.name, auth_method)
        return replace(context, client_id=client_id, auth_method=auth_method)

    def get_token_server(self, context: str) -> TokenServer:
        stored = AuthorizationContext.from_json(context)
        if not self._matches_expected_server(stored):
            # The configured secret may belong to the server that the settings now expect.
            raise ProviderChangedError(f"The settings no longer allow {stored.token_endpoint}.")
        if stored.client_source == "settings":
            client = self.create_configured_client(stored.auth_method)
        elif stored.auth_method == "private_key_jwt":
            method = self._assertion_signer.create_auth_method(stored.client_id, stored.issuer)
            client = self.create_client(stored.client_id, None, method)
        else:
            client = self.create_client(stored.client_id, stored.client_secret, stored.auth_method)
        parameters = {"resource": stored.resource} if stored.resource else {}
        return TokenServer(client, stored.token_endpoint, stored.revocation_endpoint, parameters)

    def refresh_tokens(self, context: str, refresh_token: str) -> ProviderTokens:
        try:
            return super().refresh_tokens(context, refresh_token)
        except ServiceUnavailableError, ConfigurationError:
            if not self._has_moved(AuthorizationContext.from_json(context)):
                raise
        raise ProviderChangedError("The refresh failed, and the provider has a new token endpoint.")

    def classify_error(self, context: str, response: TokenErrorResponse) -> type[AuthzError]:
        # A grant ends with its registration, and the next authorization registers a new client.
        is_registered = AuthorizationContext.from_json(context).client_source == "registration"
        if is_registered and _is_registration_rejected(response):
            return ProviderChangedError
        return super().classify_error(context, response)

    def _has_moved(self, context: AuthorizationContext) -> bool:
        """Return whether a new authorization would use another token endpoint than `context`."""
        with suppress(ServiceUnavailableError):
            metadata = self.discovery.get_result().metadata
            # A configured client could not connect again until the operator accepts the change.
            return context.client_source != "settings" and (
                metadata.token_endpoint != context.token_endpoint
            )
        return False

    def _matches_expected_server(self, context: AuthorizationContext) -> bool:
        config = self.config
        return config.expected_issuer in (None, context.issuer) and (
            config.expected_token_origin in (None, get_origin(context.token_endpoint))
        )

    def _require_pinned_server(self, context: AuthorizationContext) -> None:
        """Bind the configured client to the issuer and token origin of its first use."""
        config, server = self.config, (context.issuer, get_origin(context.token_endpoint))
        if config.expected_token_origin and (config.issuer or config.expected_issuer):
            return
        pinned_server = self._client_store.get_or_create_record(
            ("pin", config.identity), tuple[str, str], lambda: server
        )
        if pinned_server != server:
            keys = "expected_token_origin"
            if config.mcp_url:
                keys = f"expected_issuer and {keys}"
            raise ConfigurationError(
                f"The client of the connection '{config.name}' belongs to {pinned_server[0]} with "
                f"tokens from {pinned_server[1]}, but the metadata names {server[0]} with tokens "
                f"from {server[1]}. If the provider confirms the change, set {keys}."
            )

    def _select_document_auth_method(self, metadata: ServerMetadata) -> str | None:
        """Return None if the server cannot use one of this server's metadata documents."""
        is_fetchable = self._own_issuer.startswith("https://") and (
            not is_loopback(self._own_issuer) or is_loopback(metadata.issuer)
        )
        if not (
            is_fetchable
            and self.config.client_metadata_document
            and metadata.client_id_metadata_document_supported
        ):
            return None
        algorithms = metadata.token_endpoint_auth_signing_alg_values_supported or ()
        is_confidential = (
            "private_key_jwt" in (metadata.token_endpoint_auth_methods_supported or ())
            and self._assertion_signer.get_algorithm() in algorithms
        )
        return "private_key_jwt" if is_confidential else "none"

    def _add_registration(
        self, context: AuthorizationContext, metadata: ServerMetadata, scopes: Sequence[str]
    ) -> AuthorizationContext:
        key = (
            *("registration", context.issuer, get_origin(context.token_endpoint)),
            *(self.redirect_uri, *sorted(scopes)),
        )
        stored = self._client_store.find_record(key, Registration)
        if stored and not stored.is_expired(self._clock()):
            stored_context = _apply_registration(context, stored)
            if not self._is_client_unknown(stored_context):
                return stored_context
        register = partial(
            register_client, self.transport, metadata, self._own_issuer, self.config.name, scopes
        )
        registration = self._client_store.get_or_create_record(key, Registration, register, stored)
        return _apply_registration(context, registration)

    def _is_client_unknown(self, context: AuthorizationContext) -> bool:
        """Probe the token endpoint, because the authorization endpoint tells only the user."""
        with suppress(ServiceUnavailableError):
            return _is_registration_rejected(self.probe_client_credentials(context.to_json()))
        return False


def _apply_registration(
    context: AuthorizationContext, registration: Registration
) -> AuthorizationContext:
    auth_method = registration.token_endpoint_auth_method or "client_secret_basic"
    return replace(
        context,
        client_id=registration.client_id,
        client_secret=registration.client_secret,
        auth_method=auth_method if registration.client_secret else "none",
    )


def _is_registration_rejected(response: TokenErrorResponse) -> bool:
    return response.error in ("invalid_client", "unauthorized_client") and response.status != 429
