"""Data stored under schemas 0009 and 0010 remains complete and usable in every later release.

The files in second_schema/ represent released installations, so never regenerate or edit them.
The same applies to third_schema/, which has the database of that installation under schema 0010.
files.json has the settings, the keys, and the files that `authz servers add` wrote. The keys and
the credentials in facts.json belong to no real installation.
"""

import json
import shutil
import time
import tomllib

import pyotp
import pytest

from tests.server.store.first_schema.helpers import use_in_process_transport
from tests.server.store.second_schema.helpers import (
    CUSTOM_CLAIMS,
    GATEWAY_URL,
    IDEMPOTENT_REQUEST,
    ISSUER,
    PEER_PROGRAM,
    SNAPSHOT_DIRECTORY,
    UPSTREAM_URL,
    embed_in_host_app,
    run_vendor,
)
from tests.support.admin_api import build_bearer_headers
from tests.support.approvals import parse_result
from tests.support.auth_server import NOTES_RESOURCE
from tests.support.browser import create_in_process_browser
from tests.support.connected_accounts import TOKEN_TTL
from tests.support.gateway import StubUpstream, start_gateway
from tests.support.middleware import build_rpc_request, build_stateless_request, build_tool_call
from tests.support.oauth import OAuthClient, is_token_active
from tests.support.processes import allocate_port
from tests.support.snapshots import assert_rows_preserved, create_sqlite_database
from tests.support.stdio_gateway import PEER_COMMAND
from tests.support.tools import REPOSITORY_ROOT, require_program

SNAPSHOT_VALUES = json.loads((SNAPSHOT_DIRECTORY / "facts.json").read_text())
SNAPSHOT_FILES = json.loads((SNAPSHOT_DIRECTORY / "files.json").read_text())


@pytest.fixture
def auth_server(make_auth_server):
    auth_server = make_auth_server(issuer=ISSUER)
    for name, text in SNAPSHOT_FILES.items():
        path = auth_server.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_text(text)
    auth_server.update_settings(**tomllib.loads(SNAPSHOT_FILES["authz.toml"]))
    return auth_server


@pytest.fixture(params=["second_schema", "third_schema"])
def database_directory(request):
    return SNAPSHOT_DIRECTORY.with_name(request.param)


def assert_sign_in_works(auth_server):
    assert is_token_active(auth_server, SNAPSHOT_VALUES["access_token"])
    assert not is_token_active(auth_server, SNAPSHOT_VALUES["revoked_access_token"])
    tokens = OAuthClient(auth_server).refresh_tokens(SNAPSHOT_VALUES["refresh_token"])
    assert tokens.claims["groups"] == ["editors"]

    browser = create_in_process_browser(auth_server)
    browser.http.cookies.update(SNAPSHOT_VALUES["cookies"])
    assert (
        "amount" in browser.open_page(f"{ISSUER}/approvals/{SNAPSHOT_VALUES['approval_id']}").text
    )

    browser = create_in_process_browser(auth_server)
    # The snapshot has consumed the code of the current 30 s step.
    code = pyotp.TOTP(SNAPSHOT_VALUES["authenticator_secret"]).at(int(auth_server.clock()) + 30)
    page = browser.submit_form(browser.log_in_user(f"{ISSUER}/console", "bob"), code=code)
    assert page.status == 200
    assert page.url.startswith(f"{ISSUER}/console")


def assert_admin_api_works(auth_server):
    client = OAuthClient(auth_server, **SNAPSHOT_VALUES["admin_client"])
    auth_server.http.headers.update(build_bearer_headers(client, resource=f"{ISSUER}/admin/v1"))

    def list_items(path, **parameters):
        return auth_server.http.get(f"{ISSUER}/admin/v1{path}", params=parameters).json()["items"]

    response = auth_server.http.post(f"{ISSUER}/admin/v1/clients", **IDEMPOTENT_REQUEST)
    assert response.json() == SNAPSHOT_VALUES["idempotent_response"]
    assert [call["name"] for call in list_items("/activity")] == ["écrire", "read", "read"] * 3
    call_counts = {item["id"]: item["call_count"] for item in list_items("/usage", by="tool")}
    assert call_counts == {"read": 6, "écrire": 3}
    del auth_server.http.headers["Authorization"]
    servers = {
        item.resource: item for item in auth_server.container.inventory_queries.list_servers()
    }
    assert (servers[NOTES_RESOURCE].health, servers[NOTES_RESOURCE].tool_count) == ("healthy", 2)


def assert_scim_works(auth_server):
    scim = SNAPSHOT_VALUES["scim"]
    url, headers = f"{ISSUER}/scim/v2", scim["headers"]
    query = {"filter": 'emails.value eq "erin@acme.example"'}
    (user,) = auth_server.http.get(f"{url}/Users", params=query, headers=headers).json()[
        "Resources"
    ]
    group = auth_server.http.get(f"{url}/Groups/{scim['group_id']}", headers=headers).json()
    assert [member["value"] for member in group["members"]] == [user["id"]] == [scim["user_id"]]


def assert_connections_work(auth_server):
    mcp_server = OAuthClient(auth_server, **SNAPSHOT_VALUES["mcp_server"])

    def obtain_credential(name):
        return mcp_server.post_to_endpoint(
            "connection", action="obtain", connection=name, token=SNAPSHOT_VALUES["access_token"]
        )["credential"]

    with run_vendor() as vendor:
        vendor.valid_refresh_tokens.add(SNAPSHOT_VALUES["vendor_tokens"]["refresh_token"])
        assert obtain_credential("search") == "search-key"
        assert obtain_credential("vendor") == SNAPSHOT_VALUES["vendor_tokens"]["access_token"]
        auth_server.clock.advance_time(TOKEN_TTL)
        assert obtain_credential("vendor") == vendor.access_token
    (token_request,) = vendor.list_requests("/token")
    assert list(token_request.basic_credentials) == SNAPSHOT_VALUES["vendor_client"]


def assert_custom_claims_work(auth_server):
    auth_server.update_settings(upstreams=[], sign_in={})
    embed_in_host_app(auth_server)
    tokens = SNAPSHOT_VALUES["host_app_tokens"]
    assert OAuthClient(auth_server).refresh_tokens(tokens).claims.items() >= CUSTOM_CLAIMS.items()
    # The refresh would revoke this token if the stored claims differed from the application's.
    assert is_token_active(auth_server, tokens["access_token"])


def assert_snapshot_intact(auth_server, directory):
    auth_server.clock.advance_time(SNAPSHOT_VALUES["made_at"] - time.time())
    use_in_process_transport(auth_server)
    assert_rows_preserved(auth_server, directory)
    assert_sign_in_works(auth_server)
    assert_admin_api_works(auth_server)
    assert_scim_works(auth_server)
    assert_connections_work(auth_server)
    assert_custom_claims_work(auth_server)


@pytest.mark.sqlite_only
def test_database_opens_without_data_loss(auth_server, database_directory):
    create_sqlite_database(auth_server, database_directory)

    assert_snapshot_intact(auth_server, database_directory)


def test_backup_restores_without_data_loss(auth_server, database_directory):
    auth_server.run_cli("restore", database_directory / "database.backup", "--keep-grants")

    assert_snapshot_intact(auth_server, database_directory)


@pytest.mark.sqlite_only
def test_gateway_uses_stored_servers_secrets_and_tool_locks(auth_server):
    require_program("bwrap")
    create_sqlite_database(auth_server, SNAPSHOT_DIRECTORY)
    directory, port = auth_server.start().directory, allocate_port()
    shutil.copy(REPOSITORY_ROOT / "tests/support/stdio_peer.py", directory)
    token = auth_server.run_cli("token", "--user", "alice", "--resource", f"{GATEWAY_URL}/all")
    read_tool, edit_tool = SNAPSHOT_VALUES["wiki_tools"]

    def respond(handler):
        request = json.loads(handler.request_body)
        results = {
            "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
            "tools/list": {"tools": [read_tool, edit_tool | {"description": "Changed."}]},
        }
        message = {"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]}
        handler.start_stream("application/json")
        handler.write_chunk(json.dumps(message).encode())
        handler.write_chunk(b"")

    def post_message(message):
        body, headers = build_stateless_request(message)
        headers["authorization"] = f"Bearer {token.strip()}"
        headers["accept"] = "application/json, text/event-stream"
        response = auth_server.http.post(f"http://127.0.0.1:{port}/all", json=body, headers=headers)
        return parse_result(response.content)

    with StubUpstream() as upstream:
        upstream.responder = respond
        settings_text = SNAPSHOT_FILES["gateway.toml"].replace(UPSTREAM_URL, f"{upstream.url}/mcp")
        (directory / "gateway.toml").write_text(
            settings_text.replace(PEER_PROGRAM, PEER_COMMAND[0])
        )
        internal_url = f"http://127.0.0.1:{auth_server.port}"
        with start_gateway(port, "--internal-url", internal_url, cwd=directory):
            state = json.loads(
                post_message(build_tool_call("peer_get_state"))["content"][0]["text"]
            )
            tools = post_message(build_rpc_request("tools/list"))["tools"]

    assert state["env"]["PEER_KEY"] == "peer-key"
    assert {tool["name"] for tool in tools} == {"wiki_read", "peer_get_state"}
    assert upstream.requests[-1].headers["authorization"] == "Bearer wiki-token"
