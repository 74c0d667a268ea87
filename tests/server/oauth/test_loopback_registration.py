"""Dynamic client registration with `dynamic_registration = "loopback"`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from authz.common.clock import DAY, HOUR, MINUTE
from authz.server.store import dump
from tests.support.oauth import OAuthClient, OAuthResponse, is_token_active
from tests.support.users import add_user

LOOPBACK_SETTINGS = {"dynamic_registration": "loopback"}
HOSTED_REDIRECT_URI = "https://editor.example/redirect"


@pytest.fixture
def auth_server(make_auth_server):
    auth_server = make_auth_server(
        clients=LOOPBACK_SETTINGS | {"registrations_per_hour": 3}
    ).start()
    add_user(auth_server)
    return auth_server


def build_redirect_uri(port):
    return f"http://localhost:{port}/callback"


def register_client(auth_server, port=4000, **fields):
    metadata = {
        "client_name": "Terminal",
        "redirect_uris": [build_redirect_uri(port)],
        "token_endpoint_auth_method": "none",
    }
    return OAuthResponse(
        auth_server.http.post(auth_server.metadata["registration_endpoint"], json=metadata | fields)
    )


def make_oauth_client(auth_server, response):
    assert response.status == 201, response
    return OAuthClient(
        auth_server,
        response["client_id"],
        secret=response.get("client_secret"),
        redirect_uri=response["redirect_uris"][0],
    )


def list_registered_ids(auth_server):
    return [
        summary["id"]
        for summary in auth_server.run_cli("clients", "list", "--kind=dynamic", "--json")
    ]


def test_native_client_logs_in_and_is_marked_unverified(auth_server):
    client = make_oauth_client(auth_server, register_client(auth_server))

    assert "Unverified" in client.get_browser().log_in_user(client.build_authorization_url()).text
    assert client.refresh_tokens(client.obtain_tokens()).claims["client_id"] == client.id
    assert auth_server.metadata["client_id_metadata_document_supported"] is True


@pytest.mark.sqlite_only
def test_only_loopback_redirect_uris_are_registered(auth_server):
    auth_server.update_settings(clients=LOOPBACK_SETTINGS | {"redirect_schemes": ["editor"]})
    loopback_uris = ["http://127.0.0.1:33418/", "http://[::1]/a", "https://localhost:8443/b"]
    other_uris = [HOSTED_REDIRECT_URI, "editor://localhost/callback"]

    response = register_client(auth_server, redirect_uris=other_uris + loopback_uris)

    client = make_oauth_client(auth_server, response)
    assert response["redirect_uris"] == loopback_uris
    for uri in other_uris:
        page = client.get_browser().open_page(client.build_authorization_url(redirect_uri=uri))
        assert (page.status, page.location) == (400, None)


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "uri",
    [
        HOSTED_REDIRECT_URI,
        "https://localhost.editor.example/callback",
        "https://127.0.0.1.editor.example/callback",
        f"{HOSTED_REDIRECT_URI}/http://localhost/{'a' * 1500}",
    ],
    ids=range(4),
)
@pytest.mark.parametrize("auth_method", ["none", "client_secret_post"])
def test_registration_without_loopback_uri_is_rejected_with_fix(auth_server, uri, auth_method):
    response = register_client(
        auth_server, redirect_uris=[uri], token_endpoint_auth_method=auth_method
    )

    assert (response.status, response.error) == (400, "invalid_redirect_uri")
    for expected_fragment in uri[:30], "Client ID Metadata Document", "dynamic_registration = true":
        assert expected_fragment in response["error_description"]
    assert list_registered_ids(auth_server) == []


def test_repeated_registrations_of_same_client_share_one_row_without_rate_limiting(auth_server):
    ports = range(4000, 4100)

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda port: register_client(auth_server, port), ports))

    assert {response.status for response in responses} == {201}
    assert [response["redirect_uris"] for response in responses] == [
        [build_redirect_uri(port)] for port in ports
    ]
    assert [*{response["client_id"] for response in responses}] == list_registered_ids(auth_server)
    assert len(auth_server.run_cli("audit", "--event", "client.registered", "--json")) == 1
    assert make_oauth_client(auth_server, responses[-1]).obtain_tokens().status == 200


@pytest.mark.sqlite_only
def test_different_metadata_gets_different_id_and_is_rate_limited(auth_server):
    responses = [
        register_client(auth_server),
        register_client(auth_server, client_name="Editor"),
        register_client(auth_server, redirect_uris=["http://localhost:4000/other"]),
    ]

    assert len({response["client_id"] for response in responses}) == 3
    assert register_client(auth_server, client_name="Fourth").status == 429
    assert register_client(auth_server, 5000)["client_id"] == responses[0]["client_id"]
    assert len(list_registered_ids(auth_server)) == 3


@pytest.mark.sqlite_only
def test_confidential_clients_do_not_share_id_or_secret(auth_server):
    first_response, second_response = (
        register_client(auth_server, token_endpoint_auth_method=None) for _ in range(2)
    )

    assert first_response["client_id"] != second_response["client_id"]
    assert first_response["client_secret"] != second_response["client_secret"]
    assert make_oauth_client(auth_server, second_response).obtain_tokens().status == 200


@pytest.mark.sqlite_only
def test_public_clients_do_not_share_id_when_dynamic_registration_is_true(auth_server):
    auth_server.update_settings(clients={"dynamic_registration": True})

    assert register_client(auth_server)["client_id"] != register_client(auth_server)["client_id"]


@pytest.mark.sqlite_only
def test_installations_of_shared_client_cannot_redeem_or_revoke_across_grants(auth_server):
    first_client, second_client = (
        make_oauth_client(auth_server, register_client(auth_server, port)) for port in (4000, 5000)
    )
    first_tokens, second_tokens = first_client.obtain_tokens(), second_client.obtain_tokens()

    assert (
        second_client.redeem_code(
            first_client.request_code(), redirect_uri=first_client.redirect_uri
        ).status
        == 400
    )
    assert first_client.revoke_token(first_tokens["refresh_token"]).status == 200
    assert second_client.refresh_tokens(second_tokens).status == 200


@pytest.mark.sqlite_only
def test_shared_client_must_send_redirect_uri(auth_server):
    client = make_oauth_client(auth_server, register_client(auth_server))

    page = client.get_browser().open_page(client.build_authorization_url(redirect_uri=None))

    assert (page.status, page.location) == (400, None)
    assert "redirect_uri" in page.text


@pytest.mark.parametrize("idle_seconds", [DAY - MINUTE, DAY + MINUTE])
def test_repeated_registration_renews_unused_client(auth_server, idle_seconds):
    client_id = register_client(auth_server)["client_id"]
    auth_server.clock.advance_time(idle_seconds)

    client = make_oauth_client(auth_server, register_client(auth_server))
    auth_server.clock.advance_time(DAY - HOUR)

    assert client.id == client_id
    assert client.obtain_tokens().status == 200


def test_repeated_registration_does_not_make_used_client_expire(auth_server):
    client = make_oauth_client(auth_server, register_client(auth_server))
    tokens = client.obtain_tokens()
    auth_server.clock.advance_time(2 * HOUR)

    register_client(auth_server)
    auth_server.clock.advance_time(2 * DAY)

    assert client.refresh_tokens(tokens).status == 200


def test_blocked_client_cannot_register_again(auth_server):
    client_id = register_client(auth_server)["client_id"]
    auth_server.run_cli("clients", "block", client_id)

    response = register_client(auth_server, 5000)

    assert (response.status, response.error) == (400, "invalid_client_metadata")
    assert "blocked" in response["error_description"]


def test_blocked_unused_client_stays_blocked_after_registration_ttl(auth_server):
    auth_server.run_cli("clients", "block", register_client(auth_server)["client_id"])
    auth_server.clock.advance_time(2 * DAY)
    auth_server.app.maintenance.run_tasks()

    assert register_client(auth_server).status == 400


def test_registration_after_removal_does_not_restore_tokens(auth_server):
    client = make_oauth_client(auth_server, register_client(auth_server))
    tokens = client.obtain_tokens()
    auth_server.run_cli("clients", "remove", client.id)

    assert register_client(auth_server)["client_id"] == client.id
    assert client.refresh_tokens(tokens).error == "invalid_grant"
    assert not is_token_active(auth_server, tokens["access_token"])
    assert is_token_active(auth_server, client.obtain_tokens()["access_token"])


@pytest.mark.sqlite_only
def test_rule_for_shared_id_does_not_remove_unverified_label(auth_server):
    client = make_oauth_client(auth_server, register_client(auth_server))
    auth_server.update_settings(clients=LOOPBACK_SETTINGS | {"rules": [{"client": client.id}]})

    assert "Unverified" in client.get_browser().log_in_user(client.build_authorization_url()).text


@pytest.mark.sqlite_only
def test_removal_of_blocked_shared_client_is_rejected(auth_server):
    client_id = register_client(auth_server)["client_id"]
    auth_server.run_cli("clients", "block", client_id)

    assert "would delete the block" in auth_server.invoke_cli("clients", "remove", client_id).stderr
    assert register_client(auth_server).status == 400


@pytest.mark.sqlite_only
def test_shared_id_is_identical_across_issuers(auth_server, make_auth_server):
    other_server = make_auth_server(clients=LOOPBACK_SETTINGS).start()

    assert register_client(auth_server)["client_id"] == register_client(other_server)["client_id"]


@pytest.mark.sqlite_only
def test_unexpired_client_is_returned_when_renewal_is_rate_limited(auth_server):
    client_id = register_client(auth_server)["client_id"]
    auth_server.clock.advance_time(2 * HOUR)
    statuses = [
        register_client(auth_server, client_name=f"Client {index}").status for index in range(4)
    ]

    assert statuses[-1] == 429
    assert register_client(auth_server)["client_id"] == client_id


@pytest.mark.sqlite_only
def test_unshared_client_without_port_may_omit_redirect_uri(auth_server):
    auth_server.update_settings(clients={"dynamic_registration": True})
    client = make_oauth_client(
        auth_server, register_client(auth_server, redirect_uris=["http://localhost/callback"])
    )

    assert client.request_code(redirect_uri=None)


def test_restore_preserves_later_block_and_does_not_convert_removal_to_block(
    make_auth_server, tmp_path
):
    auth_server = make_auth_server(clients=LOOPBACK_SETTINGS).start()
    removed_id = register_client(auth_server, client_name="Removed")["client_id"]
    auth_server.run_cli("backup", tmp_path / "backup")
    auth_server.run_cli("clients", "remove", removed_id)
    auth_server.run_cli("clients", "block", register_client(auth_server)["client_id"])
    auth_server.container.db.run_transaction(dump.clear_table, "replicas")

    auth_server.run_cli("restore", tmp_path / "backup", "--overwrite")
    auth_server.restart()

    assert register_client(auth_server).status == 400
    assert register_client(auth_server, client_name="Removed")["client_id"] == removed_id
