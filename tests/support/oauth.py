"""A low-level OAuth client that does not validate its input. Parameters set to None are omitted."""

from urllib.parse import parse_qsl, urlencode, urlsplit

from authz.common.encoding import generate_secret, hash_sha256
from authz.protocol import jwt
from authz.protocol.access_token import verify_access_token
from authz.protocol.revocation_feed import MAX_FEED_BYTES
from tests.support.auth_server import APP_CLIENT_ID, LOOPBACK_REDIRECT_URI, NOTES_RESOURCE
from tests.support.browser import Browser
from tests.support.values import drop_none_values


def parse_url_query(url):
    return dict(parse_qsl(urlsplit(url).query, keep_blank_values=True))


def decode_claims(token):
    return jwt.parse_jwt(token).claims


class OAuthResponse(dict):
    """The JSON body of a response, with the attributes `status`, `headers` and `error`."""

    def __init__(self, response):
        super().__init__(response.json())
        self.status, self.headers = response.status_code, response.headers
        self.error = self.get("error")

    @property
    def claims(self):
        assert self.status == 200, self
        return decode_claims(self["access_token"])


class OAuthClient:
    def __init__(
        self,
        auth_server,
        client_id=APP_CLIENT_ID,
        *,
        secret=None,
        redirect_uri=LOOPBACK_REDIRECT_URI,
        resource=NOTES_RESOURCE,
    ):
        self.auth_server, self.id, self.secret = auth_server, client_id, secret
        self.redirect_uri, self.resource = redirect_uri, resource
        self.code_verifier = generate_secret()
        self._browsers = {}

    def get_browser(self, username="alice"):
        if username not in self._browsers:
            self._browsers[username] = Browser(self.auth_server.issuer)
        return self._browsers[username]

    def build_authorization_url(self, **parameters):
        defaults = {
            "response_type": "code",
            "client_id": self.id,
            "redirect_uri": self.redirect_uri,
            "resource": self.resource,
            "state": "state",
            "code_challenge": hash_sha256(self.code_verifier),
            "code_challenge_method": "S256",
        }
        query = urlencode(drop_none_values(defaults | parameters), doseq=True)
        return f"{self.auth_server.metadata['authorization_endpoint']}?{query}"

    def request_code(self, username="alice", **parameters):
        """Complete login and consent, and return the authorization code."""
        location = self.get_browser(username).complete_authorization(
            self.build_authorization_url(**parameters), username
        )
        assert "code" in parse_url_query(location), location
        return parse_url_query(location)["code"]

    def post_to_endpoint(self, endpoint, headers=None, **parameters):
        """Post `parameters` to the URL in the server metadata field `<endpoint>_endpoint`."""
        form = drop_none_values({"client_id": self.id, "client_secret": self.secret} | parameters)
        url = self.auth_server.metadata[f"{endpoint}_endpoint"]
        return OAuthResponse(self.auth_server.http.post(url, data=form, headers=headers))

    def redeem_code(self, code, **parameters):
        defaults = {"code_verifier": self.code_verifier, "redirect_uri": self.redirect_uri}
        return self.post_to_endpoint(
            "token", grant_type="authorization_code", code=code, **defaults | parameters
        )

    def obtain_tokens(self, username="alice", **parameters):
        """Run the authorization code flow, assert success, and return the token response."""
        tokens = self.redeem_code(self.request_code(username, **parameters))
        assert tokens.status == 200, tokens
        return tokens

    def refresh_tokens(self, tokens, **parameters):
        token = tokens if isinstance(tokens, str) else tokens["refresh_token"]
        return self.post_to_endpoint(
            "token", grant_type="refresh_token", refresh_token=token, **parameters
        )

    def revoke_token(self, token, **parameters):
        return self.post_to_endpoint("revocation", token=token, **parameters)


def is_token_active(auth_server, access_token):
    """Return whether a guard synchronized with the revocation feed would accept `access_token`."""
    keys = jwt.PublicKeys(auth_server.http.get(auth_server.metadata["jwks_uri"]).json())
    try:
        verified_token = verify_access_token(
            jwt.parse_jwt(access_token), auth_server.issuer, keys, auth_server.clock()
        )
    except jwt.InvalidJwtError:
        return False
    return verified_token.revocation_ids.isdisjoint(read_revocation_feed(auth_server)["revoked"])


def read_revocation_feed(auth_server, since="", nonce="nonce"):
    url = auth_server.metadata["revocation_feed_endpoint"]
    response = auth_server.http.get(url, params={"nonce": nonce, "since": since})
    return jwt.parse_jwt(response.text, MAX_FEED_BYTES).claims
