"""Formats that commit d20b9ea stored or sent remain supported. See released_formats/README.md."""

import ast
import base64
import hashlib
import hmac
import importlib
import json
import pkgutil
from contextlib import closing
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import httpx2
import msgspec
import pytest
import tomli_w

import authz
from authz.protocol.jwt import PublicKeys
from authz.protocol.revocation_feed import derive_client_subject_revocation_id, derive_revocation_id
from authz.server.clients.fingerprint import compute_client_fingerprint
from authz.server.revocation.applied_settings import APPLIED_SETTINGS_KEY
from authz.server.users.host_app import HOST_APP_SOURCE
from tests.server.store.released_formats import replay
from tests.server.store.released_formats.replay import (
    ISSUER,
    RESOURCE,
    VECTOR_DIRECTORY,
    assert_matches,
)
from tests.support.providers import FederatedBrowser, MockIdentityProvider
from tests.support.tools import require_program

INSTALLATION = replay.load_vectors("installation")
SERVER_SCENARIOS = replay.load_vectors("server")
GUARD_VECTORS = replay.load_vectors("guard")
KNOWN_ANSWER_VECTORS = replay.load_vectors("known_answers")
EXCHANGES = GUARD_VECTORS["issuer_exchanges"]


@pytest.fixture
def snapshot_directory(tmp_path):
    directory = tmp_path / "snapshot"
    replay.install_snapshot(directory, INSTALLATION)
    return directory


def assert_contains(candidates, expected, description):
    mismatches = []
    for candidate in candidates:
        try:
            return assert_matches(candidate, expected)
        except AssertionError as error:
            mismatches.append(str(error).partition("\n")[0])
    raise AssertionError(f"no {description} matches {expected}: {mismatches}")


def encode_base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def compute_hmac(label, value):
    key = bytes.fromhex(INSTALLATION["hmac_key"])
    return encode_base64url(hmac.digest(key, f"{label}\0{value}".encode(), "sha256"))


def remove_permission_ids(result):
    """Remove the IDs that the replay stored for the settings from each access token's `marks`."""
    (record,) = (row for row in result["rows"]["tickets"] if row["id"] == APPLIED_SETTINGS_KEY)
    permission_ids = {revocation_id for _, revocation_id in record["payload"]["permission_ids"]}
    for response in result["responses"]:
        if isinstance(response["body"], dict) and "access_token" in response["body"]:
            claims = response["body"]["access_token"]["claims"]
            claims["marks"] = [mark for mark in claims["marks"] if mark not in permission_ids]


@pytest.mark.parametrize("name", SERVER_SCENARIOS)
def test_server_responds_and_writes_rows_as_released(name, tmp_path):
    scenario = SERVER_SCENARIOS[name]

    result = replay.replay_server_requests(tmp_path, INSTALLATION, scenario["requests"])

    remove_permission_ids(result)
    assert_matches(result["responses"], scenario["responses"])
    for table, expected_rows in scenario["rows"].items():
        for expected in expected_rows:
            assert_contains(result["rows"].get(table, ()), expected, f"new row of {table}")


def test_new_database_has_released_tables_columns_and_indexes(snapshot_directory, tmp_path):
    replay.write_files(tmp_path, INSTALLATION["files"])

    with replay.open_server(tmp_path, INSTALLATION["now"]):
        schema = replay.read_schema(tmp_path)

    for name, columns in replay.read_schema(snapshot_directory).items():
        if name == "index ix_grants_expires_at":  # Migration 0010 replaces this index.
            assert schema["index ix_grants_min_expires_at"] == {"min_expires_at"}
        else:
            assert columns <= schema.get(name, set()), name


def test_startup_preserves_released_rows(snapshot_directory):
    """A change to the hash in `outsiders.rules` would rewrite the external identity's row."""
    rows_before = replay.read_tables(snapshot_directory)

    with replay.open_server(snapshot_directory, INSTALLATION["now"]):
        rows_after = replay.read_tables(snapshot_directory)

    assert rows_before["outsiders"][0]["rules"]
    for table in rows_before.keys() - {"counters"}:
        for row in rows_before[table]:
            assert_contains(rows_after[table], row, f"row of {table}")


def test_released_backup_restores_and_invalidates_earlier_assertions(tmp_path):
    replay.write_files(tmp_path, INSTALLATION["files"])

    replay.run_cli(tmp_path, "restore", VECTOR_DIRECTORY / "database.backup", "--yes")

    tables = replay.read_tables(tmp_path)
    assert {"alice", "bob"} <= {row["username"] for row in tables["people"]}
    expected = {"id": "void_assertions", "kind": "void_assertions"}
    expected["payload"] = {"at": replay.WILDCARD}
    assert_contains(replay.normalize_value(tables["tickets"]), expected, "one-time record")


def test_new_backup_has_released_header_and_tags(snapshot_directory, tmp_path):
    replay.run_cli(snapshot_directory, "backup", tmp_path / "new.backup")

    expected = replay.describe_backup(VECTOR_DIRECTORY / "database.backup")
    assert_matches(replay.describe_backup(tmp_path / "new.backup"), expected)


def test_cli_writes_released_prefixes_and_values(snapshot_directory):
    rows_before = replay.read_tables(snapshot_directory)

    replay.run_cli(snapshot_directory, "users", "add", "frank")
    replay.run_cli(snapshot_directory, "users", "update", "frank", "--name", "Frank")
    options = "--name", "Server", "--for-resource", RESOURCE, "--json"
    client = json.loads(replay.run_cli(snapshot_directory, "clients", "create", *options))

    assert_matches(client, {"client_id": "c_<random>", "client_secret": "authz_cs_<random>"})
    rows_after = replay.read_tables(snapshot_directory)
    detail = {"username": "frank", "changed": {"name": "Frank"}}
    for table, expected in (
        ("people", {"id": "u_<random>", "source": "local"}),
        ("clients", {"kind": "created"}),
        ("tickets", {"kind": "set_up"}),
        ("audit", {"event": "person.updated", "detail": detail}),
    ):
        rows = [
            replay.normalize_value(row)
            for row in rows_after[table]
            if row not in rows_before[table]
        ]
        assert_contains(rows, expected, f"new row of {table}")


def test_cli_token_has_released_client_id(snapshot_directory):
    token = replay.run_cli(snapshot_directory, "token", "--user", "alice", "--resource", RESOURCE)

    assert replay.normalize_value(token.strip())["claims"]["client_id"] == "authz-cli"


def test_database_with_released_moves_counter_is_rejected(snapshot_directory):
    with replay.connect_database(snapshot_directory) as connection:
        connection.executescript("INSERT INTO counters (name, value) VALUES ('moves', 1)")

    with pytest.raises(AssertionError, match="migrate --to"):
        replay.run_cli(snapshot_directory, "users", "list")


def test_host_app_users_have_released_source():
    assert HOST_APP_SOURCE == "app"


def test_key_rotation_writes_released_states(snapshot_directory):
    replay.run_cli(snapshot_directory, "keys", "rotate", "--now")

    states = {row["state"] for row in replay.read_tables(snapshot_directory)["signing_keys"]}
    assert states == {"next", "active", "retired"}


def test_failed_login_through_proxy_writes_released_rate_limit_keys(tmp_path):
    request = SERVER_SCENARIOS["known_browser_cookie_and_throttle_keys"]["requests"][-1]
    request = request | {"headers": request["headers"] | {"X-Forwarded-For": "198.51.100.1"}}

    rows = replay.replay_server_requests(tmp_path, INSTALLATION, [request])["rows"]

    keys = {row["key"] for row in rows["throttles"]}
    assert compute_hmac("throttle", "('proxy', '192.0.2.1')") in keys
    assert compute_hmac("throttle", "('proxy', '192.0.2.1', 'alice')") in keys


def test_released_notice_cookie_is_displayed(snapshot_directory):
    headers = {"Cookie": KNOWN_ANSWER_VECTORS["notice_cookie"]}
    request = {"method": "GET", "url": f"{ISSUER}/sign-in", "headers": headers, "body": ""}

    with replay.open_server(snapshot_directory, INSTALLATION["now"]) as app:
        assert "FrozenNotice" in replay.send_request(app, request).text


def test_federated_login_uses_released_labels_and_keys(snapshot_directory):
    now = INSTALLATION["now"]
    with closing(MockIdentityProvider(lambda: now)) as provider:
        settings = {"issuer": ISSUER, "upstreams": [provider.build_settings()]}
        (snapshot_directory / "authz.toml").write_text(tomli_w.dumps(settings))
        with replay.open_server(snapshot_directory, now) as app:
            browser = FederatedBrowser(ISSUER, mounts={ISSUER: httpx2.WSGITransport(app)})
            page = browser.open_page(f"{ISSUER}/account")
            rows_before = replay.read_tables(snapshot_directory)
            provider_url = browser.submit_form(page, upstream="acme").location
            one_time_records = replay.read_tables(snapshot_directory)["tickets"]
            browser.open_page(browser.http.get(provider_url).headers["location"])

    query = dict(parse_qsl(urlsplit(provider_url).query))
    new_records = [row for row in one_time_records if row not in rows_before["tickets"]]
    (record,) = (row for row in new_records if row["kind"] == "upstream_trip")
    verifier = compute_hmac("upstream_verifier", record["id"] + query["state"])
    assert query["nonce"] == compute_hmac("upstream_nonce", record["id"] + query["state"])
    assert query["code_challenge"] == encode_base64url(hashlib.sha256(verifier.encode()).digest())
    rows_after = replay.read_tables(snapshot_directory)
    (identity,) = (row for row in rows_after["outsiders"] if row["issuer"] == provider.issuer)
    credential = json.loads(replay.decrypt_column(INSTALLATION, identity["credential"]))
    assert credential.keys() >= set(KNOWN_ANSWER_VECTORS["upstream_credential_keys"])
    (session,) = (
        row for row in rows_after["sessions"] if row["person_id"] == identity["person_id"]
    )
    assert session["method"] == "upstream:acme"


def test_guard_exchanges_released_messages_with_released_server():
    responses, sent_requests = replay.replay_guard_requests(
        INSTALLATION, EXCHANGES, GUARD_VECTORS["requests"]
    )

    assert_matches([*map(replay.describe_response, responses)], GUARD_VECTORS["responses"])
    expected = [
        {key: exchange[key] for key in exchange if key != "response"} for exchange in EXCHANGES
    ]
    assert_matches(
        [request for request in sent_requests if request["method"] == "POST"],
        [request for request in expected if request["method"] == "POST"],
    )
    # The number of polls depends on timing, so only the first request to each path is compared.
    for request in {exchange["path"]: exchange for exchange in reversed(expected)}.values():
        assert_contains(sent_requests, request, "request")


def test_guard_uses_released_redis_keys():
    request = GUARD_VECTORS["dpop_request"]

    keys = replay.collect_redis_keys(
        require_program("redis-server"), INSTALLATION, EXCHANGES, request
    )

    assert keys == GUARD_VECTORS["redis_keys"]


def test_guard_rejects_proof_in_released_replay_file(tmp_path, monkeypatch):
    vector = GUARD_VECTORS["replay_file"]
    file_path = tmp_path / vector["name"]
    file_path.touch(0o600)
    file_path.write_bytes(bytes(vector["offset"]) + bytes.fromhex(vector["hex"]))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    decisions = []

    (response,), _ = replay.replay_guard_requests(
        INSTALLATION, EXCHANGES, [GUARD_VECTORS["dpop_request"]], audit=decisions.append
    )

    assert response.status_code == 401
    assert [decision.reason for decision in decisions] == ["proof_replayed"]


def test_gateway_accepts_and_issues_released_session_and_task_ids(tmp_path):
    session_id, task_id = GUARD_VECTORS["gateway_session_id"], GUARD_VECTORS["gateway_task_id"]

    with replay.open_gateway(tmp_path, INSTALLATION, EXCHANGES) as post_message:
        response = post_message("tasks/get", {"taskId": task_id}, session_id)

    assert response.json()["result"] == {"taskId": task_id, "received": ["session-1", "task-1"]}
    assert response.headers["Mcp-Session-Id"] == session_id


def test_revocation_ids_match_test_vectors():
    for kind, expected in KNOWN_ANSWER_VECTORS["revocation_ids"].items():
        assert derive_revocation_id(kind, "example") == expected
    expected = KNOWN_ANSWER_VECTORS["client_and_subject_revocation_id"]
    assert derive_client_subject_revocation_id("c_example", "u_example") == expected


def test_client_fingerprints_match_test_vectors():
    vector = KNOWN_ANSWER_VECTORS["fingerprints"]
    arguments = vector["redirect_uris"], vector["auth_methods"]

    assert (
        compute_client_fingerprint(*arguments, PublicKeys(vector["jwks"]), None)
        == vector["with_jwks"]
    )
    assert (
        compute_client_fingerprint(*arguments, None, "https://a.example/jwks")
        == vector["with_jwks_uri"]
    )


@pytest.fixture(scope="module")
def struct_json_keys():
    """Return the JSON keys of every msgspec struct, regardless of its name and module."""
    key_sets = []
    for module in pkgutil.walk_packages(authz.__path__, "authz."):
        if not module.name.endswith("__main__"):
            key_sets += [
                set(value.__struct_encode_fields__)
                for value in vars(importlib.import_module(module.name)).values()
                if isinstance(value, type) and issubclass(value, msgspec.Struct)
            ]
    return key_sets


@pytest.mark.parametrize("released_name", KNOWN_ANSWER_VECTORS["json_keys"])
def test_struct_keeps_released_json_keys(released_name, struct_json_keys):
    """Check the optional JSON keys that no recorded row or message contains."""
    expected = set(KNOWN_ANSWER_VECTORS["json_keys"][released_name])

    assert any(expected <= keys for keys in struct_json_keys), expected


def test_labels_without_test_vector_remain_string_constants():
    constants = {
        node.value
        for file_path in Path(authz.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file_path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant)
    }

    assert {"approving_sign_in", "trips"} - constants == set()
