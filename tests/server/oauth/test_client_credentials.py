import pytest

from tests.support.auth_server import (
    APP_CLIENT_ID,
    FILES_RESOURCE,
    LOOPBACK_REDIRECT_URI,
    NOTES_RESOURCE,
    build_files_resource,
)
from tests.support.clients import create_client, create_machine_client, request_machine_token
from tests.support.oauth import OAuthClient

pytestmark = pytest.mark.sqlite_only


@pytest.fixture
def auth_server(make_auth_server):
    return make_auth_server().start()


def test_machine_client_gets_own_access_token_without_refresh_token(auth_server):
    machine_client = create_machine_client(auth_server)

    tokens = request_machine_token(machine_client)

    assert "client_credentials" in auth_server.metadata["grant_types_supported"]
    assert "refresh_token" not in tokens
    assert auth_server.run_cli("clients", "show", machine_client.id, "--json")["grant_types"] == [
        "client_credentials"
    ]
    claims = tokens.claims
    assert (claims["sub"], claims["client_id"], claims["aud"]) == (
        machine_client.id,
        machine_client.id,
        NOTES_RESOURCE,
    )
    assert "preferred_username" not in claims


def test_machine_token_is_limited_to_permitted_scopes_and_resources(auth_server):
    machine_client = create_machine_client(auth_server, scopes=["notes:write"])

    for requested_scope, expected_scope in {
        None: "notes:read notes:write",
        "openid unknown": "notes:read notes:write",
        "notes:read": "notes:read",
        "notes:admin": "notes:read notes:write",
    }.items():
        assert (
            request_machine_token(machine_client, scope=requested_scope)["scope"] == expected_scope
        )
    assert (
        request_machine_token(machine_client, scope="notes:read").claims["obtainable_scope"]
        == "notes:write"
    )
    assert request_machine_token(machine_client, resource=FILES_RESOURCE).error == "invalid_target"


def test_machine_client_with_two_resources_must_specify_resource(auth_server):
    machine_client = create_machine_client(
        auth_server, "--resource", FILES_RESOURCE, scopes=["notes:read files:read"]
    )

    assert request_machine_token(machine_client).error == "invalid_target"
    assert request_machine_token(machine_client, resource=FILES_RESOURCE)["scope"] == "files:read"


def test_machine_token_is_denied_for_resource_without_permitted_scope(auth_server):
    machine_client = create_machine_client(
        auth_server, "--resource", FILES_RESOURCE, scopes=["files:read"]
    )

    assert (
        request_machine_token(machine_client, resource=NOTES_RESOURCE, scope="notes:read").error
        == "invalid_scope"
    )


def test_machine_token_is_denied_after_resource_removal(auth_server):
    machine_client = create_machine_client(auth_server)

    auth_server.update_settings(resources=[build_files_resource()])

    assert request_machine_token(machine_client).error == "invalid_target"


def test_non_machine_clients_cannot_use_client_credentials(auth_server):
    for client in (
        OAuthClient(auth_server, APP_CLIENT_ID),
        create_client(
            auth_server, "--redirect-uri", LOOPBACK_REDIRECT_URI, "--resource", NOTES_RESOURCE
        ),
        create_client(auth_server, "--for-resource", NOTES_RESOURCE),
    ):
        assert request_machine_token(client, resource=NOTES_RESOURCE).error == "unauthorized_client"


def test_machine_client_authorization_request_is_rejected(auth_server):
    machine_client = create_machine_client(auth_server)

    page = machine_client.get_browser().open_page(machine_client.build_authorization_url())

    assert (page.status, page.location) == (400, None)


def test_resource_server_introspects_only_tokens_for_own_resource(auth_server):
    token = request_machine_token(create_machine_client(auth_server))["access_token"]

    for resource, expected_active in (NOTES_RESOURCE, True), (FILES_RESOURCE, False):
        resource_server_client = create_client(auth_server, "--for-resource", resource)
        assert (
            resource_server_client.post_to_endpoint("introspection", token=token)["active"]
            is expected_active
        )


def test_device_code_rule_enables_refresh_for_client_without_redirect_uris(auth_server):
    machine_client = create_machine_client(auth_server)

    auth_server.update_settings(
        clients={"rules": [{"client": machine_client.id, "grants": ["device_code"]}]}
    )

    assert (
        "refresh_token"
        in auth_server.run_cli("clients", "show", machine_client.id, "--json")["grant_types"]
    )
