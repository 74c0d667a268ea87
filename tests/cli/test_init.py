"""`authz init`, and how commands locate the settings file."""

import stat
import subprocess

import pytest
from click.testing import CliRunner

from authz.cli import main
from authz.server.settings import load_settings
from tests.support.tools import require_program


@pytest.fixture
def invoke_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **env: CliRunner().invoke(
        main, arguments, env=env, catch_exceptions=False
    )


def test_init_writes_valid_settings_and_owner_only_master_key(invoke_cli, tmp_path):
    result = invoke_cli(
        "init", "--issuer", "https://auth.example/a", "--resource", "https://n.example/mcp"
    )

    settings = load_settings(tmp_path / "authz.toml", {})
    assert result.exit_code == 0
    assert (settings.issuer, settings.resources[0].url) == (
        "https://auth.example/a",
        "https://n.example/mcp",
    )
    assert stat.S_IMODE((tmp_path / "keys" / "master.key").stat().st_mode) == 0o600
    assert {path.name for path in tmp_path.iterdir()} == {"authz.toml", "keys", "metadata", "data"}


@pytest.mark.parametrize("has_manual_config", [False, True])
def test_gitignore_excludes_master_key_and_database(invoke_cli, tmp_path, has_manual_config):
    for directory in "keys", "data":
        (tmp_path / directory).mkdir()
    (tmp_path / "keys/.gitignore").write_text("*.pem")
    (tmp_path / "keys/existing.pem").touch()
    if has_manual_config:
        (tmp_path / "authz.toml").write_text('[[resources]]\nurl = "https://mcp.example/mcp"')
        invoke_cli("migrate")
    else:
        invoke_cli("init")
    invoke_cli("grants", "list")

    for command in ["init"], ["add", "."], ["ls-files"]:
        git_output = subprocess.run(
            [require_program("git"), *command], capture_output=True, check=True
        ).stdout

    assert git_output.split() == [b"authz.toml", b"data/.gitignore", b"keys/.gitignore"]


def test_init_does_not_overwrite_existing_files(invoke_cli, tmp_path):
    invoke_cli("init")
    original_files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    assert invoke_cli("init").exit_code == 0
    result = invoke_cli("init", "--issuer", "https://other.example")

    assert (result.exit_code, "already exists. Edit it" in result.stderr) == (1, True)
    assert {
        path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    } == original_files


def test_init_does_not_regenerate_missing_master_key(invoke_cli, tmp_path):
    invoke_cli("init")
    invoke_cli("grants", "list")
    (tmp_path / "keys" / "master.key").unlink()

    invoke_cli("init")

    assert not (tmp_path / "keys" / "master.key").exists()
    assert "Restore that file" in invoke_cli("grants", "list").stderr


def test_init_with_invalid_issuer_creates_no_files(invoke_cli, tmp_path):
    result = invoke_cli("init", "--issuer", "http://auth.example")

    assert (result.exit_code, "--issuer must start with https://" in result.stderr) == (1, True)
    assert not list(tmp_path.iterdir())


def test_config_path_is_read_from_any_option_position_or_environment(invoke_cli, tmp_path):
    invoke_cli("init", "--config", "custom/my.toml")

    for result in (
        invoke_cli("--config", "custom/my.toml", "grants", "list", "--json"),
        invoke_cli("grants", "list", "--json", "--config", "custom/my.toml"),
        invoke_cli("grants", "list", "--json", AUTHZ_CONFIG="custom/my.toml"),
    ):
        assert (result.exit_code, result.stdout) == (0, "[]\n")
    assert [path.name for path in tmp_path.iterdir()] == ["custom"]


def test_usage_error_exits_with_status_2(invoke_cli):
    for arguments in ["unknown"], ["grants", "revoke"], ["grants", "revoke", "g", "--user", "a"]:
        assert invoke_cli(*arguments).exit_code == 2


def test_command_without_settings_file_fails_and_creates_no_files(invoke_cli, tmp_path):
    for command in "grants list", "clients block https://app.example/c", "keys rotate", "migrate":
        result = invoke_cli(*command.split())

        assert (result.exit_code, result.stdout) == (1, ""), command
        assert f"authz.toml does not exist in {tmp_path}" in result.stderr
    assert not list(tmp_path.iterdir())


def test_users_add_in_empty_directory_creates_database_and_prints_notice(invoke_cli):
    assert "Creating a database at" in invoke_cli("users", "add", "alice").stderr
    assert "alice" in invoke_cli("users", "list").stdout


def test_init_enables_loopback_registration(invoke_cli, tmp_path):
    invoke_cli("init")

    assert load_settings(tmp_path / "authz.toml", {}).clients.dynamic_registration == "loopback"


def test_duplicate_clients_table_is_reported_with_fix(invoke_cli, tmp_path):
    invoke_cli("init")
    with (tmp_path / "authz.toml").open("a") as stream:
        stream.write('[clients]\ntrust = "registered"\n')

    assert "Move the keys into the existing table" in invoke_cli("users", "list").stderr
