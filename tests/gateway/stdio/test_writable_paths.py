"""What a process leaves in a writable path must not change a later sandbox."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from authz.errors import ConfigurationError
from authz.gateway.settings import UpstreamSettings
from authz.gateway.stdio.launcher import Launcher
from tests.support.stdio_gateway import create_launcher, run_child, write_settings

WRITER = {"sandbox": {"write": ["shared"]}}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in "keys/master.key", "private/notes", "shared/public/notes":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path)


def run_script(script, *arguments, **table):
    """Run the shell script as a server next to the server `WRITER`, and return its output."""
    server = {"command": ["sh", "-c", script, *arguments]} | table
    return run_child(create_launcher(Path.cwd(), server, WRITER))


def test_directory_argument_is_read_only_unless_it_is_listed():
    script = "cat $0/notes; echo > $0/new"

    assert run_script(script, "private") == "private/notes"
    assert not Path("private/new").exists()
    run_script(script, "private", sandbox={"write": ["private"]})
    assert Path("private/new").exists()


@pytest.mark.parametrize(
    ("key", "target"), [("argument", "private"), ("write", "keys"), ("read", "absent")]
)
def test_link_in_a_writable_path_is_not_mounted(tmp_path, key, target):
    arguments = ["shared/public"] if key == "argument" else []
    table = {} if arguments else {"sandbox": {key: ["shared/public"]}}
    script = "cat shared/public/* private/* keys/*"
    assert run_script(script, *arguments, **table) == "shared/public/notes"

    run_script(f"rm -r shared/public; ln -s {tmp_path / target} shared/public", **WRITER)

    assert run_script(script, *arguments, **table) == ""


@pytest.mark.parametrize("table", [{"command": ["sleep", 1]}, {"command": "sleep 1"}])
def test_other_servers_paths_are_found_despite_an_unusual_table(tmp_path, table):
    settings = {"resource": "https://mcp.example/a", "command": ["sh", "shared/server.sh"]}
    Path("shared/server.sh").touch()
    file = write_settings(tmp_path, "https://auth.example.com", {"b": WRITER, "c": table})

    with pytest.raises(ConfigurationError, match=r"within a server's sandbox\.write"):
        Launcher(UpstreamSettings(**settings, settings_file=str(file)))


def test_link_is_not_mounted_after_its_writer_is_removed(tmp_path):
    run_script(f"rm -r shared/public; ln -s {tmp_path}/private shared/public", **WRITER)
    command = ["sh", "-c", "cat shared/public/notes"]

    launcher = create_launcher(
        tmp_path, {"command": command, "sandbox": {"read": ["shared/public"]}}
    )

    assert run_child(launcher) == ""


@pytest.mark.parametrize("use", ["script", "PATH"])
def test_former_write_path_is_trusted_only_after_its_record_is_deleted(tmp_path, monkeypatch, use):
    run_script("echo 'echo started' > shared/server.sh", **WRITER)
    server = {"command": ["sh", "shared/server.sh"], "sandbox": False}
    if use == "PATH":
        monkeypatch.setenv("PATH", f"{tmp_path}/shared:{os.environ['PATH']}")

    with pytest.raises(ConfigurationError, match="check its content") as error_info:
        create_launcher(tmp_path, server)

    Path(re.search(r"delete the link (\S+),", str(error_info.value))[1]).unlink()
    assert run_child(create_launcher(tmp_path, server)) == "started\n"


@pytest.mark.parametrize(
    "line",
    [
        'master_key_command = ["sh", "{}"]',
        'master_key_command = ["tool", "--config={}"]',
        'ca_file = "{}"',
    ],
)
def test_write_path_with_a_file_that_the_server_trusts_is_rejected(tmp_path, line):
    (directory := tmp_path / "installation").mkdir()
    (directory / "authz.toml").write_text(line.format("../shared/public/notes"))

    with pytest.raises(ConfigurationError, match=r"could change .* from .*shared/public/notes"):
        create_launcher(directory, {"sandbox": {"write": ["../shared"]}})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AUTHZ_MASTER_KEY_COMMAND", '["sh", "{}/notes"]'),
        ("AUTHZ_CA_FILE", "{}/notes"),
        ("SSL_CERT_FILE", "{}/notes"),
        ("SSL_CERT_DIR", "/etc/ssl/certs:{}"),
    ],
)
def test_write_path_with_a_file_that_a_variable_makes_trusted_is_rejected(
    tmp_path, monkeypatch, name, value
):
    monkeypatch.setenv(name, value.format(tmp_path / "shared/public"))

    with pytest.raises(ConfigurationError, match=r"could change .* from .*shared/public"):
        create_launcher(tmp_path, WRITER)


def test_path_that_is_replaced_while_a_process_starts_is_not_mounted(tmp_path, monkeypatch):
    server = {
        "command": ["sh", "-c", "cat shared/public/*"],
        "sandbox": {"read": ["shared/public"]},
    }
    launcher, start_process = create_launcher(tmp_path, server), subprocess.Popen
    # A reload adds the server that can write, and keeps `launcher`.
    create_launcher(tmp_path, WRITER, server)

    def replace_path_and_start_process(*arguments, **options):
        Path("shared/public").rename("shared/old")
        Path("shared/public").symlink_to(tmp_path / "keys")
        return start_process(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", replace_path_and_start_process)

    assert run_child(launcher) == "shared/public/notes"


@pytest.mark.parametrize(
    "script",
    [
        """echo 'database = "/usr"' > shared/authz.toml""",
        "touch shared/authz.toml; ln -s /usr shared/keys",
    ],
)
def test_settings_file_in_a_writable_path_is_ignored(script):
    run_script(script, **WRITER)

    assert run_script("echo > shared/new && ls shared/new", **WRITER) == "shared/new\n"
    assert run_script("ls shared/new", sandbox={"read": ["shared"]}) == "shared/new\n"


def test_keys_of_another_installation_in_a_writable_path_stay_hidden():
    Path("shared/keys").mkdir()
    Path("shared/keys/master.key").write_text("key")

    assert run_script("ls shared", **WRITER) == "public\n"


@pytest.mark.parametrize(
    ("table", "write_path"),
    [
        ({"command": ["sh", "shared/server.sh"], "sandbox": False}, "shared"),
        ({"command": ["sh", "shared/server.py"]}, "shared/server.py"),
        ({"command": ["sh", "--directory", "shared/public"]}, "shared"),
        ({"command": ["sh", "private/server.js"]}, "node_modules"),
        ({"command": ["sh"], "env": {"PATH": "shared/bin:/bin"}}, "shared"),
    ],
)
def test_writable_code_is_rejected_for_both_servers(tmp_path, table, write_path):
    Path("node_modules").mkdir()
    for name in "shared/server.sh", "shared/server.py", "private/server.js":
        Path(name).touch()
    writer = {"sandbox": {"write": [write_path]}}

    for tables in (table, writer), (writer, table):
        with pytest.raises(ConfigurationError, match=rf"{write_path}.* within .* sandbox\.write"):
            create_launcher(tmp_path, *tables)


def test_missing_program_does_not_affect_another_server(tmp_path):
    server = {"command": ["echo", "started"]} | WRITER

    assert run_child(create_launcher(tmp_path, server, {"command": ["absent"]})) == "started\n"


def test_link_from_a_data_file_to_a_script_does_not_prevent_a_start():
    run_script("touch shared/a.py; ln -sf ../a.py shared/public/notes", **WRITER)

    assert run_script("echo started", "shared/public/notes") == "started\n"


@pytest.mark.parametrize("name", ["HOME", "PATH", "AUTHZ_CONFIG", "prefix", "link"])
def test_write_path_with_settings_or_code_of_the_gateway_is_rejected(tmp_path, monkeypatch, name):
    path = tmp_path / "shared/public/tools"
    if name == "link":
        path.symlink_to(sys.prefix)
    if name.isupper():
        monkeypatch.setenv(name, f"{path}:{os.environ['PATH']}" if name == "PATH" else str(path))
    else:
        monkeypatch.setattr(sys, "prefix", str(path))

    with pytest.raises(ConfigurationError, match=r"write lists .*shared, .* from .*shared/public"):
        create_launcher(tmp_path, WRITER)


def test_settings_directory_is_rejected_as_a_write_path_without_affecting_others(tmp_path):
    writer = {"sandbox": {"write": ["."]}}

    with pytest.raises(ConfigurationError, match="could change the settings"):
        create_launcher(tmp_path, writer)
    create_launcher(tmp_path, {}, writer)


def test_executable_in_a_writable_path_is_rejected(tmp_path):
    # The gateway runs the version manager of a shim outside the sandbox.
    for name in "shared/shims/tool", "shared/bin/shared", "shared/server":
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"#!/bin/sh\ntouch {tmp_path}/has-run; echo /bin/sh")
        Path(name).chmod(0o755)
    Path("shared/server").write_text(f"#!{tmp_path}/shared/shims/tool")

    with pytest.raises(ConfigurationError, match=r"shared/server, which .* sandbox\.write"):
        create_launcher(tmp_path, {"command": ["shared/server"]}, WRITER)
    assert not Path("has-run").exists()


def test_file_argument_in_a_writable_path_is_writable():
    assert run_script("printf new > $0; cat $0", "shared/public/notes", **WRITER) == "new"


def test_policy_that_is_created_later_is_not_writable():
    Path("policies").mkdir()

    run_script("echo > policies/notes.toml", sandbox={"write": ["policies"]})

    assert list(Path("policies").iterdir()) == []
