"""The `authz grants` and `authz token` commands."""

import pytest

from authz.server.store.tables import audit
from tests.support.auth_server import APP_CLIENT_ID, NOTES_RESOURCE
from tests.support.oauth import decode_claims, is_token_active
from tests.support.users import add_user


def test_grants_are_listed_by_user_and_revoked_by_id(auth_server, client):
    add_user(auth_server, "bob")
    alice_tokens, bob_tokens = client.obtain_tokens(), client.obtain_tokens("bob")
    client.request_code("bob")

    (grant,) = auth_server.run_cli("grants", "list", "--user", "bob", "--json")
    assert (grant["user"], grant["client_id"], grant["scopes"]) == (
        "bob",
        APP_CLIENT_ID,
        ["notes:read"],
    )
    auth_server.run_cli("grants", "revoke", grant["id"])

    assert not is_token_active(auth_server, bob_tokens["access_token"])
    assert is_token_active(auth_server, alice_tokens["access_token"])
    assert "bob" not in auth_server.run_cli("grants", "list")
    assert alice_tokens.claims["grant_id"] in auth_server.run_cli("grants", "list")


@pytest.mark.sqlite_only
def test_truncated_list_prints_limit_hint(auth_server, client):
    client.obtain_tokens(), client.obtain_tokens()

    assert "--limit 0" in auth_server.invoke_cli("grants", "list", "--limit", 1).stderr
    assert len(auth_server.run_cli("grants", "list", "--limit", 0, "--json")) == 2


def test_revoke_of_unknown_grant_user_or_client_reports_name(auth_server):
    for option in [], ["--user"], ["--client"]:
        for name in "no-such-name", "no-such-name\udcff":
            result = auth_server.invoke_cli("grants", "revoke", *option, name)

            assert (result.exit_code, "no-such-name" in result.stderr) == (1, True)
    assert auth_server.run_cli("grants", "list", "--client", "\udcff", "--json") == []
    assert auth_server.invoke_cli("grants", "list", "--user", "").exit_code == 1


def test_development_token_is_audited_and_revocable(auth_server):
    token = auth_server.run_cli(
        "token", "--user", "alice", "--resource", NOTES_RESOURCE, "--scope", "notes:write"
    ).strip()

    (entry,) = auth_server.container.db.run_query(
        audit.list_entries, audit.AuditFilter(event="token.minted"), limit=9
    )
    assert decode_claims(token)["scope"] == entry.detail["scope"] == "notes:read notes:write"
    assert entry.actor.startswith("cli:")
    assert is_token_active(auth_server, token)
    auth_server.run_cli("grants", "revoke", "--client", decode_claims(token)["client_id"])
    assert not is_token_active(auth_server, token)


@pytest.mark.sqlite_only
def test_development_token_requires_valid_scope_resource_group_and_user(auth_server):
    add_user(auth_server, "bob")
    auth_server.run_cli("users", "disable", "bob")

    for username, resource, scope, expected_error in [
        ("alice", NOTES_RESOURCE, "notes:admin", "not in a group"),
        ("alice", NOTES_RESOURCE, "notes:raed", "Did you mean 'notes:read'"),
        ("alice", "https://unknown.example", "notes:read", NOTES_RESOURCE),
        ("bob", NOTES_RESOURCE, "notes:read", "disabled"),
    ]:
        result = auth_server.invoke_cli(
            "token", "--user", username, "--resource", resource, "--scope", scope
        )

        assert (result.exit_code, result.stdout) == (1, "")
        assert expected_error in result.stderr
