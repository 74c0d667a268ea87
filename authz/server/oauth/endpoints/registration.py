"""Dynamic Client Registration (RFC 7591), for clients that publish no metadata document.

Authlib's endpoint is not used, because it rejects the entire registration for one unknown grant
type or redirect URI. A registration is validated in the same way as a metadata document.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from wsgiref.types import WSGIEnvironment

from msgspec import structs

from authz.common.clock import DAY, HOUR, Clock
from authz.common.encoding import generate_id
from authz.http.addresses import get_rate_limit_key
from authz.protocol.revocation_feed import generate_revocation_id
from authz.server.audit import Actor, AuditLog
from authz.server.clients.client import ClientLookupError
from authz.server.clients.metadata import (
    SECRET_AUTH_METHODS,
    ClientMetadata,
    parse_registration_metadata,
)
from authz.server.clients.parsing import (
    InvalidMetadataError,
    decode_utf8_body,
    parse_metadata_fields,
    quote_value,
)
from authz.server.clients.redirects import is_loopback_redirect, strip_loopback_port
from authz.server.clients.registry import ClientRegistry
from authz.server.clients.secrets import generate_client_secret
from authz.server.keys.secret_store import SecretStore
from authz.server.rate_limit import RateLimit
from authz.server.settings import Settings
from authz.server.store.database import Connection, Database
from authz.server.store.tables import clients
from authz.server.store.tables.clients import ClientRow
from authz.server.wsgi.endpoint import EndpointResponse, read_body
from authz.server.wsgi.errors import OAuthRequestError

MAX_REGISTRATION_BYTES = 8 * 1024
UNUSED_REGISTRATION_TTL = DAY
# The expiry of an unused shared registration is extended at most once per interval, so that
# repeated registrations cause no database write.
RENEWAL_INTERVAL = HOUR
# The global rate limit is the limit per IP address multiplied by this factor.
GLOBAL_LIMIT_FACTOR = 20


class RegistrationEndpoint:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        secret_store: SecretStore,
        client_registry: ClientRegistry,
        audit_log: AuditLog,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._db = db
        self._secret_store = secret_store
        self._client_registry = client_registry
        self._audit_log = audit_log
        self._clock = clock

    def handle_request(self, environ: WSGIEnvironment) -> EndpointResponse:
        """Handle a registration request, and return the client information (RFC 7591 §3.2.1)."""
        metadata, auth_method = self._validate_request(read_body(environ))
        ip_address = environ.get("REMOTE_ADDR")
        loopback_only = self._settings.clients.dynamic_registration == "loopback"
        if loopback_only and metadata.auth_methods == {"none"}:
            credentials = self._register_shared_client(metadata, ip_address)
        else:
            credentials = self._register_new_client(metadata, auth_method, ip_address)
        registered_values = {"response_types": ["code"], "token_endpoint_auth_method": auth_method}
        body = metadata.to_dict() | registered_values | credentials
        # The response must list all registered metadata (RFC 7591 §3.2.1), so the list of methods
        # is omitted only if the client can use no method other than `auth_method`.
        if metadata.auth_methods - SECRET_AUTH_METHODS <= {auth_method}:
            del body["token_endpoint_auth_methods_supported"]
        return EndpointResponse(body, 201)

    def _validate_request(self, body: bytes) -> tuple[ClientMetadata, str]:
        """Return the metadata to register, and the authentication method for the response."""
        settings = self._settings.clients
        try:
            fields = parse_metadata_fields(decode_utf8_body(body))
            metadata = parse_registration_metadata(fields, settings.redirect_schemes)
            if "authorization_code" not in metadata.grant_types:
                raise InvalidMetadataError(
                    "grant_types must include authorization_code. "
                    "Other clients must be created by the operator."
                )
            if settings.dynamic_registration == "loopback":
                metadata = _filter_loopback_redirects(metadata)
            self._client_registry.policy.check_dcr_client(metadata)
        except InvalidMetadataError as error:
            raise _build_registration_error(
                str(error), is_redirect_uri_error=error.is_redirect_uri_error
            ) from None
        except ClientLookupError as error:
            raise OAuthRequestError("invalid_redirect_uri", error.reason, str(error)) from None
        requested_method = fields.get("token_endpoint_auth_method", "").strip().lower()
        if requested_method in metadata.auth_methods:
            return metadata, requested_method
        return metadata, min(metadata.auth_methods)

    def _register_new_client(
        self, metadata: ClientMetadata, auth_method: str, ip_address: str | None
    ) -> dict[str, Any]:
        row = self._build_row(generate_id("d"), metadata)
        credentials = {"client_id": row.id, "client_id_issued_at": row.created_at}
        if auth_method in SECRET_AUTH_METHODS:
            secret, stored_secret = generate_client_secret(self._secret_store, row.id)
            row = structs.replace(row, secrets=(stored_secret,))
            credentials |= {"client_secret": secret, "client_secret_expires_at": 0}
        self._db.run_transaction(self._store_row, row, ip_address)
        return credentials

    def _register_shared_client(
        self, metadata: ClientMetadata, ip_address: str | None
    ) -> dict[str, Any]:
        """Return the ID shared by all public clients with `metadata`, ignoring loopback ports.

        A public client has no credential, so separate IDs would not isolate its installations
        (RFC 7591 §3.2.1 allows one ID for all instances of a client).
        """
        redirect_uris = tuple(sorted(set(map(strip_loopback_port, metadata.redirect_uris))))
        metadata = replace(metadata, redirect_uris=redirect_uris)
        # The hash is unkeyed, so that a blocked client stays blocked after the issuer changes.
        digest = hashlib.sha256(json.dumps(metadata.to_dict(), sort_keys=True).encode())
        row = self._build_row(f"d_{digest.hexdigest()[:32]}", metadata)
        stored_row = self._db.run_query(clients.get_client, row.id, row.created_at)
        if stored_row and stored_row.blocked:
            raise OAuthRequestError(
                "invalid_client_metadata",
                "client_blocked",
                f"The operator has blocked the client with this metadata, {row.id}.",
            )
        renew_before = row.created_at + UNUSED_REGISTRATION_TTL - RENEWAL_INTERVAL
        if stored_row is None:
            stored_row = self._db.run_transaction(self._store_row, row, ip_address)
        elif stored_row.expires_at is not None and stored_row.expires_at < renew_before:
            # If the rate limit is exceeded, the row stays valid until it expires.
            with suppress(OAuthRequestError):
                self._db.run_transaction(self._store_row, row, ip_address)
        return {"client_id": row.id, "client_id_issued_at": stored_row.created_at}

    def _build_row(self, client_id: str, metadata: ClientMetadata) -> ClientRow:
        registration = json.dumps(metadata.to_dict())
        if len(registration) > MAX_REGISTRATION_BYTES:
            raise _build_registration_error(
                f"The client metadata exceeds {MAX_REGISTRATION_BYTES // 1024} KiB."
            )
        now = int(self._clock())
        return ClientRow(
            id=client_id,
            kind="dynamic",
            name=metadata.name,
            revocation_id=generate_revocation_id(),
            registration=registration,
            created_at=now,
            expires_at=now + UNUSED_REGISTRATION_TTL,
        )

    def _store_row(self, conn: Connection, row: ClientRow, ip_address: str | None) -> ClientRow:
        """Insert `row`, or renew the unused row with its ID. Return the stored row."""
        # The update comes first because it locks the row, which a concurrent purge then skips.
        is_renewed = clients.extend_expiry(conn, row, min_extension=RENEWAL_INTERVAL)
        is_new = not is_renewed and clients.insert_client(conn, row)
        # Concurrent registrations of one client count once: only the first changes the row.
        if is_new or is_renewed:
            self._consume_rate_limit(conn, ip_address, row.created_at)
        if is_new:
            actor = Actor(f"client:{row.id}", ip_address)
            self._audit_log.record_event(
                conn, "client.registered", actor, client_id=row.id, name=row.name
            )
            return row
        return clients.get_client(conn, row.id, row.created_at) or row

    def _consume_rate_limit(self, conn: Connection, ip_address: str | None, now: int) -> None:
        ip_limit = self._settings.clients.registrations_per_hour
        for key, limit, limit_scope in (
            (get_rate_limit_key(ip_address), ip_limit, "from one IP address"),
            ("all", ip_limit * GLOBAL_LIMIT_FACTOR, "from all IP addresses"),
        ):
            build_error = partial(_build_rate_limit_error, limit, limit_scope)
            RateLimit(f"register:{key}", HOUR, limit, build_error).consume_attempt(conn, now)


def _filter_loopback_redirects(metadata: ClientMetadata) -> ClientMetadata:
    redirect_uris = tuple(filter(is_loopback_redirect, metadata.redirect_uris))
    if not redirect_uris:
        raise InvalidMetadataError(
            "redirect_uris must include a loopback URI such as http://127.0.0.1/callback, because "
            "this server has dynamic_registration = 'loopback'. To use "
            f"{quote_value(metadata.redirect_uris[0][:100])}, publish a Client ID Metadata "
            "Document, or ask the operator to run `authz clients create` or to set "
            "dynamic_registration = true.",
            is_redirect_uri_error=True,
        )
    return replace(metadata, redirect_uris=redirect_uris)


def _build_rate_limit_error(limit: int, limit_scope: str, retry_after: int) -> OAuthRequestError:
    error_description = f"The limit is {limit} registrations per hour {limit_scope}."
    error = OAuthRequestError(
        "temporarily_unavailable", "registration_limit", error_description, status=429
    )
    error.extra_headers.append(("Retry-After", str(retry_after)))
    return error


def _build_registration_error(
    error_description: str, *, is_redirect_uri_error: bool = False
) -> OAuthRequestError:
    error_code = "invalid_redirect_uri" if is_redirect_uri_error else "invalid_client_metadata"
    return OAuthRequestError(error_code, "bad_registration", error_description)
