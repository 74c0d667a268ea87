"""Helpers for pre-registered clients and for the keys that sign client assertions."""

import base64
import json
import secrets

from joserfc import jwt
from joserfc.jwk import ECKey, OKPKey, RSAKey

from tests.support.auth_server import NOTES_RESOURCE
from tests.support.oauth import OAuthClient
from tests.support.values import drop_none_values

CLIENT_ASSERTION_TYPE = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"


def create_client(auth_server, *options, name="Created App", **client_options):
    """Run `authz clients create`, and return an OAuthClient for the new client.

    A confidential client authenticates with `client_secret_post`.
    """
    credentials = auth_server.run_cli("clients", "create", "--name", name, "--json", *options)
    return OAuthClient(
        auth_server,
        credentials["client_id"],
        secret=credentials.get("client_secret"),
        **client_options,
    )


def create_machine_client(auth_server, *options, resource=NOTES_RESOURCE, scopes=("notes:read",)):
    scope_options = [f"--scope={scope}" for scope in scopes]
    return create_client(auth_server, "--machine", "--resource", resource, *scope_options, *options)


def request_machine_token(client, **parameters):
    return client.post_to_endpoint("token", grant_type="client_credentials", **parameters)


def build_basic_auth_headers(client_id, secret):
    return {"Authorization": "Basic " + base64.b64encode(f"{client_id}:{secret}".encode()).decode()}


class ClientKey:
    def __init__(self, algorithm="ES256", kid=None):
        self.algorithm, self.kid = algorithm, kid
        key_class, curve_or_size = {"ES": (ECKey, "P-256"), "Ed": (OKPKey, "Ed25519")}.get(
            algorithm[:2], (RSAKey, 2048)
        )
        self.key = key_class.generate_key(curve_or_size, {"kid": kid} if kid else None)

    @property
    def jwk(self):
        return self.key.as_dict(private=False)

    @property
    def jwks(self):
        return {"keys": [self.jwk]}

    def write_jwks(self, directory):
        """Write the public JWKS to a file in `directory`, and return the path for --jwks."""
        jwks_path = directory / f"{secrets.token_hex(4)}.jwks"
        jwks_path.write_text(json.dumps(self.jwks))
        return jwks_path

    def build_assertion_parameters(self, client, header=None, **claims):
        """Return the `private_key_jwt` parameters for `client`. Claims set to None are omitted."""
        now = int(client.auth_server.clock())
        defaults = {"iss": client.id, "sub": client.id, "aud": client.auth_server.issuer}
        claims = defaults | {"iat": now, "exp": now + 60, "jti": secrets.token_hex(8)} | claims
        assertion = jwt.encode(
            {"alg": self.algorithm} | ({"kid": self.kid} if self.kid else {}) | (header or {}),
            drop_none_values(claims),
            self.key,
            algorithms=[self.algorithm],
        )
        return {"client_assertion_type": CLIENT_ASSERTION_TYPE, "client_assertion": assertion}
