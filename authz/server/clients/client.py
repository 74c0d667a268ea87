"""The client model that the OAuth endpoints use, for every registration method."""

from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from authz.server.clients.fingerprint import compute_client_fingerprint
from authz.server.clients.redirects import is_registered_redirect_uri
from authz.server.settings.clients import GRANT_TYPES, SHARED_CLIENT_ID_PATTERN
from authz.server.store.tables.clients import CachedResponse, ClientKind, ClientSecretHash

if TYPE_CHECKING:
    from authlib.oauth2.rfc6749 import ClientMixin

    from authz.protocol.jwt import PublicKeys
else:

    class ClientMixin:
        """Authlib's mixin is only an interface, and its import would slow the list commands."""


# The client of the grants that `authz token` creates.
CLI_CLIENT_ID = "authz-cli"
CLI_CLIENT_NAME = "authz token"
REFRESHABLE_GRANT_TYPES = frozenset({GRANT_TYPES["authorization_code"], GRANT_TYPES["device_code"]})


class ClientLookupError(Exception):
    """The client is unknown, is not allowed or has invalid metadata."""

    def __init__(self, reason: str, message: str, *, is_transient: bool = False) -> None:
        super().__init__(message)
        # A stable code for the log and the metrics, such as "client_blocked".
        self.reason = reason
        # Whether the client's host had an outage, so that a retry may succeed.
        self.is_transient = is_transient


class Client(msgspec.Struct, ClientMixin, frozen=True, kw_only=True, dict=True):
    """A client's metadata combined with the permissions that the operator has assigned to it."""

    id: str
    # A "dynamic" (DCR) client has no verified property, whereas a CIMD client has a verified host.
    kind: ClientKind
    name: str
    redirect_uris: tuple[str, ...] = ()
    # The allowed grant types, which may omit some grant types that the client's metadata lists.
    grant_types: frozenset[str] = frozenset()
    auth_methods: frozenset[str] = frozenset({"none"})
    # Whether the metadata declares that the client always uses DPoP, or always uses PAR.
    requires_dpop: bool = False
    requires_par: bool = False
    # Whether the operator added, pinned or created the client, or configured a rule for it.
    approved: bool = False
    skip_consent: bool = False
    # The resources that the client may get tokens for. None allows every resource.
    resources: frozenset[str] | None = None
    # The scopes of the client credentials grant. None selects each resource's default scopes.
    client_credentials_scopes: tuple[str, ...] | None = None
    # The resources for which the client is the resource server (`clients create --for-resource`).
    served_resources: frozenset[str] = frozenset()
    # The scopes for the admin API and SCIM. Only a pre-registered client has any.
    admin_scopes: tuple[str, ...] = ()
    # Empty if the client has no database row, such as a CIMD client before its first consent.
    revocation_id: str = ""
    secrets: tuple[ClientSecretHash, ...] = ()
    keys: PublicKeys | None = None
    jwks_uri: str | None = None
    # The time at which the metadata document becomes stale, if the document was fetched.
    fresh_until: int | None = None
    # The fetched document, set only while the client has no row to store it in.
    cached_response: CachedResponse | None = None

    @property
    def host(self) -> str | None:
        """The host of a CIMD client's document, which is the client's only verified property."""
        return urlsplit(self.id).netloc.lower() if self.kind == "document" else None

    @cached_property
    def fingerprint(self) -> str:
        return compute_client_fingerprint(
            self.redirect_uris, self.auth_methods, self.keys, self.jwks_uri
        )

    @property
    def has_refreshable_grant_type(self) -> bool:
        return not self.grant_types.isdisjoint(REFRESHABLE_GRANT_TYPES)

    def can_access_resource(self, resource: str) -> bool:
        return self.resources is None or resource in self.resources

    # The remaining methods implement Authlib's `ClientMixin`.

    def get_client_id(self) -> str:
        return self.id

    def get_default_redirect_uri(self) -> str | None:
        # The redirect URI of a shared registration has no port, so the request must supply
        # `redirect_uri` (RFC 6749 §3.1.2.3).
        if len(self.redirect_uris) != 1 or SHARED_CLIENT_ID_PATTERN.fullmatch(self.id):
            return None
        return self.redirect_uris[0]

    def check_redirect_uri(self, redirect_uri: str) -> bool:
        return is_registered_redirect_uri(redirect_uri, self.redirect_uris)

    def check_grant_type(self, grant_type: str) -> bool:
        return grant_type in self.grant_types

    def check_response_type(self, response_type: str) -> bool:
        return response_type == "code" and "authorization_code" in self.grant_types


CLI_CLIENT = Client(id=CLI_CLIENT_ID, kind="created", name=CLI_CLIENT_NAME)
