"""JWS parsing, key import and signature verification, using joserfc and cryptography.

These libraries are slow to import, so `authz.protocol.jwt` imports this module on first use.
"""

import hashlib
from collections.abc import Callable
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import Prehashed, encode_dss_signature
from joserfc import jws
from joserfc.errors import JoseError
from joserfc.jwk import JWKRegistry, Key, RSAKey
from joserfc.util import urlsafe_b64decode

from authz.common.json_depth import MAX_JSON_DEPTH, check_json_depth_in_any_encoding

MAX_RSA_EXPONENT = 2**32
# Only these JWK members are imported. A cached key retains all of its members, and arbitrary
# members of an untrusted key can occupy 20 times their serialized size in memory.
_COMMON_MEMBERS = "kty", "kid", "alg", "use", "key_ops"
_MEMBERS_BY_KEY_TYPE = {"EC": ("crv", "x", "y"), "OKP": ("crv", "x"), "RSA": ("n", "e")}

# The exceptions that joserfc and cryptography raise for malformed input.
MALFORMED_INPUT_ERRORS = (JoseError, ValueError, TypeError, KeyError, AttributeError)


class _SizeLimitRegistry(jws.JWSRegistry):
    max_header_length = 4096  # A DPoP proof header can contain an RSA public key.
    max_payload_length = 1 << 22  # `jwt.parse_jwt` applies the effective limit.
    max_signature_length = 2048


_SIZE_LIMIT_REGISTRY = _SizeLimitRegistry()


def parse_compact_jws(text: str) -> jws.CompactSignature:
    """Split a JWS and decode its header. Raise one of `MALFORMED_INPUT_ERRORS` on failure."""
    data = text.encode("ascii")
    header = data.partition(b".")[0]
    if len(header) > MAX_JSON_DEPTH:  # A shorter header cannot exceed the depth limit.
        check_json_depth_in_any_encoding(urlsafe_b64decode(header))
    return jws.extract_compact(data, None, _SIZE_LIMIT_REGISTRY)


def import_key(jwk: Any) -> Key | None:
    """Import `jwk`, or return None if the key cannot be used.

    A key is rejected if it is malformed or not a signing key. An RSA key is also rejected if its
    size is outside 2048 to 8192 bits, or its exponent is MAX_RSA_EXPONENT or more.
    """
    try:
        if jwk.get("use", "sig") != "sig":
            return None
        member_names = _COMMON_MEMBERS + _MEMBERS_BY_KEY_TYPE[jwk["kty"]]
        members = {name: jwk[name] for name in member_names if name in jwk}
        if members.get("alg") == "EdDSA":
            members["alg"] = "Ed25519"
        key = JWKRegistry.import_key(members)
    except MALFORMED_INPUT_ERRORS:
        return None
    if isinstance(key, RSAKey) and not (
        2048 <= key.raw_value.key_size <= 8192
        and key.public_key.public_numbers().e < MAX_RSA_EXPONENT
    ):
        return None
    return key


class SignatureVerifier:
    """Verifies signatures with one key and one algorithm.

    If `key` is incompatible with `algorithm_name`, every signature is rejected.
    """

    def __init__(self, key: Key, algorithm_name: str) -> None:
        # RFC 9864 renamed EdDSA; most signers still use the old name.
        algorithm_name = "Ed25519" if algorithm_name == "EdDSA" else algorithm_name
        self._verify_signature: Callable[[bytes, bytes], bool]
        try:
            algorithm = jws.JWSRegistry(algorithms=[algorithm_name]).get_alg(algorithm_name)
            algorithm.check_key(key)
            if algorithm_name == "ES256":
                self._verify_signature = _create_es256_verifier(key.get_op_key("verify"))
            else:
                self._verify_signature = lambda message, signature: algorithm.verify(
                    message, signature, key
                )
        except MALFORMED_INPUT_ERRORS:
            self._verify_signature = lambda message, signature: False

    def is_valid_signature(self, compact_jws: jws.CompactSignature) -> bool:
        segments = compact_jws.segments
        message = segments["header"] + b"." + segments["payload"]
        try:
            return self._verify_signature(message, urlsafe_b64decode(segments["signature"]))
        except MALFORMED_INPUT_ERRORS:
            return False


def _create_es256_verifier(public_key: Any) -> Callable[[bytes, bytes], bool]:
    """Return a function that verifies ES256 signatures with `public_key`.

    ES256 is the most common algorithm. The function bypasses joserfc, whose per-call setup adds 25%
    to the verification time.
    """
    scheme = ec.ECDSA(Prehashed(hashes.SHA256()))  # Hashing with hashlib is faster.

    def verify_signature(message: bytes, signature: bytes) -> bool:
        r, s = int.from_bytes(signature[:32]), int.from_bytes(signature[32:])
        try:
            digest = hashlib.sha256(message).digest()
            public_key.verify(encode_dss_signature(r, s), digest, scheme)
        except InvalidSignature:
            return False
        return len(signature) == 64

    return verify_signature
