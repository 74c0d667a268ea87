"""The fingerprint of the client metadata that a consent depends on."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from authz.common.encoding import hash_sha256

if TYPE_CHECKING:
    from authz.protocol.jwt import PublicKeys


def compute_client_fingerprint(
    redirect_uris: Collection[str],
    auth_methods: Collection[str],
    keys: PublicKeys | None,
    jwks_uri: str | None,
) -> str:
    """Return a hash of the arguments. When the hash changes, users must consent again.

    Stored consents contain the hash, so the `repr` of the hashed tuple must not change.
    """
    key_identity = sorted(key.thumbprint() for key in keys.keys) if keys else jwks_uri
    return hash_sha256(repr((sorted(redirect_uris), sorted(auth_methods), key_identity)))
