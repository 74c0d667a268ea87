"""A key that signs valid or invalid DPoP proofs, and an OAuth client that sends proofs."""

import json
import secrets
import time

from joserfc import jws

from authz.common.encoding import hash_sha256
from tests.support.clients import ClientKey
from tests.support.oauth import OAuthClient
from tests.support.values import drop_none_values


class _LargeJwsRegistry(jws.JWSRegistry):
    max_header_length = 8192


class DpopKey(ClientKey):
    def __init__(self, algorithm="ES256", clock=time.time):
        super().__init__(algorithm)
        self.clock, self.thumbprint = clock, self.key.thumbprint()

    def sign_proof(self, url, token=None, *, header=None, **claims):
        """Return a proof for `url` and the access token `token`. Claims set to None are omitted."""
        defaults = {
            "jti": secrets.token_hex(8),
            "htm": "POST",
            "htu": url,
            "iat": int(self.clock()),
        }
        claims = defaults | {"ath": token and hash_sha256(token)} | claims
        return jws.serialize_compact(
            {"typ": "dpop+jwt", "alg": self.algorithm, "jwk": self.jwk} | (header or {}),
            json.dumps(drop_none_values(claims)),
            self.key,
            registry=_LargeJwsRegistry(algorithms=[self.algorithm], strict_check_header=False),
        )


class DpopClient(OAuthClient):
    """A copy of `client` that adds a proof to each request and retries on `use_dpop_nonce`."""

    def __init__(self, client, key=None):
        self.__dict__ |= client.__dict__
        self.key, self.nonce = key or DpopKey(clock=client.auth_server.clock), None

    def sign_proof(self, endpoint="token", **claims):
        url = self.auth_server.metadata[f"{endpoint}_endpoint"]
        return self.key.sign_proof(url, **{"nonce": self.nonce} | claims)

    def post_to_endpoint(self, endpoint, headers=None, **parameters):
        response = super().post_to_endpoint(
            endpoint, headers or {"DPoP": self.sign_proof(endpoint)}, **parameters
        )
        if response.error != "use_dpop_nonce" or headers:
            return response
        self.nonce = response.headers["DPoP-Nonce"]
        return super().post_to_endpoint(endpoint, {"DPoP": self.sign_proof(endpoint)}, **parameters)
