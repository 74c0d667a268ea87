"""Limits on the claims, headers and keys of JWTs and DPoP proofs."""

import time

import pytest
from joserfc.jwk import ECKey

from authz.common.encoding import encode_base64url
from authz.protocol import jwt
from authz.protocol.dpop import MAX_JTI_LENGTH, InvalidDpopProofError, verify_dpop_proof
from tests.support.dpop import DpopKey
from tests.support.issuer import generate_signing_key, sign_jwt

URL = "https://notes.example/mcp"


def test_dpop_proof_with_empty_or_oversized_jti_is_rejected():
    key = DpopKey()

    assert verify_dpop_proof(
        key.sign_proof(URL, jti="j" * MAX_JTI_LENGTH), "POST", [URL], time.time()
    )
    for jti in "", "j" * (MAX_JTI_LENGTH + 1):
        with pytest.raises(InvalidDpopProofError, match="needs a jti"):
            verify_dpop_proof(key.sign_proof(URL, jti=jti), "POST", [URL], time.time())


@pytest.mark.parametrize("claims", [{"exp": 2**40}, {"exp": 9, "iat": -1}, {"exp": float("nan")}])
def test_out_of_range_time_claim_is_rejected(claims):
    with pytest.raises(jwt.InvalidJwtError, match="not a time"):
        jwt.validate_time_claims(claims, 1)


def test_non_string_audience_is_rejected():
    with pytest.raises(jwt.InvalidJwtError, match="another audience"):
        jwt.require_single_audience({"aud": {}}, {URL})


def test_key_with_different_alg_does_not_verify_signature():
    key = generate_signing_key()
    token = jwt.parse_jwt(sign_jwt({}, key))
    keys = jwt.PublicKeys({"keys": [key.as_dict(private=False) | {"alg": "ES384"}]})

    with pytest.raises(jwt.InvalidJwtError, match="signature is invalid"):
        keys.verify_signature(token)


def test_unused_jwk_members_are_not_retained():
    key, padding = generate_signing_key(), [{}] * 10_000
    jwk = key.as_dict(private=False)

    keys = jwt.PublicKeys({"keys": [jwk | {"note": padding, "n": padding}]})

    assert keys.verify_signature(jwt.parse_jwt(sign_jwt({}, key))).as_dict() == jwk
    for name in "kid", "alg", "key_ops", "x":
        assert jwt.PublicKeys({"keys": [jwk | {name: padding}]}).keys == ()


def test_jwks_with_too_many_keys_is_rejected():
    jwk = ECKey.generate_key("P-256").as_dict(private=False)

    with pytest.raises(ValueError, match="more than"):
        jwt.PublicKeys({"keys": [jwk] * (jwt.MAX_JWKS_KEYS + 1)})


@pytest.mark.parametrize(
    ("header", "expected_message"),
    [
        (b'{"alg":"none"}', "alg is not an accepted algorithm"),
        (b'{"alg":"HS256"}', "alg is not an accepted algorithm"),
        (b'{"alg":"ES256","b64":true}', "extension"),
    ],
)
def test_unsupported_jwt_header_is_rejected_before_key_lookup(header, expected_message):
    with pytest.raises(jwt.InvalidJwtError, match=expected_message):
        jwt.parse_jwt(f"{encode_base64url(header)}.e30.AAAA")
