import pytest

from authz.common.clock import DAY, HOUR
from authz.protocol import jwt
from authz.protocol.revocation_feed import derive_revocation_id
from authz.server.audit import SYSTEM_ACTOR
from authz.server.keys.ring import JWKS_MAX_AGE
from authz.server.keys.rotation import MAX_PUBLISHED_KEYS
from tests.support.databases import read_all_rows
from tests.support.http import run_concurrently
from tests.support.oauth import is_token_active, read_revocation_feed
from tests.support.users import list_audit_events


def get_kids_by_state(auth_server):
    return {key["state"]: key["id"] for key in auth_server.run_cli("keys", "list", "--json")}


def fetch_published_keys(auth_server):
    return {
        key["kid"]: key
        for key in auth_server.http.get(auth_server.metadata["jwks_uri"]).json()["keys"]
    }


def parse_token_header(tokens):
    return jwt.parse_jwt(tokens["access_token"]).header


def test_active_key_signs_before_and_after_rotation(auth_server, client):
    def collect_signing_kids(tokens):
        feed_response = auth_server.http.get(
            auth_server.metadata["revocation_feed_endpoint"], params={"nonce": "n"}
        )
        encoded_jwts = tokens["access_token"], tokens["id_token"], feed_response.text
        return {jwt.parse_jwt(encoded_jwt).header["kid"] for encoded_jwt in encoded_jwts}

    initial_kids, old_tokens = get_kids_by_state(auth_server), client.obtain_tokens(scope="openid")
    assert collect_signing_kids(old_tokens) == {initial_kids["active"]}
    assert fetch_published_keys(auth_server).keys() == {
        initial_kids["active"],
        initial_kids["next"],
    }

    auth_server.run_cli("keys", "rotate")

    assert collect_signing_kids(client.refresh_tokens(old_tokens)) == {initial_kids["next"]}
    assert is_token_active(auth_server, old_tokens["access_token"])
    assert not any("d" in key for key in fetch_published_keys(auth_server).values())
    private_keys = {
        row["kid"]: row["private_key"]
        for row in read_all_rows(auth_server.container.db)["signing_keys"]
    }
    assert private_keys[initial_kids["active"]] is None
    auth_server.clock.advance_time(HOUR)
    assert fetch_published_keys(auth_server).keys() == {
        initial_kids["next"],
        get_kids_by_state(auth_server)["next"],
    }


@pytest.mark.sqlite_only
def test_rotation_is_rejected_until_next_key_has_propagated_to_verifiers(auth_server):
    auth_server.run_cli("keys", "rotate")
    initial_kids = get_kids_by_state(auth_server)

    result = auth_server.invoke_cli("keys", "rotate")

    assert (result.exit_code, get_kids_by_state(auth_server)) == (1, initial_kids)
    assert "--now" in result.stderr
    assert auth_server.run_cli("keys", "rotate", "--now", "--json") == {"id": initial_kids["next"]}


@pytest.mark.sqlite_only
def test_full_jwks_has_distinct_public_keys_and_allows_revocation(auth_server):
    for _ in range(MAX_PUBLISHED_KEYS - 2):
        auth_server.container.key_admin.rotate_key(SYSTEM_ACTOR, force=True)

    assert "published keys is reached" in auth_server.invoke_cli("keys", "rotate", "--now").stderr
    auth_server.run_cli("keys", "revoke", get_kids_by_state(auth_server)["active"])

    keys = fetch_published_keys(auth_server)
    assert len(keys) == MAX_PUBLISHED_KEYS
    for key in keys.values():
        assert key.keys() == {"kty", "crv", "x", "y", "kid", "alg", "use"}
        assert (key["kty"], key["alg"], key["use"]) == ("EC", "ES256", "sig")


def test_revoked_key_invalidates_tokens_and_refresh_issues_valid_token(auth_server, client):
    tokens, leaked_kid = client.obtain_tokens(), get_kids_by_state(auth_server)["active"]

    auth_server.run_cli("keys", "revoke", leaked_kid)

    assert leaked_kid not in fetch_published_keys(auth_server)
    assert derive_revocation_id("key", leaked_kid) in read_revocation_feed(auth_server)["revoked"]
    assert not is_token_active(auth_server, tokens["access_token"])
    assert is_token_active(auth_server, client.refresh_tokens(tokens)["access_token"])
    assert list_audit_events(auth_server, "key.revoked")[0].detail["kid"] == leaked_kid
    assert auth_server.invoke_cli("keys", "rotate").exit_code == 1


@pytest.mark.parametrize("state", ["next", "retired"])
@pytest.mark.sqlite_only
def test_revoking_inactive_key_does_not_change_active_key(auth_server, client, state):
    auth_server.run_cli("keys", "rotate")
    initial_kids, tokens = get_kids_by_state(auth_server), client.obtain_tokens()

    auth_server.run_cli("keys", "revoke", initial_kids[state])

    assert initial_kids[state] not in fetch_published_keys(auth_server)
    assert get_kids_by_state(auth_server)["active"] == initial_kids["active"]
    assert get_kids_by_state(auth_server)["next"] in fetch_published_keys(auth_server)
    assert is_token_active(auth_server, tokens["access_token"])


@pytest.mark.sqlite_only
def test_revoking_unknown_key_fails_with_escaped_message(auth_server):
    result = auth_server.invoke_cli("keys", "revoke", "unknown\x1b[2J")

    assert result.exit_code == 1
    assert "authz keys list" in result.stderr
    assert "\x1b" not in result.stderr


def test_automatic_rotation_runs_once_across_concurrent_replicas(auth_server):
    auth_server.clock.advance_time(29 * DAY)
    auth_server.app.maintenance.run_tasks()
    assert not list_audit_events(auth_server, "key.rotated")

    auth_server.clock.advance_time(DAY + 1)
    run_concurrently(6, lambda _: auth_server.container.periodic_maintenance.run_tasks())

    (rotation_event,) = list_audit_events(auth_server, "key.rotated")
    assert rotation_event.actor == "system"


@pytest.mark.sqlite_only
def test_zero_rotate_after_disables_automatic_rotation(auth_server):
    auth_server.update_settings(keys={"rotate_after": 0})
    auth_server.clock.advance_time(900 * DAY)

    auth_server.app.maintenance.run_tasks()

    assert not list_audit_events(auth_server, "key.rotated")


@pytest.mark.sqlite_only
@pytest.mark.parametrize(("algorithm", "expected_alg"), [("RS256", "RS256"), ("Ed25519", "EdDSA")])
def test_key_with_new_algorithm_is_published_before_signing(
    auth_server, client, algorithm, expected_alg
):
    old_tokens = client.obtain_tokens()
    auth_server.update_settings(keys={"algorithm": algorithm})

    auth_server.app.maintenance.run_tasks()
    assert sorted(key["alg"] for key in fetch_published_keys(auth_server).values()) == [
        "ES256",
        expected_alg,
    ]
    assert parse_token_header(client.obtain_tokens())["alg"] == "ES256"

    auth_server.clock.advance_time(JWKS_MAX_AGE + 2)
    auth_server.app.maintenance.run_tasks()
    new_tokens = client.refresh_tokens(old_tokens)
    assert parse_token_header(new_tokens)["alg"] == expected_alg
    assert is_token_active(auth_server, old_tokens["access_token"])
    assert is_token_active(auth_server, new_tokens["access_token"])


@pytest.mark.sqlite_only
def test_forced_rotation_applies_new_algorithm_immediately(auth_server, client):
    auth_server.update_settings(keys={"algorithm": "Ed25519"})

    assert auth_server.invoke_cli("keys", "rotate").exit_code == 1
    auth_server.run_cli("keys", "rotate", "--now")

    assert parse_token_header(client.obtain_tokens())["alg"] == "EdDSA"
