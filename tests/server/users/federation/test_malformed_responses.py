import pytest

from authz.common.clock import HOUR
from authz.server.store.tables import sessions
from authz.server.users.federation.claims import (
    get_claim,
    parse_email_addresses,
    parse_string_claim,
)

pytestmark = pytest.mark.sqlite_only


def test_response_without_valid_code_or_tokens_fails_login(federated_client):
    provider = federated_client.provider

    for token in "", "é", "a\nb":
        provider.endpoint_overrides["token"] = {"access_token": token, "token_type": "Bearer"}
        assert federated_client.get_denial_reason() == "upstream_unavailable"
    provider.endpoint_overrides["token"] = {"access_token": "a", "token_type": "Bearer"}
    assert federated_client.get_denial_reason() == "invalid_id_token"

    provider.requested_endpoints.clear()
    for provider.authorization_response_overrides in {"code": None}, {"error": "server_error"}:
        assert federated_client.get_denial_reason() == "failed_upstream"
    assert "token" not in provider.requested_endpoints


def test_malformed_claim_is_treated_as_absent():
    assert [parse_string_claim(""), parse_string_claim(["a"])] == [None, None]
    assert get_claim({"realm": ["roles"]}, "realm.roles") is None
    assert parse_email_addresses(["a\u202e@acme.example", f"{'a' * 9999}@acme.example"]) == ()


def test_invalid_client_error_from_provider_does_not_revoke_grants(federated_client):
    tokens = federated_client.obtain_tokens()
    federated_client.auth_server.clock.advance_time(HOUR)

    federated_client.provider.endpoint_overrides["token"] = (
        federated_client.provider.build_error_response("invalid_client")
    )
    assert federated_client.refresh_tokens(tokens).status == 503

    federated_client.provider.endpoint_overrides.clear()
    assert federated_client.refresh_tokens(tokens).status == 200


def test_groups_overage_claim_is_not_treated_as_empty_groups(federated_client):
    federated_client.provider.add_account("alice", hasgroups=True)

    assert federated_client.get_denial_reason() == "groups_overage"


def test_denied_or_deprovisioned_user_has_no_session_to_resume(federated_client):
    def list_sessions():
        return federated_client.auth_server.container.db.run_query(
            sessions.list_user_sessions, user_id, federated_client.auth_server.clock(), 9
        )

    user_id = federated_client.obtain_tokens().claims["sub"]
    federated_client.update_provider_settings(allow={"domains": ["other.example"]})
    assert list_sessions() == []

    federated_client.update_provider_settings()
    tokens = federated_client.obtain_tokens()
    del federated_client.provider.accounts["alice"]
    federated_client.auth_server.clock.advance_time(HOUR)
    assert federated_client.refresh_tokens(tokens).error == "invalid_grant"
    assert list_sessions() == []


def test_group_claim_accepts_numbers_but_not_booleans(federated_client):
    federated_client.update_provider_settings(groups={"True": "editors", "7": "finance"})
    federated_client.provider.add_account("alice", groups=[True, 7])

    assert federated_client.obtain_tokens().claims["groups"] == ["finance"]


def test_email_verified_applies_only_to_email_from_same_source(federated_client):
    federated_client.provider.add_account("alice", email_verified=None)
    federated_client.provider.id_token_overrides = {"email": None, "email_verified": True}
    assert not federated_client.can_login("alice")

    federated_client.provider.add_account("alice")
    federated_client.provider.id_token_overrides = {"email": None, "email_verified": False}
    assert federated_client.can_login("alice")
