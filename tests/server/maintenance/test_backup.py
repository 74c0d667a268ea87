"""`authz backup` and `authz restore`."""

import gzip
import json
import shutil
import subprocess
import threading

import pytest
from sqlalchemy import text

from authz.server.maintenance.backup import write_backup
from authz.server.store import dump
from authz.server.store.schema import load_table_metadata
from authz.server.store.tables import installation
from tests.support.assertions import IDP_ISSUER, WORKLOAD_ISSUER, AssertionIssuer, send_assertion
from tests.support.browser import PASSWORD
from tests.support.clients import ClientKey, create_machine_client, request_machine_token
from tests.support.commands import AUTHZ_COMMAND
from tests.support.databases import read_all_rows
from tests.support.mfa import AuthenticatorApp
from tests.support.oauth import is_token_active, read_revocation_feed
from tests.support.processes import build_clean_environment
from tests.support.users import add_user, is_logged_in, list_audit_events


@pytest.fixture
def backup_path(tmp_path):
    return tmp_path / "authz.backup"


def make_replacement_server(make_auth_server, auth_server):
    """Return an empty installation with the issuer and master key of `auth_server`."""
    replacement_server = make_auth_server(issuer=auth_server.issuer)
    shutil.copy(
        auth_server.directory / "keys" / "master.key", replacement_server.directory / "keys"
    )
    return replacement_server


@pytest.mark.sqlite_only
def test_backup_has_mode_0600_and_contains_master_key_id_but_not_master_key(
    auth_server, backup_path
):
    master_key = (auth_server.directory / "keys" / "master.key").read_text()

    report = auth_server.run_cli("backup", backup_path, "--json")

    backup_content = gzip.decompress(backup_path.read_bytes()).decode()
    assert backup_path.stat().st_mode & 0o777 == 0o600
    assert master_key not in backup_content
    assert "PRIVATE KEY" not in backup_content
    assert json.loads(backup_content.splitlines()[0])["master_ids"] == report["master_keys"]
    assert [file.name for file in backup_path.parent.glob(".*")] == []


def test_restore_invalidates_tokens_sessions_setup_links_and_signing_keys(
    auth_server, client, backup_path
):
    machine_client, tokens = create_machine_client(auth_server), client.obtain_tokens()
    setup_link = auth_server.run_cli("users", "add", "bob").split("http")[-1].split()[0]
    old_key_ids = {key["id"] for key in auth_server.run_cli("keys", "list", "--json")}
    auth_server.run_cli("backup", backup_path)
    client.revoke_token(tokens["refresh_token"])

    report = auth_server.run_cli("restore", backup_path, "--overwrite", "--json")

    assert client.refresh_tokens(tokens).error == "invalid_grant"
    assert not is_token_active(auth_server, tokens["access_token"])
    assert not is_logged_in(client.get_browser(), auth_server)
    assert not client.get_browser("bob").open_page(f"http{setup_link}").find_form("password")
    assert old_key_ids.isdisjoint(
        key["id"] for key in auth_server.run_cli("keys", "list", "--json")
    )
    assert [user["username"] for user in report["people"]] == ["alice", "bob"]
    assert [summary["id"] for summary in report["clients"]] == [machine_client.id]
    assert is_token_active(auth_server, client.obtain_tokens()["access_token"])
    assert is_token_active(auth_server, request_machine_token(machine_client)["access_token"])
    assert list_audit_events(auth_server, "backup.restored")


def test_restore_reapplies_post_backup_revocations_from_replaced_database(auth_server, backup_path):
    def restore_backup():
        report = auth_server.run_cli("restore", backup_path, "--overwrite", "--json")
        assert [user["username"] for user in report["people"]] == ["alice", "promoted"]
        assert [summary["id"] for summary in report["clients"]] == [unchanged_client.id]
        return {entry["name"] or entry["id"]: entry["since"] for entry in report["withheld"]}

    for name in "disabled", "removed", "reset", "demoted", "ungrouped", "promoted":
        add_user(auth_server, name, groups=["editors"], admin=True)
    auth_server.run_cli("users", "disable", "alice")
    auth_server.run_cli("users", "enable", "alice")
    unchanged_client, *machine_clients = (
        create_machine_client(auth_server, "--name", name) for name in "abcd"
    )
    unknown_client_id = "https://unknown.example/client.json"
    auth_server.run_cli("backup", backup_path)
    for command, name in ("disable", "disabled"), ("remove", "removed"), ("reset", "reset"):
        auth_server.run_cli("users", command, name)
    auth_server.run_cli("users", "update", "demoted", "--no-admin")
    auth_server.run_cli("users", "update", "ungrouped", "--remove-group", "editors")
    auth_server.run_cli("users", "update", "promoted", "--add-group", "finance")
    for command, machine_client in zip(
        ("block", "remove", "rotate-secret"), machine_clients, strict=True
    ):
        auth_server.run_cli("clients", command, machine_client.id)
    auth_server.run_cli("clients", "block", unknown_client_id)
    auth_server.run_cli("users", "disable", add_user(auth_server, "newer").username)
    auth_server.run_cli("clients", "block", create_machine_client(auth_server).id)

    events_by_disabled_name = restore_backup()

    assert events_by_disabled_name == {
        "disabled": "person.disabled",
        "removed": "person.removed",
        "reset": "person.reset",
        "demoted": "person.updated",
        "ungrouped": "person.updated",
        "b": "client.blocked",
        "c": "client.removed",
        "d": "client.secret_rotated",
        unknown_client_id: "client.blocked",
    }
    assert [request_machine_token(machine_client).error for machine_client in machine_clients] == [
        "invalid_client"
    ] * 3
    assert restore_backup().keys() == events_by_disabled_name.keys()


def test_tokens_issued_after_restore_do_not_reuse_published_revocation_ids(
    auth_server, client, backup_path
):
    machine_client = create_machine_client(auth_server)
    auth_server.run_cli("backup", backup_path)
    auth_server.run_cli("grants", "revoke", "--user", "alice")
    auth_server.run_cli("grants", "revoke", "--client", machine_client.id)
    published_ids = read_revocation_feed(auth_server)["revoked"].keys()
    cache_revision = auth_server.container.db.run_transaction(
        installation.increment_counter, "changes", 100
    )

    auth_server.run_cli("restore", backup_path, "--overwrite")

    assert auth_server.container.db.run_query(installation.get_counter, "changes") > cache_revision
    revocation_ids = [
        *client.obtain_tokens().claims["marks"],
        *request_machine_token(machine_client).claims["marks"],
    ]
    assert len(set(revocation_ids)) == 3
    assert len(published_ids) == 2
    assert published_ids.isdisjoint(revocation_ids)


@pytest.mark.sqlite_only
def test_restore_does_not_allow_reuse_of_recovery_code_or_client_assertion(
    make_auth_server, auth_server, client, backup_path
):
    def can_log_in_with_code(code):
        browser = client.get_browser(code)
        browser.http.cookies.clear()
        browser.submit_form(browser.log_in_user(auth_server.issuer, "alice", PASSWORD), code=code)
        return is_logged_in(browser, auth_server)

    key = ClientKey()
    signing_client = create_machine_client(
        auth_server, "--jwks", key.write_jwks(auth_server.directory)
    )
    pre_backup_assertion = key.build_assertion_parameters(signing_client)
    post_backup_assertion = key.build_assertion_parameters(signing_client)
    client.obtain_tokens()
    code = AuthenticatorApp(auth_server, client.get_browser()).recovery_codes[0]
    assert request_machine_token(signing_client, **pre_backup_assertion).status == 200
    auth_server.run_cli("backup", backup_path)
    assert request_machine_token(signing_client, **post_backup_assertion).status == 200
    assert can_log_in_with_code(code)

    auth_server.run_cli("restore", backup_path, "--overwrite")

    assert not can_log_in_with_code(code)
    assert {
        request_machine_token(signing_client, **parameters).error
        for parameters in (pre_backup_assertion, post_backup_assertion)
    } == {"invalid_client"}
    assert (
        request_machine_token(
            signing_client, **key.build_assertion_parameters(signing_client)
        ).status
        == 200
    )
    replacement_server = make_replacement_server(make_auth_server, auth_server)
    replacement_server.run_cli("restore", backup_path, "--yes")
    kinds = sorted(row["kind"] for row in read_all_rows(replacement_server.container.db)["tickets"])
    assert kinds == ["client_assertion", "void_assertions"]
    auth_server.update_settings(
        database=replacement_server.container.settings.database.get_secret_value()
    )
    pre_restore_assertion = key.build_assertion_parameters(
        signing_client, iat=int(auth_server.clock()) - 60
    )
    assert (
        "was restored"
        in request_machine_token(signing_client, **pre_restore_assertion)["error_description"]
    )


def test_revoked_assertion_stays_invalid_after_restore(make_auth_server, auth_server, backup_path):
    workload_issuer = AssertionIssuer(auth_server, WORKLOAD_ISSUER)
    enterprise_issuer = AssertionIssuer(auth_server, IDP_ISSUER)
    issuers = [
        workload_issuer.build_settings("workload"),
        enterprise_issuer.build_settings("enterprise"),
    ]
    auth_server.update_settings(trusted_issuers=issuers)
    agent_client, issued_at = create_machine_client(auth_server), int(auth_server.clock()) - 5
    auth_server.run_cli("backup", backup_path)
    old_assertions = [
        workload_issuer.sign_assertion(iat=issued_at),
        workload_issuer.sign_assertion(iat=None),
        enterprise_issuer.sign_id_jag(agent_client, iat=issued_at),
    ]
    future_dated_assertion = workload_issuer.sign_assertion(iat=issued_at + 60)
    for assertion in *old_assertions, future_dated_assertion:
        auth_server.run_cli(
            "grants", "revoke", send_assertion(agent_client, assertion).claims["grant_id"]
        )

    auth_server.run_cli("restore", backup_path, "--overwrite")

    assert {
        send_assertion(agent_client, assertion).error
        for assertion in [*old_assertions, future_dated_assertion]
    } == {"invalid_grant"}
    assert send_assertion(agent_client, workload_issuer.sign_assertion()).status == 200
    replacement_server = make_replacement_server(make_auth_server, auth_server)
    replacement_server.run_cli("restore", backup_path, "--yes")
    auth_server.update_settings(
        database=replacement_server.container.settings.database.get_secret_value()
    )
    assert {send_assertion(agent_client, assertion).error for assertion in old_assertions} == {
        "invalid_grant"
    }
    assert send_assertion(agent_client, enterprise_issuer.sign_id_jag(agent_client)).status == 200


@pytest.mark.sqlite_only
def test_restore_clears_or_preserves_every_table(auth_server, backup_path):
    """A new table must be cleared by a restore, or be listed in `preserved_tables`."""
    preserved_tables = {
        "people",
        "passwords",
        "authenticators",
        "passkeys",
        "outsiders",
        "clients",
        "client_uses",
        "connection_clients",
        "connection_credentials",
        "audit",
    }
    preserved_tables |= {"scim_resources", "scim_emails", "scim_members", "scim_pending_users"}
    preserved_tables |= {"installation", "counters", "revocations"}
    preserved_tables |= {name for name in load_table_metadata().tables if "activity_" in name}
    auth_server.run_cli("backup", backup_path)

    deleted_counts = auth_server.run_cli("restore", backup_path, "--overwrite", "--json")["ended"]

    assert load_table_metadata().tables.keys() - deleted_counts.keys() == preserved_tables | {
        "signing_keys"
    }


@pytest.mark.sqlite_only
def test_restore_does_not_replace_database_with_running_replica_or_newer_schema(
    auth_server, backup_path
):
    auth_server.run_cli("backup", backup_path)
    auth_server.container.replica_registry.send_heartbeat()
    assert "still running" in auth_server.invoke_cli("restore", backup_path, "--overwrite").stderr

    auth_server.container.replica_registry.deregister_replica()
    auth_server.container.db.run_transaction(
        lambda conn: conn.execute(text("UPDATE alembic_version SET version_num='9'"))
    )
    assert (
        "into an empty database"
        in auth_server.invoke_cli("restore", backup_path, "--overwrite").stderr
    )


@pytest.mark.sqlite_only
def test_worker_is_not_ready_after_restore_of_other_installation_with_same_issuer(
    make_auth_server, auth_server, backup_path
):
    replacement_server = make_replacement_server(make_auth_server, auth_server)
    replacement_server.run_cli("migrate")
    replacement_server.run_cli("backup", backup_path)

    auth_server.run_cli("restore", backup_path, "--overwrite", "--yes")

    assert auth_server.http.get(f"{auth_server.issuer}/readyz").status_code == 503


def test_restore_with_keep_grants_preserves_every_row(
    make_auth_server, auth_server, client, backup_path
):
    client.obtain_tokens()
    create_machine_client(auth_server)
    auth_server.run_cli("backup", backup_path)
    replacement_server = make_replacement_server(make_auth_server, auth_server)

    assert "alice" in replacement_server.run_cli("restore", backup_path, "--keep-grants")

    original_rows, restored_rows = (
        read_all_rows(auth_server.container.db),
        read_all_rows(replacement_server.container.db),
    )
    assert restored_rows.pop("audit")[:-1] == original_rows.pop("audit")
    assert restored_rows | {"counters": []} == original_rows | {"counters": []}


@pytest.mark.sqlite_only
def test_backup_redirected_to_file_has_mode_0600(auth_server, backup_path):
    backup_path.touch()
    backup_path.chmod(0o644)

    with backup_path.open("wb") as stream:
        write_backup(auth_server.container.settings, stream, auth_server.clock)

    assert backup_path.stat().st_mode & 0o777 == 0o600


@pytest.mark.sqlite_only
def test_backup_to_stdout_is_restorable(make_auth_server, auth_server, backup_path):
    result = auth_server.invoke_cli("backup", "-")
    backup_path.write_bytes(result.stdout_bytes)

    assert "master key mk_" in result.stderr
    assert "alice" in make_replacement_server(make_auth_server, auth_server).run_cli(
        "restore", backup_path, "--yes"
    )


@pytest.mark.sqlite_only
def test_backup_to_redirected_stdout_has_mode_0600(auth_server, backup_path):
    with backup_path.open("wb") as output_file:
        backup_path.chmod(0o644)
        subprocess.run(
            [*AUTHZ_COMMAND, "backup", "-"],
            cwd=auth_server.directory,
            env=build_clean_environment(),
            stdout=output_file,
            check=True,
        )

    assert backup_path.stat().st_mode & 0o777 == 0o600
    assert gzip.decompress(backup_path.read_bytes())


def test_backup_snapshot_excludes_concurrent_writes(auth_server):
    with auth_server.container.db.open_snapshot() as conn:
        batches = dump.dump_rows(conn)
        first_batch = next(batches)
        writer = threading.Thread(target=add_user, args=(auth_server, "bob"))
        writer.start()
        writer.join()
        assert "bob" not in repr([first_batch, *batches])
    assert "bob" in repr(read_all_rows(auth_server.container.db))


@pytest.mark.sqlite_only
def test_backup_and_restore_require_overwrite_and_never_replace_other_files(
    auth_server, backup_path
):
    auth_server.run_cli("backup", backup_path)
    add_user(auth_server, "bob")
    original_backup, original_rows = (
        backup_path.read_bytes(),
        read_all_rows(auth_server.container.db),
    )

    assert "--overwrite" in auth_server.invoke_cli("restore", backup_path).stderr
    assert "--overwrite" in auth_server.invoke_cli("backup", backup_path).stderr
    assert (
        "not a backup"
        in auth_server.invoke_cli("backup", auth_server.config_path, "--overwrite").stderr
    )

    assert (backup_path.read_bytes(), read_all_rows(auth_server.container.db)) == (
        original_backup,
        original_rows,
    )
    auth_server.run_cli("backup", backup_path, "--overwrite")
    assert backup_path.read_bytes() != original_backup


def test_restore_of_invalid_backup_does_not_change_database(auth_server, backup_path):
    auth_server.run_cli("backup", backup_path)
    valid_backup, original_rows = backup_path.read_bytes(), read_all_rows(auth_server.container.db)
    backup_content = gzip.decompress(valid_backup)
    invalid_backups = [
        (b"", "not a backup"),
        (b"SQLite format 3\0", "not a backup"),
        (valid_backup[:-4], "corrupt or truncated"),
        (valid_backup[:-8] + bytes(8), "corrupt or truncated"),
        (gzip.compress(backup_content.rpartition(b'{"type":"end"')[0]), "corrupt or truncated"),
        (
            gzip.compress(backup_content.replace(b'"table":"people"', b'"table":"unknown"')),
            "do not match schema version",
        ),
        (gzip.compress(backup_content.replace(b'"schema":"0', b'"schema":"9')), "newer release"),
        (gzip.compress(backup_content.replace(b"127.0.0.1", b"localhost", 1)), "--new-issuer"),
    ]
    for content, expected_error in invalid_backups:
        backup_path.write_bytes(content)
        result = auth_server.invoke_cli("restore", backup_path, "--overwrite")
        assert result.exit_code == 1
        assert expected_error in result.stderr
    assert read_all_rows(auth_server.container.db) == original_rows


@pytest.mark.sqlite_only
def test_restore_reports_id_of_missing_master_key(make_auth_server, auth_server, backup_path):
    (master_key_id,) = auth_server.run_cli("backup", backup_path, "--json")["master_keys"]
    replacement_server = make_auth_server(issuer=auth_server.issuer)

    assert master_key_id in replacement_server.invoke_cli("restore", backup_path).stderr
    assert not (replacement_server.directory / "data").exists()


@pytest.mark.sqlite_only
def test_backup_made_before_master_key_rotation_is_restored_under_new_key(
    auth_server, client, backup_path
):
    auth_server.run_cli("backup", backup_path)
    auth_server.run_cli("keys", "rotate-master")

    auth_server.run_cli("restore", backup_path, "--overwrite")

    key_path = auth_server.directory / "keys" / "master.key"
    key_path.write_text(key_path.read_text().split()[0])
    auth_server.restart()
    assert client.obtain_tokens()


def test_backup_does_not_create_missing_database(make_auth_server, backup_path):
    auth_server = make_auth_server()

    assert "No authz database exists" in auth_server.invoke_cli("backup", backup_path).stderr
    assert not backup_path.exists()
    assert not (auth_server.directory / "data").exists()


@pytest.mark.sqlite_only
def test_backup_and_restore_report_nonexistent_paths(auth_server, backup_path):
    assert "Cannot write" in auth_server.invoke_cli("backup", backup_path / "inside").stderr
    assert "Cannot read" in auth_server.invoke_cli("restore", backup_path).stderr
