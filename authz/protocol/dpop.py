"""Verification of DPoP proofs (RFC 9449) for the token endpoint and the guard."""

import re
from collections.abc import Collection
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec

from authz.common.cache import BoundedCache
from authz.common.encoding import hash_sha256
from authz.protocol import jwt
from authz.protocol.jwt import CLOCK_LEEWAY, InvalidJwtError, PublicKeys
from authz.protocol.urls import get_origin

PROOF_TYPE = "dpop+jwt"
# The maximum age of a proof in seconds, measured from its `iat` claim.
MAX_PROOF_AGE = 120
# After this many seconds, an accepted proof has expired according to every replica's clock.
REPLAY_CACHE_TTL = MAX_PROOF_AGE + 2 * CLOCK_LEEWAY
MAX_JTI_LENGTH = 256
KEY_CACHE_SIZE = 2000

_ERROR_LABEL = "The proof"
_PERCENT_ESCAPE = re.compile("%[0-9A-Fa-f]{2}")

# A client signs all its proofs with one key, and importing a key takes as long as verifying a
# signature, so imported keys are cached.
_key_cache: BoundedCache[str, tuple[PublicKeys, str]] = BoundedCache(KEY_CACHE_SIZE)


class InvalidDpopProofError(Exception):
    """A DPoP proof is invalid. The message is fixed ASCII text, safe for a header or a log."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class DpopProof(msgspec.Struct, frozen=True):
    """A proof that matches its request. The caller must check its nonce and detect replay."""

    # The JWK thumbprint of the proof's key (RFC 7638).
    dpop_jkt: str
    # The key in a replay store. It includes the thumbprint, so one client cannot consume another
    # client's `jti`.
    replay_id: str
    nonce: str | None


def verify_dpop_proof(
    text: str, method: str, urls: Collection[str], now: float, access_token: str | None = None
) -> DpopProof:
    """Verify the DPoP header value `text` (RFC 9449 §4.3).

    `method` is the request's HTTP method, and `urls` are its accepted URLs, normalized by
    `normalize_htu`. If `access_token` is given, the `ath` claim must be its hash. Raise
    `InvalidDpopProofError` if any check fails.
    """
    if "," in text:
        raise InvalidDpopProofError("several_proofs", "Send one DPoP header")
    try:
        proof = jwt.parse_jwt(text, label=_ERROR_LABEL)
    except InvalidJwtError as error:
        raise InvalidDpopProofError("malformed_proof", str(error)) from None
    claims = proof.claims
    jti = claims.get("jti")
    issued_at = claims.get("iat")
    nonce = claims.get("nonce")
    if proof.typ != PROOF_TYPE:
        raise InvalidDpopProofError("proof_type", f"The proof's typ is not {PROOF_TYPE}")
    if not isinstance(jti, str) or not 0 < len(jti) <= MAX_JTI_LENGTH:
        raise InvalidDpopProofError(
            "proof_jti", f"The proof needs a jti of at most {MAX_JTI_LENGTH} characters"
        )
    if claims.get("htm") != method:
        raise InvalidDpopProofError(
            "proof_method", "The proof's htm does not match the HTTP method"
        )
    if normalize_htu(claims.get("htu")) not in urls:
        raise InvalidDpopProofError("proof_url", "The proof's htu does not match the request URL")
    if (
        not isinstance(issued_at, int | float)
        or not now - MAX_PROOF_AGE <= issued_at <= now + CLOCK_LEEWAY
    ):
        raise InvalidDpopProofError(
            "proof_time", "The proof's iat is missing, too old or in the future"
        )
    if access_token is not None and claims.get("ath") != hash_sha256(access_token):
        raise InvalidDpopProofError(
            "proof_token", "The proof's ath does not match the access token"
        )
    keys, thumbprint = _import_proof_key(proof.header.get("jwk"))
    try:
        keys.verify_signature(proof, label=_ERROR_LABEL)
    except InvalidJwtError as error:
        raise InvalidDpopProofError("proof_signature", str(error)) from None
    return DpopProof(
        thumbprint, hash_sha256(f"{thumbprint}.{jti}"), nonce if type(nonce) is str else None
    )


def normalize_htu(url: object) -> str | None:
    """Normalize the origin and percent-encoding of `url`, and remove its query and fragment.

    Return None if `url` is not an http or https URL. See RFC 9449 §4.3.
    """
    if not isinstance(url, str):
        return None
    try:
        return get_origin(url) + _PERCENT_ESCAPE.sub(
            _normalize_percent_escape, urlsplit(url).path or "/"
        )
    except ValueError, KeyError:
        return None


def _normalize_percent_escape(match: re.Match[str]) -> str:
    return quote(unquote(match[0], "latin-1"), safe="", encoding="latin-1")


def _import_proof_key(jwk: Any) -> tuple[PublicKeys, str]:
    """Return `jwk` as a single-key set, with its thumbprint."""
    try:
        cache_key = repr(jwk)
        if (cache_entry := _key_cache.get(cache_key)) is None:
            keys = PublicKeys({"keys": [jwk]})
            cache_entry = keys, keys.keys[0].thumbprint()
            _key_cache.put(cache_key, cache_entry)
    except ValueError, IndexError:
        raise InvalidDpopProofError(
            "proof_key", "The proof's jwk is not a usable public key"
        ) from None
    return cache_entry
