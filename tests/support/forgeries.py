"""Forged JWTs with valid claims, for tests of algorithm confusion and key injection."""

import hmac
import json

from authz.common.encoding import encode_base64url
from authz.protocol import jwt
from tests.support.issuer import generate_signing_key, sign_jwt


def build_forged_jwts(token, public_key):
    """Map attack names to forgeries of `token`. `public_key` is the JWK that verifies `token`."""
    original_jwt, attacker_key = jwt.parse_jwt(token), generate_signing_key()
    header = {"typ": None, "kid": None} | original_jwt.header | {"alg": "ES256"}
    header.pop("jwk", None)

    def build_signing_input(algorithm):
        modified_header = json.dumps(original_jwt.header | {"alg": algorithm})
        return f"{encode_base64url(modified_header.encode())}.{token.split('.')[1]}"

    public_key_pem = jwt.PublicKeys({"keys": [public_key]}).keys[0].as_pem()
    mac = hmac.digest(public_key_pem, build_signing_input("HS256").encode(), "sha256")
    embedded_jwk = {"jwk": attacker_key.as_dict(private=False)}
    return {
        "none": f"{build_signing_input('none')}.",
        "no signature": f"{token.rpartition('.')[0]}.",
        "HMAC with public key": f"{build_signing_input('HS256')}.{encode_base64url(mac)}",
        "embedded JWK": sign_jwt(original_jwt.claims, attacker_key, **header | embedded_jwk),
        "embedded JWK without kid": sign_jwt(
            original_jwt.claims, attacker_key, **header | embedded_jwk | {"kid": None}
        ),
    }
