import hmac
import json

import jwt as pyjwt
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from hypothesis import given
from hypothesis import strategies as st
from joserfc.jwk import ECKey, OKPKey, RSAKey

from authz.common.encoding import encode_base64url
from authz.protocol.jwt import (
    InvalidJwtError,
    PublicKeys,
    UnknownKeyError,
    parse_jwt,
    validate_time_claims,
)

EC_KEY, UNTRUSTED_KEY = (ECKey.generate_key("P-256", {"kid": kid}) for kid in ("ec", "other"))
RSA_KEY = RSAKey.generate_key(2048, {"kid": "rsa"})
ED25519_KEY = OKPKey.generate_key("Ed25519", {"kid": "ed", "alg": "EdDSA"})
PUBLIC_KEYS = PublicKeys(
    {"keys": [key.as_dict(private=False) for key in (EC_KEY, RSA_KEY, ED25519_KEY)]}
)

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.text(max_size=3), children, max_size=2)
    ),
    max_leaves=4,
)


def sign_token(key, algorithm, **header):
    return pyjwt.encode({"a": 1}, key.private_key, algorithm, header)


def build_signing_input(header, claims=None):
    return ".".join(encode_base64url(json.dumps(part).encode()) for part in (header, claims or {}))


@pytest.mark.parametrize(
    ("key", "algorithm"),
    [(EC_KEY, "ES256"), (RSA_KEY, "RS256"), (RSA_KEY, "PS256"), (ED25519_KEY, "EdDSA")],
)
def test_signature_verifies_with_or_without_kid(key, algorithm):
    for header in {}, {"kid": key.kid}:
        assert (
            PUBLIC_KEYS.verify_signature(parse_jwt(sign_token(key, algorithm, **header))).kid
            == key.kid
        )


def test_token_header_cannot_select_untrusted_algorithm_or_key():
    signing_input = build_signing_input({"alg": "HS256", "kid": "rsa"})
    hmac_signature = encode_base64url(
        hmac.digest(RSA_KEY.as_pem(private=False), signing_input.encode(), "sha256")
    )

    for token in (
        build_signing_input({"alg": "none", "kid": "ec"}) + ".",
        f"{signing_input}.{hmac_signature}",
        sign_token(UNTRUSTED_KEY, "ES256", jwk=UNTRUSTED_KEY.as_dict(private=False)),
        sign_token(UNTRUSTED_KEY, "ES256", kid="ec", jku="https://evil.example/keys"),
        sign_token(EC_KEY, "ES256", kid="rsa"),
        sign_token(EC_KEY, "ES256", crit=["unknown"], unknown=1),
        sign_token(EC_KEY, "ES256", padding="x" * 16384),
    ):
        with pytest.raises(InvalidJwtError):
            PUBLIC_KEYS.verify_signature(parse_jwt(token))


def test_unknown_kid_raises_unknown_key_error():
    with pytest.raises(UnknownKeyError):
        PUBLIC_KEYS.verify_signature(parse_jwt(sign_token(UNTRUSTED_KEY, "ES256", kid="other")))


@pytest.mark.filterwarnings("ignore:Key size")
def test_jwks_skips_unusable_keys_and_rejects_secret_keys():
    weak_jwk = RSAKey.generate_key(1024).as_dict(private=False)
    unusable_jwks = [
        weak_jwk,
        {"kty": "new"},
        EC_KEY.as_dict(private=False) | {"use": "enc"},
        None,
        {"kty": "EC"},
    ]

    assert PublicKeys({"keys": unusable_jwks}).keys == ()
    for secret_jwk in EC_KEY.as_dict(private=True), {"kty": "oct", "k": "c2VjcmV0"}:
        with pytest.raises(ValueError, match="private or symmetric"):
            PublicKeys({"keys": [secret_jwk]})


def test_jwk_usage_restrictions_are_enforced_and_unknown_members_ignored():
    def can_verify(**members):
        keys = PublicKeys({"keys": [RSA_KEY.as_dict(private=False) | members], "new": 1})
        try:
            return bool(keys.verify_signature(token))
        except InvalidJwtError:
            return False

    token = parse_jwt(sign_token(RSA_KEY, "RS256"))

    assert can_verify(new={"a": [1]})
    assert can_verify(alg="RS256", use="sig", key_ops=["verify"])
    assert not can_verify(alg="PS256")
    assert not can_verify(key_ops=["encrypt"])
    assert not can_verify(use="sig", key_ops=["encrypt"])


def test_verification_cost_is_bounded_by_exponent_size_and_key_count():
    large_exponent_jwk = RSA_KEY.as_dict(private=False) | {"e": encode_base64url(b"\x01" * 200)}
    jwks_at_trial_limit = [UNTRUSTED_KEY.as_dict(private=False)] * 9 + [
        EC_KEY.as_dict(private=False)
    ]
    keys_over_trial_limit = PublicKeys(
        {"keys": [*jwks_at_trial_limit, ED25519_KEY.as_dict(private=False)]}
    )

    assert PublicKeys({"keys": [large_exponent_jwk]}).keys == ()
    assert PublicKeys({"keys": jwks_at_trial_limit}).verify_signature(
        parse_jwt(sign_token(EC_KEY, "ES256"))
    )
    assert keys_over_trial_limit.verify_signature(parse_jwt(sign_token(EC_KEY, "ES256", kid="ec")))
    with pytest.raises(InvalidJwtError, match="at most 10 keys"):
        keys_over_trial_limit.verify_signature(parse_jwt(sign_token(EC_KEY, "ES256")))


def test_clock_skew_applies_to_iat_and_nbf_but_not_exp():
    validate_time_claims({"exp": 1001, "iat": 1060, "nbf": 1060}, 1000)

    for claims in (
        {},
        {"exp": 1000},
        {"exp": "2000"},
        {"exp": 2000, "iat": 1061},
        {"exp": 2000, "nbf": 1061},
    ):
        with pytest.raises(InvalidJwtError):
            validate_time_claims(claims, 1000)


@given(
    JSON_VALUES
    | st.fixed_dictionaries(
        {"alg": st.sampled_from(["ES256", "RS256", "EdDSA"]) | JSON_VALUES},
        optional=dict.fromkeys(["kid", "typ", "crit", "jwk", "x5c", "b64"], JSON_VALUES),
    ),
    JSON_VALUES,
    st.text(max_size=90),
)
def test_arbitrary_json_raises_only_invalid_jwt_error(header, claims, signature):
    with pytest.raises(InvalidJwtError):
        PUBLIC_KEYS.verify_signature(
            parse_jwt(f"{build_signing_input(header, claims)}.{signature}")
        )


def test_es256_requires_p256_curve_and_exact_signature_length():
    secp256k1_key = ECKey.generate_key("secp256k1")
    signing_input = build_signing_input({"alg": "ES256"})
    r, s = decode_dss_signature(
        secp256k1_key.private_key.sign(signing_input.encode(), ec.ECDSA(hashes.SHA256()))
    )
    with pytest.raises(InvalidJwtError):
        PublicKeys({"keys": [secp256k1_key.as_dict(private=False)]}).verify_signature(
            parse_jwt(f"{signing_input}.{encode_base64url(r.to_bytes(32) + s.to_bytes(32))}")
        )

    r, s = decode_dss_signature(
        EC_KEY.private_key.sign(signing_input.encode(), ec.ECDSA(hashes.SHA256()))
    )
    assert PUBLIC_KEYS.verify_signature(
        parse_jwt(f"{signing_input}.{encode_base64url(r.to_bytes(32) + s.to_bytes(32))}")
    )
    with pytest.raises(InvalidJwtError):
        PUBLIC_KEYS.verify_signature(
            parse_jwt(f"{signing_input}.{encode_base64url(r.to_bytes(32) + s.to_bytes(33))}")
        )
