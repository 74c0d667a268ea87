"""Startup rejects an incompatible database or master key, reports the fix and changes neither."""

from contextlib import chdir

import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from sqlalchemy import text

from authz.cli import main
from authz.errors import ConflictError
from authz.server.container import open_container
from authz.server.keys.master import generate_master_key
from authz.server.settings import load_settings
from authz.server.store.tables import installation
from tests.support.users import list_audit_events


def get_startup_error(auth_server):
    result = auth_server.invoke_cli("keys", "list")
    assert result.exit_code == 1
    return result.stderr


def test_database_with_newer_schema_is_rejected(auth_server):
    auth_server.container.db.run_transaction(
        lambda conn: conn.execute(text("UPDATE alembic_version SET version_num='9'"))
    )

    assert "Upgrade authz" in get_startup_error(auth_server)


@pytest.mark.sqlite_only
def test_database_of_other_issuer_is_rejected(auth_server):
    result = auth_server.invoke_cli("keys", "list", env={"AUTHZ_ISSUER": "https://other.example"})

    assert result.exit_code == 1
    assert "authz migrate --new-issuer" in result.stderr


@pytest.mark.sqlite_only
def test_missing_or_invalid_master_key_is_never_replaced(auth_server):
    key_file = auth_server.directory / "keys" / "master.key"
    correct_key = key_file.read_text()

    key_file.unlink()
    assert "is missing" in get_startup_error(auth_server)
    assert auth_server.invoke_cli("keys", "rotate-master").exit_code == 1
    auth_server.run_cli("init")
    assert not key_file.exists()

    key_file.write_text(generate_master_key())
    assert "is not the key" in get_startup_error(auth_server)
    key_file.write_text("hunter2")
    assert "does not contain a valid master key" in get_startup_error(auth_server)
    key_file.write_bytes(b"\xef\xbb\xbf" + correct_key.encode() + b" \r\n\r\n")
    assert auth_server.run_cli("keys", "list", "--json")
    assert auth_server.run_cli("keys", "list", env={"AUTHZ_MASTER_KEY": f'"{correct_key}"'})


def test_key_commands_without_settings_file_create_no_installation(tmp_path):
    with chdir(tmp_path):
        for command in ["rotate"], ["rotate-master"], ["revoke", "88ade86d5784eb94"]:
            assert (
                "authz.toml does not exist in"
                in CliRunner().invoke(main, ["keys", *command]).stderr
            )

    assert list(tmp_path.iterdir()) == []


def test_master_key_is_generated_only_for_sqlite(make_auth_server, database_backend):
    auth_server = make_auth_server()
    key_file = auth_server.directory / "keys" / "master.key"
    key_file.unlink()

    result = auth_server.invoke_cli("migrate")

    if database_backend == "sqlite":
        assert (result.exit_code, key_file.stat().st_mode & 0o777) == (0, 0o600)
    else:
        assert (result.exit_code, key_file.exists()) == (1, False)
        assert "authz keys new-master" in result.stderr


@pytest.mark.sqlite_only
def test_non_database_file_is_reported_and_not_modified(make_auth_server):
    auth_server = make_auth_server(database="notes.txt")
    (auth_server.directory / "notes.txt").write_text("Plain text. " * 100)

    assert "not a database" in get_startup_error(auth_server)
    assert (auth_server.directory / "notes.txt").read_text() == "Plain text. " * 100


def test_reopening_database_creates_no_new_keys(auth_server):
    open_container(load_settings(auth_server.config_path, {})).db.close()

    assert len(list_audit_events(auth_server, "key.created")) == 1


@pytest.mark.sqlite_only
def test_running_process_rejects_database_with_changed_issuer(make_auth_server):
    container = make_auth_server().container
    changed_installation = replace(
        container.db.run_query(installation.get_installation), issuer="https://other.example"
    )

    with pytest.raises(ConflictError, match="another installation"):
        container.secret_store.require_same_installation(changed_installation)
