"""The refresh token grant, with rotation, a grace window and replay detection."""

from typing import Any

from authlib.oauth2.rfc6749 import RefreshTokenGrant

from authz.common.clock import Clock
from authz.errors import ServiceUnavailableError
from authz.server.clients.client import Client
from authz.server.keys.secret_store import SecretStore
from authz.server.oauth.authlib_shortcuts import disable_hooks
from authz.server.oauth.dpop import require_dpop_key
from authz.server.oauth.grants.base import TokenGrant, is_owned_by_client
from authz.server.oauth.grants.service import GrantService, build_dpop_binding
from authz.server.oauth.grants.validity import can_refresh_grant
from authz.server.oauth.request import OAuthRequest
from authz.server.oauth.server import OAuthServer
from authz.server.oauth.tokens import refresh_tokens
from authz.server.oauth.tokens.refresh_token_parser import parse_refresh_token
from authz.server.oauth.tokens.refresh_token_source import (
    generate_rotation_salt,
    is_from_latest_rotation_source,
)
from authz.server.oauth.tokens.refresh_tokens import RefreshToken
from authz.server.settings import Settings
from authz.server.store.database import Database
from authz.server.store.tables import grants
from authz.server.store.tables.grants import Grant
from authz.server.store.tables.users import User
from authz.server.wsgi.errors import (
    OAuthRequestError,
    build_grant_type_error,
    build_invalid_grant_error,
)

_INVALID_TOKEN_MESSAGE = (
    "The refresh token is unknown, expired or revoked. Start a new authorization request."
)
_STALE_TOKEN_MESSAGE = (
    "'refresh_token' was replaced by a newer refresh token. "
    "Send the newest refresh token, or start a new authorization request."
)


@disable_hooks
class RefreshGrant(TokenGrant, RefreshTokenGrant[Client, User, Any]):
    def __init__(
        self,
        server: OAuthServer,
        settings: Settings,
        db: Database,
        secret_store: SecretStore,
        grant_service: GrantService,
        clock: Clock,
        request: OAuthRequest,
    ) -> None:
        super().__init__(request, server)
        self._settings = settings
        self._db = db
        self._secret_store = secret_store
        self._grant_service = grant_service
        self._clock = clock

    def validate_token_request(self) -> None:
        request = self.request
        if "client_id" not in request.form and not request.has_client_credentials:
            # A public client may omit client_id (RFC 6749 §6). A confidential client then fails
            # authentication.
            request.payload.data["client_id"] = self._fetch_grant(self._parse_token())[0].client_id
        client = self.authenticate_token_endpoint_client()
        if not (client.check_grant_type(self.GRANT_TYPE) or client.has_refreshable_grant_type):
            raise build_grant_type_error(self.GRANT_TYPE)
        self._presented_token = self._parse_token()
        self._grant, self._user = self._load_grant(self._presented_token)
        if not can_refresh_grant(client, self._grant):
            raise build_grant_type_error(self.GRANT_TYPE)
        self._grace_start = self._clock() - self._settings.tokens.refresh_grace
        self._current_token, self._needs_rotation = self._resolve_current_token(self._grant)
        self.token_parameters = self._grant_service.resolve_access(
            self.request, self._grant, self._user, self._resolve_scopes(self._grant)
        )

    def consume_credential(self) -> RefreshToken:
        grant, token, needs_rotation = self._grant, self._current_token, self._needs_rotation
        while True:
            if needs_rotation and (successor := self._rotate_token(grant, token)):
                return successor
            # The request is a retry, or a concurrent request rotated the token first. Reload the
            # grant, because a revocation may have occurred during revalidation with the identity
            # provider, and the access token would then contain the user's new revocation ID.
            grant, _ = self._load_grant(self._presented_token)
            token, needs_rotation = self._resolve_current_token(grant)
            if not needs_rotation:
                self._grant_service.undelivered_tokens.mark_current_token_resent(grant)
                return token

    def _rotate_token(self, grant: Grant, token: RefreshToken) -> RefreshToken | None:
        """Store and return the successor of `token`. Return None if `grant` has changed."""
        now, presented_generation = self._clock(), self._presented_token.generation
        new_salt = generate_rotation_salt(self._secret_store, self._settings, self.request)
        successor, columns = refresh_tokens.prepare_rotation(
            self._secret_store, self._settings.tokens, grant, token, new_salt, now
        )
        if undelivered_count := grant.generation - presented_generation:
            # The grace period of the presented token starts with this rotation.
            rotations = *grant.rotations[-undelivered_count:], columns["rotations"][-1]
            columns["rotations"] = [(now, salt) for _, salt in rotations]
        if grant.dpop_jkt is None and self.request.dpop_jkt:
            columns |= build_dpop_binding(self.request, grant)
        expires_at = columns["expires_at"]
        try:
            # An unacknowledged commit is retried, and the retry then matches no row.
            if not (
                grants.commit_generation_increment(self._db, grant, **columns)
                or successor.is_current(self._secret_store, self._load_grant(token)[0])
            ):
                return None
        except ServiceUnavailableError:
            self._grant_service.undelivered_tokens.record_token(
                grant, presented_generation, columns["secret_hash"], expires_at - int(now)
            )
            raise
        self.token_parameters.not_after = expires_at
        return successor

    def _parse_token(self) -> RefreshToken:
        encoded_token = self.request.require_parameter("refresh_token")
        if (token := parse_refresh_token(self._db, self._secret_store, encoded_token)) is None:
            raise build_invalid_grant_error("unknown_refresh_token", _INVALID_TOKEN_MESSAGE)
        return token

    def _fetch_grant(self, token: RefreshToken) -> tuple[Grant, User]:
        grant_and_user = self._db.load_value_in_batch(grants.get_grants_with_users, token.grant_id)
        if grant_and_user is None:
            raise build_invalid_grant_error("grant_ended", _INVALID_TOKEN_MESSAGE)
        return grant_and_user

    def _load_grant(self, token: RefreshToken) -> tuple[Grant, User]:
        """Return the grant of `token` and its user, if the request's client and key may use it."""
        grant_and_user = self._fetch_grant(token)
        grant = grant_and_user[0]
        if not is_owned_by_client(grant, self.request):
            raise build_invalid_grant_error("other_client", _INVALID_TOKEN_MESSAGE)
        if grant.dpop_jkt is not None and grant.dpop_jkt != self.request.dpop_jkt:
            # The party that later bound the grant may have stolen this token while it was unbound.
            if token.generation < (grant.bound_from or 0):
                raise self._reject_stale_token(grant)
            require_dpop_key(self.request, grant.dpop_jkt)
        return grant_and_user

    def _resolve_current_token(self, grant: Grant) -> tuple[RefreshToken, bool]:
        """Return the current refresh token of `grant`, and whether this request must rotate it.

        The presented token must be current, have been rotated within `refresh_grace`, or have a
        successor that was not delivered. Any other old token is stale.
        """
        presented_token = self._presented_token
        token: RefreshToken | None = presented_token
        needs_rotation = True
        if presented_token.generation < grant.generation:
            needs_rotation = self._grant_service.undelivered_tokens.is_current_token_undelivered(
                grant, presented_token.generation
            )
            not_before = 0 if needs_rotation else self._grace_start
            token = presented_token.derive_current_token(grant, not_before)
            if token is None:
                raise self._reject_stale_token(grant)
        if token is None or not token.is_current(self._secret_store, grant):
            raise build_invalid_grant_error("unknown_refresh_token", _INVALID_TOKEN_MESSAGE)
        return token, needs_rotation

    def _reject_stale_token(self, grant: Grant) -> OAuthRequestError:
        """Return the error for a stale token. Revoke `grant` if the token may have been stolen."""
        if is_from_latest_rotation_source(self._secret_store, self._settings, self.request, grant):
            return build_invalid_grant_error("refresh_token_stale", _STALE_TOKEN_MESSAGE)
        return self._grant_service.revoke_replayed_grant(
            self.request, grant, "refresh_token_replayed"
        )

    def _resolve_scopes(self, grant: Grant) -> tuple[str, ...]:
        """Return the scopes of `grant`, narrowed by the known scopes in the `scope` parameter."""
        resource = self._settings.find_resource(grant.resource)
        if resource is None or not (scope := self.request.payload.scope):
            return grant.scopes
        granted_scopes = resource.expand_scopes(grant.scopes)
        requested_scopes = [name for name in scope.split() if name in resource.scopes]
        if any(
            name not in granted_scopes and name not in grant.parameters.denied_scopes
            for name in requested_scopes
        ):
            raise OAuthRequestError(
                "invalid_scope", "wider_scope", "'scope' exceeds the scopes of the grant."
            )
        return tuple(name for name in requested_scopes if name in granted_scopes) or grant.scopes
