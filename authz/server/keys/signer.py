"""Signing key generation and JWT signing."""

import secrets
from collections.abc import Callable
from typing import Any

import msgspec
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from joserfc.jwk import ECKey, Key, OKPKey, RSAKey

from authz.common.encoding import encode_base64url

# The JWS `alg` for each configured algorithm. Not all verifiers support the name "Ed25519" yet.
JWS_ALGORITHM_NAMES = {"ES256": "ES256", "RS256": "RS256", "Ed25519": "EdDSA"}


def generate_key_pair(algorithm: str) -> tuple[dict[str, Any], str]:
    """Generate a key for `algorithm`, and return its public JWK and its private key in PEM."""
    key: Key
    if algorithm == "ES256":
        key = ECKey.generate_key("P-256")
    elif algorithm == "RS256":
        key = RSAKey.generate_key(2048)
    else:
        key = OKPKey.generate_key("Ed25519")
    # The ID is hexadecimal, because a leading hyphen would be parsed as a command-line option.
    jwk_parameters = {
        "kid": secrets.token_hex(8),
        "alg": JWS_ALGORITHM_NAMES[algorithm],
        "use": "sig",
    }
    return dict(key.as_dict(private=False)) | jwk_parameters, key.as_pem(private=True).decode()


class JwtSigner:
    """Signs JWTs with one key.

    The compact JWS is assembled here, because a JOSE library's overhead exceeds the signing time.
    """

    def __init__(self, kid: str, algorithm: str, pem: str) -> None:
        self.kid = kid
        self.algorithm = JWS_ALGORITHM_NAMES[algorithm]
        self._sign_bytes = _create_signing_function(pem)
        self._encoded_headers: dict[str, str] = {}

    def sign_jwt(self, typ: str, claims: object) -> str:
        if (header := self._encoded_headers.get(typ)) is None:
            header_fields = {"alg": self.algorithm, "typ": typ, "kid": self.kid}
            header = self._encoded_headers[typ] = encode_base64url(
                msgspec.json.encode(header_fields)
            )
        signing_input = f"{header}.{encode_base64url(msgspec.json.encode(claims))}"
        return f"{signing_input}.{encode_base64url(self._sign_bytes(signing_input.encode()))}"


def _create_signing_function(pem: str) -> Callable[[bytes], bytes]:
    key = serialization.load_pem_private_key(pem.encode(), password=None)
    if isinstance(key, ed25519.Ed25519PrivateKey):
        return key.sign
    if isinstance(key, rsa.RSAPrivateKey):
        return lambda data: key.sign(data, padding.PKCS1v15(), hashes.SHA256())
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    ecdsa = ec.ECDSA(hashes.SHA256())

    def sign_ecdsa(data: bytes) -> bytes:
        # JWS requires the concatenation of R and S instead of DER (RFC 7518 §3.4).
        r, s = decode_dss_signature(key.sign(data, ecdsa))
        return r.to_bytes(32) + s.to_bytes(32)

    return sign_ecdsa
