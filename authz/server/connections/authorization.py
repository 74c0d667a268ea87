"""The authorization code flow at a connection's provider, for one user in one browser."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal, NoReturn

import msgspec

from authz.common.clock import MINUTE, Clock
from authz.common.encoding import generate_secret
from authz.errors import AuthzError, ServiceUnavailableError
from authz.protocol.connection import CREDENTIAL_PATTERN
from authz.server.audit import Actor
from authz.server.connections.encryption import CredentialSecrets
from authz.server.connections.provider import OAuthProvider
from authz.server.connections.provider_pool import (
    ProviderFailure,
    ProviderPool,
    log_provider_failure,
)
from authz.server.connections.provider_revocation import ProviderRevoker
from authz.server.connections.requests import ConnectRequest
from authz.server.connections.store import (
    ConnectionStore,
    RequestWithdrawnError,
    compute_token_times,
)
from authz.server.keys.secret_store import SecretStore
from authz.server.settings.connections import ConnectionSettings
from authz.server.store.database import Connection, Database
from authz.server.store.tables import connection_agreements, tickets
from authz.server.store.tables.tickets import OneTimeRecord

AUTHORIZATION_TTL = 15 * MINUTE

# The record kind is also the HMAC label of the record ID.
_RECORD_KIND = "connection_authorization"
_ERROR_CODE_PATTERN = re.compile(r"[a-z_]{1,64}")

FailureReason = ProviderFailure | Literal["expired", "access_denied", "refused", "invalid_response"]


class AuthorizationFailedError(AuthzError):
    """No credential was stored. `code` is the provider's error code if it sent one."""

    def __init__(self, reason: FailureReason, code: str | None = None) -> None:
        super().__init__(f"The authorization failed: {reason}.", code=code or reason)
        self.reason = reason


class _PendingAuthorization(msgspec.Struct, frozen=True):
    code_verifier: str
    context: str
    issuer: str | None
    requires_issuer: bool
    # A token response omits `scope` if it has exactly these (RFC 6749 §5.1).
    scopes: tuple[str, ...] = ()


def get_agreement_id(state: str) -> str:
    """Return the ID of the request that the untrusted `state` parameter names."""
    return state.partition(".")[0]


class AuthorizationFlow:
    def __init__(
        self,
        db: Database,
        secret_store: SecretStore,
        connection_store: ConnectionStore,
        provider_pools: Mapping[str, ProviderPool],
        provider_revoker: ProviderRevoker,
        clock: Clock,
    ) -> None:
        self._db = db
        self._secret_store = secret_store
        self._connection_store = connection_store
        self._provider_pools = provider_pools
        self._provider_revoker = provider_revoker
        self._clock = clock

    def list_scopes(self, connection: ConnectionSettings) -> tuple[str, ...]:
        """Return the scopes to request, which a remote MCP server selects unless they are set."""
        if connection.mcp_url and not connection.scopes:
            with suppress(AuthzError):  # `begin_authorization` reports the failure.
                pool = self._provider_pools[connection.name]
                return pool.run_call(lambda provider: provider.list_scopes())
        return connection.scopes

    def begin_authorization(self, actor: Actor, request: ConnectRequest, browser_id: str) -> str:
        """Return the provider's URL for the user. Raise `AuthorizationFailedError` on failure."""
        agreement = request.agreement
        state, code_verifier = f"{agreement.id}.{generate_secret()}", generate_secret()
        try:
            authorization = self._provider_pools[agreement.name].run_call(
                lambda provider: provider.begin_authorization(state, code_verifier)
            )
        except AuthzError as error:
            self._raise_provider_failure(actor, request, error)
        pending = _PendingAuthorization(
            code_verifier,
            authorization.context,
            authorization.issuer,
            authorization.requires_issuer,
            self.list_scopes(request.connection),
        )

        def store_authorization(conn: Connection) -> None:
            if not connection_agreements.update_agreement(conn, agreement.id, refusal=None):
                raise RequestWithdrawnError
            plaintext = msgspec.json.encode(pending).decode()
            record = OneTimeRecord(
                id=self._hash_state(agreement.name, browser_id, state),
                kind=_RECORD_KIND,
                user_id=agreement.user_id,
                payload={"ciphertext": self._secret_store.encrypt_value(conn, plaintext)},
                expires_at=int(self._clock()) + AUTHORIZATION_TTL,
            )
            tickets.insert_one_time_record(conn, record)

        self._db.run_transaction(store_authorization)
        return authorization.url

    def complete_authorization(
        self,
        actor: Actor,
        request: ConnectRequest,
        browser_id: str,
        callback_name: str,
        query: Mapping[str, Sequence[str]],
    ) -> None:
        """Redeem the response `query`, which arrived at the callback of `callback_name`.

        `request` is the one that the `state` parameter names. Raise `AuthorizationFailedError` or
        `RequestWithdrawnError` if no credential is stored.
        """
        parameters = {name: values[0] for name, values in query.items()}
        record_id = self._hash_state(callback_name, browser_id, parameters["state"])
        record = self._db.run_transaction(
            tickets.consume_one_time_record, _RECORD_KIND, record_id, self._clock()
        )
        if record is None:
            raise AuthorizationFailedError("expired")
        plaintext = self._secret_store.decrypt_value(record.payload["ciphertext"])
        pending = msgspec.json.decode(plaintext, type=_PendingAuthorization)
        # An error response needs these checks too (RFC 9207 §2.4).
        if any(len(values) > 1 for values in query.values()):
            self._raise_failure(actor, request, "invalid_response", "duplicate_parameter")
        if not _is_expected_issuer(pending, parameters.get("iss")):
            self._raise_failure(actor, request, "invalid_response", "issuer_mismatch")
        if (code := parameters.get("error")) is not None:
            reason: FailureReason = "access_denied" if code == "access_denied" else "refused"
            self._raise_failure(
                actor, request, reason, code if _ERROR_CODE_PATTERN.fullmatch(code) else None
            )
        if not parameters.get("code"):
            self._raise_failure(actor, request, "invalid_response", "missing_code")
        try:
            self._provider_pools[callback_name].run_call(
                self._redeem_code, actor, request, pending, parameters
            )
        except RequestWithdrawnError:
            raise
        except AuthzError as error:
            self._raise_provider_failure(actor, request, error)

    def _redeem_code(
        self,
        provider: OAuthProvider,
        actor: Actor,
        request: ConnectRequest,
        pending: _PendingAuthorization,
        parameters: Mapping[str, str],
    ) -> None:
        agreement, requested_at = request.agreement, self._clock()
        tokens = provider.redeem_code(pending.context, parameters, pending.code_verifier)
        secrets = CredentialSecrets(tokens.access_token, tokens.refresh_token, pending.context)
        times = compute_token_times(
            requested_at, tokens.expires_in, is_refreshable=bool(tokens.refresh_token)
        )
        try:
            if not CREDENTIAL_PATTERN.fullmatch(tokens.access_token):
                raise ServiceUnavailableError("The token response has no valid access token.")
            self._db.run_transaction(
                self._connection_store.store_credential,
                actor,
                agreement,
                secrets,
                scopes=tokens.scopes or pending.scopes,
                **times,
            )
        except AuthzError:
            self._provider_revoker.revoke_if_disconnected(
                agreement.user_id, agreement.name, secrets
            )
            raise

    def _raise_provider_failure(
        self, actor: Actor, request: ConnectRequest, error: AuthzError
    ) -> NoReturn:
        self._raise_failure(
            actor, request, log_provider_failure(request.connection.name, "authorization", error)
        )

    def _raise_failure(
        self, actor: Actor, request: ConnectRequest, reason: FailureReason, code: str | None = None
    ) -> NoReturn:
        self._db.run_transaction(
            self._connection_store.record_refusal,
            actor,
            request.agreement,
            "declined" if reason == "access_denied" else "failed",
            step="authorization",
            reason=code or reason,
        )
        raise AuthorizationFailedError(reason, code) from None

    def _hash_state(self, connection_name: str, browser_id: str, state: str) -> str:
        values = connection_name, browser_id, state
        return self._secret_store.compute_hmac(_RECORD_KIND, repr(values))


def _is_expected_issuer(pending: _PendingAuthorization, issuer: str | None) -> bool:
    if issuer is None:
        return not pending.requires_issuer
    return pending.issuer in (None, issuer)
