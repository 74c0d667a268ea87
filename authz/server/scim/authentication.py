"""The credentials of a SCIM client: an access token, or the client's ID and secret."""

from contextlib import suppress
from wsgiref.types import WSGIEnvironment

from werkzeug.datastructures import Authorization

from authz.common.clock import Clock
from authz.server.api.authentication import (
    AdminAuthenticator,
    AdminCaller,
    build_scope_error,
    build_token_error,
)
from authz.server.audit import Actor
from authz.server.clients.client import ClientLookupError
from authz.server.clients.registry import ClientRegistry
from authz.server.clients.secrets import SECRET_PREFIX, is_valid_client_secret
from authz.server.keys.secret_store import SecretStore
from authz.server.settings.admin_resources import SCIM_PATH, SCIM_SCOPE


class ScimAuthenticator:
    def __init__(
        self,
        admin_authenticator: AdminAuthenticator,
        client_registry: ClientRegistry,
        secret_store: SecretStore,
        clock: Clock,
    ) -> None:
        self._admin_authenticator = admin_authenticator
        self._client_registry = client_registry
        self._secret_store = secret_store
        self._clock = clock

    def authenticate_request(self, environ: WSGIEnvironment) -> AdminCaller:
        """Return the caller, or raise `OAuthRequestError` with status 401 or 403."""
        credentials = _parse_client_credentials(environ.get("HTTP_AUTHORIZATION", ""))
        if credentials is None:
            return self._admin_authenticator.authenticate_request(environ, SCIM_PATH, SCIM_SCOPE)
        client_id, secret = credentials
        client = None
        if client_id.isprintable():
            with suppress(ClientLookupError):
                client = self._client_registry.get_client_for_token_request(client_id)
        if not (
            client and is_valid_client_secret(self._secret_store, client, secret, self._clock())
        ):
            description = "The client is unknown or blocked, or its secret is incorrect or rotated."
            raise build_token_error("wrong_secret", description)
        if SCIM_SCOPE not in client.admin_scopes:
            description = f"The client {client.id} lacks the admin scope {SCIM_SCOPE}."
            raise build_scope_error("admin_scope", description, SCIM_SCOPE)
        # The provisioning service could also use the secret at the token endpoint.
        if len(client.admin_scopes) > 1 or client.resources or client.served_resources:
            description = (
                f"The client {client.id} has other permissions, which its secret would give to "
                f"the provisioning service. Create a client with only the admin scope {SCIM_SCOPE}."
            )
            raise build_scope_error("other_permissions", description, SCIM_SCOPE)
        self._client_registry.record_use(client)
        actor = Actor(f"client:{client.id}", environ.get("REMOTE_ADDR"))
        return AdminCaller(client, actor, frozenset([SCIM_SCOPE]))


def _parse_client_credentials(header: str) -> tuple[str, str] | None:
    """Return the client ID and secret in `header`, or None if it may contain an access token.

    Some provisioning services can store only a constant bearer token, which is "ID.SECRET".
    """
    scheme, _, token = header.partition(" ")
    client_id, _, secret = token.strip().rpartition(".")
    if scheme.lower() == "bearer" and secret.startswith(SECRET_PREFIX):
        return client_id, secret
    if (
        scheme.lower() == "basic"
        and header.isascii()
        and (basic := Authorization.from_header(header))
    ):
        return basic.username or "", basic.password or ""
    return None
