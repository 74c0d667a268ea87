"""Refresh tokens, in the format `<grant id>.<generation>.<secret>.<MAC>`.

The MAC proves that this server issued an old token, so replay detection needs no table of used
tokens. Only a hash of the secret is stored, so the database and the master key together cannot
produce a token. Each secret is derived from the previous secret and a stored salt, so a client
that retries can receive the current token again.
"""

import re
from typing import Any

import msgspec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from authz.common.clock import DAY, HOUR
from authz.common.encoding import encode_base64url, generate_secret
from authz.server.keys.secret_store import SecretStore
from authz.server.settings.tokens import TokenSettings
from authz.server.store.tables.grants import Grant

# The maximum number of subsequent rotations for which a retry with an old token is still accepted.
# The limit bounds the size of the grant's row.
MAX_ROTATIONS = 16

_SHA256 = SHA256()

MAC_LABEL = "refresh token"
TOKEN_PATTERN = re.compile(
    r"((g_[0-9a-f]{24})\.([1-9][0-9]{0,11})\.([\w-]{43}))\.([\w-]{43})", re.ASCII
)


class RefreshToken(msgspec.Struct, frozen=True):
    grant_id: str
    generation: int
    secret: str

    @classmethod
    def generate_initial_token(cls, grant_id: str) -> RefreshToken:
        return cls(grant_id, 1, generate_secret())

    def to_string(self, secret_store: SecretStore) -> str:
        body = f"{self.grant_id}.{self.generation}.{self.secret}"
        return f"{body}.{secret_store.compute_hmac(MAC_LABEL, body)}"

    def hash_secret(self, secret_store: SecretStore) -> str:
        return secret_store.compute_hmac("refresh secret", self.secret)

    def is_current(self, secret_store: SecretStore, grant: Grant) -> bool:
        return self.generation == grant.generation and secret_store.verify_hmac(
            "refresh secret", self.secret, grant.secret_hash
        )

    def derive_next_token(self, salt: str) -> RefreshToken:
        mac = HMAC(self.secret.encode(), _SHA256)
        mac.update(salt.encode())
        return RefreshToken(self.grant_id, self.generation + 1, encode_base64url(mac.finalize()))

    def derive_current_token(self, grant: Grant, not_before: float) -> RefreshToken | None:
        """Return the current token of `grant` if this token was rotated after `not_before`."""
        rotation_count = grant.generation - self.generation
        if (
            rotation_count > len(grant.rotations)
            or grant.rotations[-rotation_count][0] <= not_before
        ):
            return None
        token = self
        for _, salt in grant.rotations[-rotation_count:]:
            token = token.derive_next_token(salt)
        return token


def compute_grant_expiry(grant: Grant, token_settings: TokenSettings, last_used_at: int) -> int:
    return min(
        last_used_at + token_settings.grant_idle_ttl, grant.created_at + token_settings.grant_ttl
    )


def get_expiry_tolerance(token_settings: TokenSettings) -> int:
    """Return the number of seconds by which an idle grant may expire early.

    The tolerance is 1 hour for every 10 days of `token_settings.grant_idle_ttl`.
    """
    return token_settings.grant_idle_ttl // (10 * DAY) * HOUR


def build_renewal_columns(
    secret_store: SecretStore,
    token_settings: TokenSettings,
    grant: Grant,
    token: RefreshToken,
    now: float,
) -> dict[str, Any]:
    """Return the column values that make `token` the current refresh token of `grant`."""
    return {
        "secret_hash": token.hash_secret(secret_store),
        "last_used_at": int(now),
        "expires_at": compute_grant_expiry(grant, token_settings, int(now)),
    }


def prepare_rotation(
    secret_store: SecretStore,
    token_settings: TokenSettings,
    grant: Grant,
    token: RefreshToken,
    salt: str,
    now: float,
) -> tuple[RefreshToken, dict[str, Any]]:
    """Return the successor of `token`, and the column values that make the successor current."""
    grace_start = now - token_settings.refresh_grace
    recent_rotations = [
        rotation for rotation in grant.rotations[1 - MAX_ROTATIONS :] if rotation[0] > grace_start
    ]
    successor = token.derive_next_token(salt)
    columns = build_renewal_columns(secret_store, token_settings, grant, successor, now)
    columns["rotations"] = [*recent_rotations, (now, salt)]
    # The released formats keep the stored expiry if the extension is within the tolerance.
    expires_at = columns["expires_at"]
    is_max_expiry = expires_at == grant.created_at + token_settings.grant_ttl
    if (
        0
        <= expires_at - grant.expires_at
        <= (0 if is_max_expiry else get_expiry_tolerance(token_settings))
    ):
        columns["expires_at"] = grant.expires_at
    return successor, columns
