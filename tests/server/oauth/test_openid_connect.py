import json
import subprocess

import pytest

from authz.common.clock import HOUR
from authz.protocol import jwt
from authz.protocol.access_token import ACCESS_TOKEN_URN, TOKEN_EXCHANGE_GRANT_TYPE
from authz.protocol.urls import build_well_known_url
from authz.server.audit import SYSTEM_ACTOR
from tests.support.auth_server import (
    APP_CLIENT_ID,
    APP_REDIRECT_URI,
    FILES_RESOURCE,
    LOOPBACK_REDIRECT_URI,
    NOTES_RESOURCE,
    build_client_document,
    build_files_resource,
    build_notes_resource,
)
from tests.support.browser import PASSWORD
from tests.support.chromium import assert_accessible, submit_login_form
from tests.support.clients import create_client
from tests.support.dpop import DpopClient, DpopKey
from tests.support.oauth import OAuthClient, decode_claims, is_token_active, parse_url_query
from tests.support.tools import NODE_TESTS_DIRECTORY, require_node
from tests.support.users import add_user

sqlite_only = pytest.mark.sqlite_only

ALL_OIDC_SCOPES = "openid profile email"
ALICE_PROFILE = {"name": "Alice Ash", "email": "alice@acme.example"}


@pytest.fixture
def client(auth_server):
    auth_server.container.user_admin.update_user(SYSTEM_ACTOR, "alice", **ALICE_PROFILE)
    return OAuthClient(auth_server)


@pytest.fixture
def https_client(auth_server):
    """Return a client with an https redirect URI, which stored consent requires."""
    return OAuthClient(auth_server, redirect_uri=APP_REDIRECT_URI)


def request_userinfo(auth_server, token):
    headers = {"Authorization": f"Bearer {token}"}
    return auth_server.http.get(auth_server.metadata["userinfo_endpoint"], headers=headers)


def authorize_silently(client, **parameters):
    """Send a request with `prompt=none`. Return the error code, or "code" on success."""
    url = client.build_authorization_url(**{"scope": "openid", "prompt": "none"} | parameters)
    query = parse_url_query(client.get_browser().open_page(url).location)
    assert (query["state"], query["iss"]) == ("state", client.auth_server.issuer)
    return query.get("error", "code")


@sqlite_only
@pytest.mark.parametrize(
    ("algorithm", "path", "token_type"),
    [("ES256", "", "bearer"), ("RS256", "/auth", "bearer"), ("Ed25519", "", "dpop")],
)
def test_openid_client_library_validates_id_token_and_userinfo(
    make_auth_server, algorithm, path, token_type
):
    auth_server = make_auth_server(path=path, keys={"algorithm": algorithm}).start()
    alice = auth_server.container.user_admin.update_user(
        SYSTEM_ACTOR, add_user(auth_server).id, **ALICE_PROFILE
    )
    command = [
        require_node(),
        "openid_client_id_token.mjs",
        auth_server.issuer,
        APP_CLIENT_ID,
        LOOPBACK_REDIRECT_URI,
        NOTES_RESOURCE,
    ]
    command += ["bound"] * (token_type == "dpop")
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)

    with subprocess.Popen(command, cwd=NODE_TESTS_DIRECTORY, text=True, **pipes) as node_process:
        redirect_url = (
            OAuthClient(auth_server)
            .get_browser()
            .complete_authorization(node_process.stdout.readline().strip())
        )
        result = json.loads(node_process.communicate(redirect_url + "\n", timeout=60)[0])

    expected_claims = ALICE_PROFILE | {
        "sub": alice.id,
        "preferred_username": "alice",
        "email_verified": False,
    }
    assert result["userinfo"] == expected_claims
    assert result["claims"].items() >= expected_claims.items()
    assert result["refreshedClaims"]["auth_time"] == result["claims"]["auth_time"]
    assert ("nonce" in result["refreshedClaims"], result["type"]) == (False, token_type)


@sqlite_only
@pytest.mark.parametrize(
    ("scope", "expected_claims"),
    [
        ("openid", {"sub"}),
        ("openid email", {"sub", "email", "email_verified"}),
        ("profile openid address", {"sub", "name", "preferred_username"}),
    ],
)
def test_userinfo_and_id_token_contain_only_consented_claims(client, scope, expected_claims):
    tokens = client.refresh_tokens(client.obtain_tokens(scope=scope), scope=ALL_OIDC_SCOPES)

    assert (
        request_userinfo(client.auth_server, tokens["access_token"]).json().keys()
        == expected_claims
    )
    standard_claims = {"iss", "aud", "iat", "exp", "auth_time", "at_hash"}
    assert decode_claims(tokens["id_token"]).keys() == expected_claims | standard_claims


@sqlite_only
def test_openid_scope_without_nonce_gets_default_scopes(client):
    tokens = client.obtain_tokens(scope="openid offline_access")

    assert (tokens["scope"], tokens.claims["scope"]) == ("openid notes:read", "notes:read")
    assert "nonce" not in decode_claims(tokens["id_token"])


@sqlite_only
def test_request_without_openid_scope_gets_no_id_token_or_userinfo(client):
    tokens = client.obtain_tokens(scope="profile email")

    response = request_userinfo(client.auth_server, tokens["access_token"])

    assert ("id_token" in tokens, tokens["scope"]) == (False, "notes:read")
    assert (response.status_code, response.json()["error"]) == (403, "insufficient_scope")


@sqlite_only
def test_id_token_is_rejected_as_access_token(client):
    id_token = client.obtain_tokens(scope="openid")["id_token"]

    assert not is_token_active(client.auth_server, id_token)
    assert request_userinfo(client.auth_server, id_token).status_code == 401


@sqlite_only
def test_id_token_is_not_issued_when_client_id_is_resource_url(auth_server):
    auth_server.pin_document(build_client_document(NOTES_RESOURCE))

    assert "id_token" not in OAuthClient(auth_server, NOTES_RESOURCE).obtain_tokens(scope="openid")


@sqlite_only
def test_userinfo_requires_one_active_token_in_header_or_body(client):
    http, url = client.auth_server.http, client.auth_server.metadata["userinfo_endpoint"]
    tokens = client.obtain_tokens(scope="openid")
    form, header = {"access_token": tokens["access_token"]}, f"Bearer {tokens['access_token']}"

    assert http.post(url, data=form).json() == {"sub": tokens.claims["sub"]}
    assert http.post(url, data=form, headers={"Authorization": header}).status_code == 400
    assert http.get(url, params=form).headers["WWW-Authenticate"] == "Bearer"
    for invalid_header in (
        "Bearer",
        "Bearer a.b.c",
        header.replace("Bearer", "DPoP"),
        b"Bearer \xff",
    ):
        assert http.get(url, headers={"Authorization": invalid_header}).status_code == 401
    client.revoke_token(tokens["refresh_token"])
    assert http.post(url, data=form).headers["WWW-Authenticate"] == 'Bearer error="invalid_token"'


@sqlite_only
def test_userinfo_rejects_delegated_token(auth_server, client):
    notes_resource = build_notes_resource()
    notes_resource["scopes"] |= build_files_resource()["scopes"]
    auth_server.update_settings(
        resources=[notes_resource, build_files_resource()],
        exchanges=[{"server": NOTES_RESOURCE, "may_call": FILES_RESOURCE}],
    )
    user_tokens = client.obtain_tokens(scope=f"{ALL_OIDC_SCOPES} files:read")
    subject_parameters = {
        "subject_token": user_tokens["access_token"],
        "subject_token_type": ACCESS_TOKEN_URN,
    }
    resource_server_client = create_client(auth_server, "--for-resource", NOTES_RESOURCE)

    delegated_tokens = resource_server_client.post_to_endpoint(
        "token", grant_type=TOKEN_EXCHANGE_GRANT_TYPE, resource=FILES_RESOURCE, **subject_parameters
    )

    assert "id_token" not in delegated_tokens
    assert request_userinfo(auth_server, delegated_tokens["access_token"]).status_code == 403


@sqlite_only
def test_userinfo_rejects_dpop_bound_token_without_proof(auth_server, client):
    token = DpopClient(client).obtain_tokens(scope="openid")["access_token"]

    for scheme, expected_error in ("Bearer", "invalid_token"), ("DPoP", "invalid_dpop_proof"):
        headers = {"Authorization": f"{scheme} {token}"}
        response = auth_server.http.get(auth_server.metadata["userinfo_endpoint"], headers=headers)
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (
            401,
            f'DPoP error="{expected_error}"',
        )


@sqlite_only
def test_userinfo_accepts_dpop_proof_once_and_only_from_bound_key(auth_server, client):
    dpop_client = DpopClient(client)
    token = dpop_client.obtain_tokens(scope="openid")["access_token"]
    url = auth_server.metadata["userinfo_endpoint"]
    valid_proof = dpop_client.sign_proof("userinfo", token=token)
    other_key_proof = DpopKey(clock=auth_server.clock).sign_proof(
        url, token, nonce=dpop_client.nonce
    )

    responses = [
        auth_server.http.post(url, headers={"Authorization": f"DPoP {token}", "DPoP": proof})
        for proof in (other_key_proof, valid_proof, valid_proof)
    ]

    assert [response.status_code for response in responses] == [401, 200, 401]


@sqlite_only
def test_pushed_request_preserves_nonce_and_prompt(client):
    client.obtain_tokens()
    client.auth_server.clock.advance_time(HOUR)
    parameters = parse_url_query(
        client.build_authorization_url(scope="openid", nonce="n", prompt="login")
    )
    par_response = client.post_to_endpoint("pushed_authorization_request", **parameters)
    url = client.build_authorization_url(request_uri=par_response["request_uri"])

    assert client.get_browser().open_page(url).find_form("password")
    tokens = client.redeem_code(
        parse_url_query(client.get_browser().complete_authorization(url))["code"]
    )
    assert decode_claims(tokens["id_token"])["nonce"] == "n"


@sqlite_only
def test_id_token_uses_rs256_after_algorithm_change_and_key_rotation(client):
    client.auth_server.update_settings(keys={"algorithm": "RS256"})
    client.auth_server.run_cli("keys", "rotate", "--now")

    assert jwt.parse_jwt(client.obtain_tokens(scope="openid")["id_token"]).header["alg"] == "RS256"


@sqlite_only
def test_consent_page_describes_shared_claims(client, page):
    page.goto(client.build_authorization_url(scope=ALL_OIDC_SCOPES))
    submit_login_form(page)

    scopes_text = page.inner_text(".scopes")

    for expected_text in "Sign you in", "your name, Alice Ash", "address, alice@acme.example":
        assert expected_text in scopes_text
    assert "The MCP server can see it too" in scopes_text
    assert_accessible(page, "consent-openid")


def test_stored_consent_does_not_cover_additional_identity_scopes(https_client):
    assert authorize_silently(https_client) == "login_required"
    https_client.obtain_tokens()
    assert authorize_silently(https_client) == "consent_required"

    https_client.obtain_tokens(scope="openid profile")

    assert authorize_silently(https_client, scope="openid profile") == "code"
    assert authorize_silently(https_client, scope=ALL_OIDC_SCOPES) == "consent_required"
    url = https_client.build_authorization_url(scope="openid", prompt="consent")
    assert https_client.get_browser().open_page(url).find_form("decision")


@sqlite_only
@pytest.mark.parametrize(
    ("parameters", "requires_login"),
    [
        ({"prompt": "login"}, True),
        ({"prompt": "select_account"}, True),
        ({"max_age": "0"}, True),
        ({"max_age": "1800"}, True),
        ({"max_age": "7200"}, False),
    ],
)
def test_prompt_and_max_age_force_one_reauthentication(client, parameters, requires_login):
    first_auth_time = decode_claims(client.obtain_tokens(scope="openid")["id_token"])["auth_time"]
    client.auth_server.clock.advance_time(HOUR)
    browser = client.get_browser()

    page = browser.open_page(client.build_authorization_url(scope="openid", **parameters))

    assert bool(page.find_form("password")) == requires_login
    if requires_login:
        page = browser.submit_form(page, username="alice", password=PASSWORD)
    client.auth_server.clock.advance_time(20)
    tokens = client.redeem_code(
        parse_url_query(browser.submit_form(page, decision="allow").location)["code"]
    )
    assert (
        decode_claims(tokens["id_token"])["auth_time"] >= first_auth_time + HOUR
    ) == requires_login


@sqlite_only
def test_prompt_none_returns_login_required_for_old_login_or_other_user(https_client):
    add_user(https_client.auth_server, "bob")
    alice_id_token, bob_id_token = (
        https_client.obtain_tokens(username, scope="openid")["id_token"]
        for username in ("alice", "bob")
    )
    https_client.auth_server.clock.advance_time(HOUR)

    assert authorize_silently(https_client, id_token_hint=alice_id_token) == "code"
    assert authorize_silently(https_client, id_token_hint=bob_id_token) == "login_required"
    assert authorize_silently(https_client, max_age="60") == "login_required"
    url = https_client.build_authorization_url(scope="openid", id_token_hint=bob_id_token)
    assert (
        parse_url_query(https_client.get_browser().complete_authorization(url))["error"]
        == "login_required"
    )


@sqlite_only
def test_posted_authorization_request_is_not_treated_as_consent_decision(client):
    client.obtain_tokens()
    form = parse_url_query(client.build_authorization_url(scope="openid", decision="allow"))
    cross_site_headers = {"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"}

    page = client.get_browser().post_form(
        client.auth_server.metadata["authorization_endpoint"], form, cross_site_headers
    )

    assert (page.location, "Sign you in" in page.text) == (None, True)


@sqlite_only
def test_invalid_oidc_parameters_are_rejected(client):
    id_token = client.obtain_tokens(scope="openid")["id_token"]
    signer = client.auth_server.container.key_ring.get_snapshot().signer
    for parameters in (
        {"prompt": "none login"},
        *({"max_age": age} for age in ("-1", "1.5", "²", "9" * 5000)),
        {"nonce": "n" * 1025},
        {"id_token_hint": "not-a-jwt"},
        {"id_token_hint": id_token.rpartition(".")[0] + "." + "A" * 86},
        {
            "id_token_hint": signer.sign_jwt(
                "JWT", decode_claims(id_token) | {"aud": "another-client"}
            )
        },
        {"id_token_hint": signer.sign_jwt("at+jwt", decode_claims(id_token))},
        {"id_token_hint": client.obtain_tokens()["access_token"]},
    ):
        assert authorize_silently(client, **parameters) == "invalid_request", parameters


@sqlite_only
def test_unsupported_optional_parameters_are_ignored(https_client):
    https_client.obtain_tokens(scope="openid")
    ignored_parameters = {
        "display": "popup",
        "ui_locales": "fr",
        "claims_locales": "fr",
        "acr_values": "1",
    }

    assert (
        authorize_silently(https_client, login_hint="bob", nonce="n" * 1024, **ignored_parameters)
        == "code"
    )


@sqlite_only
def test_oidc_discovery_is_served_at_appended_and_inserted_paths_with_algorithms(make_auth_server):
    auth_server = make_auth_server(path="/auth").start()
    auth_server.update_settings(keys={"algorithm": "RS256"})

    metadata = auth_server.http.get(f"{auth_server.issuer}/.well-known/openid-configuration").json()

    assert (
        metadata
        == auth_server.http.get(
            build_well_known_url(auth_server.issuer, "openid-configuration")
        ).json()
    )
    assert metadata["id_token_signing_alg_values_supported"] == ["ES256", "RS256"]
    assert {"openid", "profile", "email", "notes:read"} <= {*metadata["scopes_supported"]}
    assert "openid" not in auth_server.metadata["scopes_supported"]
    assert (metadata["issuer"], metadata["jwks_uri"]) == (
        auth_server.issuer,
        auth_server.metadata["jwks_uri"],
    )
