"""Server B uses server A's master key and a copy of A's database with a changed issuer URL."""

import sqlite3
from contextlib import closing

import pytest

from authz.guard import Guard
from authz.server.store.database import Database, get_sqlite_path
from authz.server.store.tables import installation
from tests.support.auth_server import FILES_RESOURCE, NOTES_RESOURCE
from tests.support.browser import Browser
from tests.support.middleware import AsgiDriver, build_tool_call
from tests.support.oauth import OAuthClient
from tests.support.users import add_user


def copy_database(database_url, target_path, request):
    if database_path := get_sqlite_path(database_url):
        with (
            closing(sqlite3.connect(database_path)) as source_connection,
            closing(sqlite3.connect(target_path)) as target_connection,
        ):
            source_connection.backup(target_connection)
        return f"sqlite:///{target_path}"
    return request.getfixturevalue("postgres").create_database(template_url=database_url)


@pytest.fixture
def get_guard_status():
    guards = []

    def get_status(issuer, resource, token):
        guards.append(Guard(issuer=issuer, resource=resource))
        return AsgiDriver(guards[-1]).send_request(build_tool_call("list_notes"), token).status

    yield get_status
    for guard in guards:
        guard.close()


def test_credentials_from_one_issuer_are_rejected_by_copy_with_other_issuer(
    make_auth_server, tmp_path, request, get_guard_status
):
    server_a = make_auth_server()
    process_a = server_a.start_process()
    add_user(server_a)
    credentials = server_a.run_cli(
        "clients", "create", "--name", "Notes", "--for-resource", NOTES_RESOURCE, "--json"
    )
    client_a = OAuthClient(server_a)
    tokens, code = client_a.obtain_tokens(), client_a.request_code()
    assert get_guard_status(server_a.issuer, NOTES_RESOURCE, tokens["access_token"]) == 200
    assert get_guard_status(server_a.issuer, FILES_RESOURCE, tokens["access_token"]) == 401
    process_a.stop()
    server_a.container.db.close()

    database_url = copy_database(
        server_a.container.settings.database.get_secret_value(), tmp_path / "b.db", request
    )
    server_b = make_auth_server(
        database=database_url, master_key_file=str(server_a.container.settings.master_key_file)
    )
    assert server_a.issuer in server_b.invoke_cli("keys", "list").stderr
    with closing(Database(database_url)) as db:
        db.run_transaction(installation.update_installation, issuer=server_b.issuer)
    server_a.start_process()
    server_b.start_process()

    client_b = OAuthClient(server_b)
    client_b.code_verifier = client_a.code_verifier
    assert (
        client_b.redeem_code(code).error == client_b.refresh_tokens(tokens).error == "invalid_grant"
    )
    assert get_guard_status(server_b.issuer, NOTES_RESOURCE, tokens["access_token"]) == 401
    for auth_server, expected_status in (server_a, 200), (server_b, 401):
        notes_client = OAuthClient(
            auth_server, credentials["client_id"], secret=credentials["client_secret"]
        )
        assert (
            notes_client.post_to_endpoint("introspection", token=tokens["access_token"]).status
            == expected_status
        )
    browser = Browser(server_b.issuer)
    browser.http.cookies = client_a.get_browser().http.cookies
    assert browser.open_page(client_b.build_authorization_url()).find_form("username", "password")

    assert client_a.redeem_code(code).status == client_a.refresh_tokens(tokens).status == 200
    token_b = client_b.obtain_tokens()["access_token"]
    assert get_guard_status(server_b.issuer, NOTES_RESOURCE, token_b) == 200
    assert get_guard_status(server_a.issuer, NOTES_RESOURCE, token_b) == 401
