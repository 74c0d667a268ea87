import json
import time

import pytest
from joserfc import jws
from joserfc.jwk import OctKey

from authz.common.encoding import encode_base64url
from authz.guard import Issuer, Policy, caller
from authz.guard.tokens.verifier import TokenVerifier
from authz.protocol.revocation_feed import FEED_TYPE
from tests.support.issuer import RESOURCE, StubIssuer, generate_signing_key
from tests.support.middleware import build_tool_call

PING_CALL = build_tool_call("ping")
METADATA_URL = "https://notes.example.com/.well-known/oauth-protected-resource/mcp"


def make_token_with_header(stub, header):
    _, claims_segment, signature = stub.issue_token().split(".")
    return f"{encode_base64url(json.dumps(header).encode())}.{claims_segment}.{signature}"


def make_hmac_token_from_public_key(stub):
    key = stub.keys[0]
    hmac_key = OctKey.import_key(json.dumps(key.as_dict(private=False)))
    payload = jws.extract_compact(stub.issue_token().encode()).payload
    return jws.serialize_compact(
        {"alg": "HS256", "typ": "at+jwt", "kid": key.kid}, payload, hmac_key
    )


def make_token_with_embedded_key(stub):
    key = generate_signing_key()
    return stub.issue_token(
        key=key, header={"kid": stub.keys[0].kid, "jwk": key.as_dict(private=False)}
    )


INVALID_TOKENS = {
    "not JWT": lambda stub: "not a token",
    "not ASCII": lambda stub: "é.é.é",
    "too long": lambda stub: stub.issue_token(padding="x" * 17_000),
    "other resource": lambda stub: stub.issue_token(aud="https://notes.example.com"),
    "two resources": lambda stub: stub.issue_token(aud=[RESOURCE, "https://files.example.com/mcp"]),
    "other issuer": lambda stub: stub.issue_token(iss=f"{stub.url}/"),
    "non-string issuer": lambda stub: stub.issue_token(iss=[stub.url]),
    "expired": lambda stub: stub.issue_token(exp=int(time.time()) - 1),
    "expired and missing scope": lambda stub: stub.issue_token(exp=1, scope=""),
    "no expiry": lambda stub: stub.issue_token(exp=None),
    "not valid yet": lambda stub: stub.issue_token(nbf=int(time.time()) + 300),
    "no subject": lambda stub: stub.issue_token(sub=None),
    "ID token": lambda stub: stub.issue_token(header={"typ": "JWT"}),
    "revocation feed": lambda stub: stub.issue_token(header={"typ": FEED_TYPE}),
    "no key id": lambda stub: stub.issue_token(header={"kid": None}),
    "DPoP-bound": lambda stub: stub.issue_token(cnf={"jkt": "thumbprint"}),
    "alg none": lambda stub: make_token_with_header(stub, {"alg": "none", "typ": "at+jwt"}),
    "unknown crit": lambda stub: make_token_with_header(
        stub, {"alg": "ES256", "crit": ["x"], "x": 1}
    ),
    "array header": lambda stub: make_token_with_header(stub, ["alg"]),
    "HMAC with public key": make_hmac_token_from_public_key,
    "embedded jwk": make_token_with_embedded_key,
    "two tokens": lambda stub: f"{stub.issue_token()},Bearer {stub.issue_token()}",
}


@pytest.mark.parametrize("make_token", INVALID_TOKENS.values(), ids=INVALID_TOKENS)
def test_invalid_token_returns_401_with_single_error_in_challenge(
    make_guarded_app, stub_issuer, make_token
):
    response = make_guarded_app(Policy(scopes=["notes:read"])).send_request(
        PING_CALL, make_token(stub_issuer)
    )

    challenge = response.headers["www-authenticate"]
    assert (response.status, response.app_request) == (401, None)
    assert challenge.startswith('Bearer error="invalid_token", error_description="')
    assert (challenge.count("error="), challenge.count("scope="), challenge.count('"')) == (1, 1, 8)


@pytest.mark.parametrize("headers", [{}, {"authorization": "Basic YTpi"}])
def test_challenge_for_missing_token_names_resource_metadata(make_guarded_app, headers):
    response = make_guarded_app(Policy(scopes=["notes:read", "x"])).send_request(
        b"not even JSON", None, headers
    )

    assert response.status == 401
    assert response.headers["www-authenticate"] == (
        f'Bearer resource_metadata="{METADATA_URL}", scope="notes:read x"'
    )


def test_duplicate_authorization_headers_are_rejected(make_guarded_app, stub_issuer):
    headers = [
        ("authorization", f"Bearer {stub_issuer.issue_token(sub=sub)}") for sub in ("u_a", "u_b")
    ]

    assert make_guarded_app().send_request(PING_CALL, None, headers).status == 401


def test_lowercase_scheme_and_small_clock_skew_are_accepted(make_guarded_app, stub_issuer):
    token = stub_issuer.issue_token(iat=int(time.time()) + 30, nbf=int(time.time()) + 30)

    response = make_guarded_app().send_request(
        PING_CALL, None, {"authorization": f"bearer {token}"}
    )
    assert response.app_request


def test_authorization_header_with_extra_whitespace_is_not_cached(synced_issuer, stub_issuer):
    verifier, token = TokenVerifier([synced_issuer], RESOURCE, False), stub_issuer.issue_token()
    synced_issuer.request_sync().result(30)

    def verify_with_scheme(scheme):
        return verifier.verify_token(f"{scheme}{token}".encode(), time.time(), True)

    assert verify_with_scheme("Bearer ") is verify_with_scheme("Bearer ")
    assert verify_with_scheme("Bearer   ") is not verify_with_scheme("Bearer   ")


def test_caller_is_available_only_during_request(make_guarded_app, stub_issuer):
    token = stub_issuer.issue_token(
        scope="a b", groups=["editors"], client_id="app", act={"sub": "agent"}
    )

    recorded_caller = make_guarded_app().send_request(PING_CALL, token).app_request.caller

    assert (recorded_caller.issuer, recorded_caller.subject, recorded_caller.client_id) == (
        stub_issuer.url,
        "u_alice",
        "app",
    )
    assert (recorded_caller.username, recorded_caller.scopes, recorded_caller.groups) == (
        "alice",
        ("a", "b"),
        ("editors",),
    )
    assert recorded_caller.claims["act"] == {"sub": "agent"}
    with pytest.raises(LookupError, match="only inside a request"):
        caller()


def test_cached_token_is_rejected_after_expiry(make_guarded_app, isolated_stub_issuer, clock):
    app = make_guarded_app(issuer=isolated_stub_issuer.url, clock=clock)
    token = isolated_stub_issuer.issue_token()
    assert app.send_request(PING_CALL, token).app_request

    clock.advance_time(900)

    assert app.send_request(PING_CALL, token).json["error_description"] == "The token has expired"


def test_token_is_verified_only_with_keys_of_own_issuer(make_guarded_app, isolated_stub_issuer):
    with StubIssuer() as secondary_issuer:
        app = make_guarded_app(issuer=[isolated_stub_issuer.url, Issuer(secondary_issuer.url)])
        metadata = app.send_request(
            method="GET", path="/.well-known/oauth-protected-resource/mcp"
        ).json

        assert metadata["authorization_servers"] == [isolated_stub_issuer.url, secondary_issuer.url]
        response = app.send_request(PING_CALL, isolated_stub_issuer.issue_token())
        assert response.app_request.caller.issuer == isolated_stub_issuer.url
        response = app.send_request(PING_CALL, secondary_issuer.issue_token())
        assert response.app_request.caller.issuer == secondary_issuer.url
        response = app.send_request(
            PING_CALL, secondary_issuer.issue_token(iss=isolated_stub_issuer.url)
        )
        assert response.status == 401
