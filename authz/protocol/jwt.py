"""Parsing and verification of untrusted JWTs."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import msgspec

from authz.common.json_depth import MAX_JSON_DEPTH, JsonDepthError, check_json_depth

if TYPE_CHECKING:
    from joserfc.jwk import Key
    from joserfc.jws import CompactSignature

    from authz.protocol.jose import SignatureVerifier

MAX_TOKEN_LENGTH = 16 * 1024
MAX_JWKS_KEYS = 100
# Limits the signature verifications per JWT. Without this limit, the publisher of a key set would
# control the CPU time that rejecting a signature takes.
MAX_CANDIDATE_KEYS = 10
CLOCK_LEEWAY = 60

# Only public-key algorithms are allowed, so a token's `alg` can never be `none` or an HMAC.
ALLOWED_ALGORITHMS = (
    *("ES256", "ES384", "ES512"),
    *("RS256", "RS384", "RS512"),
    *("PS256", "PS384", "PS512"),
    *("Ed25519", "EdDSA"),
)

_CLAIMS_DECODER = msgspec.json.Decoder(dict[str, Any])


class InvalidJwtError(Exception):
    """A JWT is invalid. The message is a fixed ASCII phrase, safe for a header or a log."""


class UnknownKeyError(InvalidJwtError):
    """No key matches the JWT. The signer may have published a key since the last fetch."""


class Jwt(msgspec.Struct, frozen=True):
    """A well-formed JWT. Its content is untrusted until `PublicKeys.verify_signature` returns."""

    header: dict[str, Any]
    claims: dict[str, Any]
    jws: CompactSignature

    @property
    def typ(self) -> str:
        """The media type in its short form (RFC 7515 §4.1.9); empty if there is none."""
        return str(self.header.get("typ", "")).lower().removeprefix("application/")


def parse_jwt(text: str, max_length: int = MAX_TOKEN_LENGTH, *, label: str = "the token") -> Jwt:
    """Parse the compact JWS `text` and validate its header, without verifying the signature.

    Raise `InvalidJwtError` on failure. `label` is the subject of the error message.
    """
    import authz.protocol.jose as jose  # The fastest import form for an already loaded module.

    if len(text) > max_length:
        raise InvalidJwtError(f"{label} is longer than {max_length} characters")
    try:
        compact_jws = jose.parse_compact_jws(text)
        header = compact_jws.protected
        algorithm = header["alg"]
        check_json_depth(compact_jws.payload)
        claims = _CLAIMS_DECODER.decode(compact_jws.payload)
    except JsonDepthError:
        raise InvalidJwtError(
            f"{label} exceeds the maximum nesting depth of {MAX_JSON_DEPTH}"
        ) from None
    except jose.MALFORMED_INPUT_ERRORS:
        raise InvalidJwtError(f"{label} is not a signed JWT") from None
    if algorithm not in ALLOWED_ALGORITHMS:
        raise InvalidJwtError(f"{label}'s alg is not an accepted algorithm")
    if "crit" in header or "b64" in header:
        raise InvalidJwtError(f"{label} needs an extension that is not supported")
    if not isinstance(header.get("kid", ""), str):
        raise InvalidJwtError(f"{label}'s kid is not a string")
    return Jwt(header, claims, compact_jws)


class PublicKeys:
    """A signer's JWK Set (RFC 7517 §5), without the keys that cannot verify a signature.

    The constructor raises `ValueError` if `jwks` is malformed, is too large or contains a secret.
    """

    def __init__(self, jwks: object) -> None:
        from authz.protocol import jose

        key_list = jwks.get("keys") if isinstance(jwks, dict) else None
        if not isinstance(key_list, list):
            raise ValueError('is not a key set, which has the form {"keys": [...]}')
        if len(key_list) > MAX_JWKS_KEYS:
            raise ValueError(f"has more than {MAX_JWKS_KEYS} keys")
        if any(isinstance(jwk, dict) and ("d" in jwk or "k" in jwk) for jwk in key_list):
            raise ValueError("contains a private or symmetric key")
        self.keys = tuple(key for jwk in key_list if (key := jose.import_key(jwk)))
        self.key_ids = frozenset(key.kid for key in self.keys if key.kid)
        self._keys_by_id = {
            kid: tuple(key for key in self.keys if key.kid == kid) for kid in self.key_ids
        }
        self._keys_without_id = tuple(key for key in self.keys if key.kid is None)
        self._verifiers: dict[tuple[str, int], SignatureVerifier] = {}

    def verify_signature(self, jwt: Jwt, *, label: str = "the token") -> Key:
        """Return the key that signed `jwt`. A key in the JWT's own header is never used.

        Raise `UnknownKeyError` if no key matches the `kid`, and `InvalidJwtError` if verification
        fails. `label` is the subject of the error message.
        """
        kid = jwt.header.get("kid")
        candidates = (
            self.keys if kid is None else self._keys_by_id.get(kid, ()) + self._keys_without_id
        )
        if not candidates:
            raise UnknownKeyError(f"{label}'s signing key is unknown")
        if len(candidates) > MAX_CANDIDATE_KEYS:
            raise InvalidJwtError(
                f"{label} needs a kid that at most {MAX_CANDIDATE_KEYS} keys could have"
            )
        # `parse_jwt` has validated every header parameter used here, so joserfc's header
        # validation is skipped.
        for key in candidates:
            cache_key = jwt.header["alg"], id(key)
            if cache_key not in self._verifiers:
                from authz.protocol import jose

                self._verifiers[cache_key] = jose.SignatureVerifier(key, cache_key[0])
            if self._verifiers[cache_key].is_valid_signature(jwt.jws):
                return key
        raise InvalidJwtError(f"{label}'s signature is invalid")


def validate_time_claims(claims: dict[str, Any], now: float) -> None:
    """Raise `InvalidJwtError` unless `exp`, `iat` and `nbf` are valid at `now`.

    `exp` is required and has no leeway. `iat` and `nbf` may be `CLOCK_LEEWAY` seconds ahead.
    """
    expires_at = claims.get("exp", -1)
    issued_at = claims.get("iat", 0)
    not_before = claims.get("nbf", 0)
    for timestamp in (expires_at, issued_at, not_before):
        if type(timestamp) not in (int, float) or not 0 <= timestamp < 2**40:
            raise InvalidJwtError(
                "the token's exp is missing, or exp, iat or nbf is not a timestamp"
            )
    if expires_at <= now:
        raise InvalidJwtError("the token has expired")
    if max(issued_at, not_before) > now + CLOCK_LEEWAY:
        raise InvalidJwtError("the token is not valid yet")


def require_single_audience(claims: dict[str, Any], expected_audiences: Collection[str]) -> str:
    """Return the `aud` claim. Raise `InvalidJwtError` unless it is in `expected_audiences`.

    A token with several audiences is rejected because one audience could replay it to another.
    """
    audience = claims.get("aud")
    if isinstance(audience, list) and len(audience) == 1:
        audience = audience[0]
    if not isinstance(audience, str) or audience not in expected_audiences:
        raise InvalidJwtError("the token is for another audience")
    return audience
