"""The `make` targets that README.md documents."""

import sys
from pathlib import Path

import pytest

from tests.support.processes import Process, wait_until
from tests.support.tools import REPOSITORY_ROOT, require_program


def build_make_command(target):
    """Return the README's command for `target`, using the current Python environment."""
    assert f"make {target} " in (REPOSITORY_ROOT / "README.md").read_text()
    return require_program("make"), target, f"BIN={Path(sys.executable).parent}", "READY="


@pytest.mark.sqlite_only
def test_make_run_starts_server(make_auth_server):
    auth_server = make_auth_server()

    with Process(
        *build_make_command("run"),
        port=auth_server.port,
        cwd=REPOSITORY_ROOT,
        env={"AUTHZ_CONFIG": str(auth_server.config_path)},
    ):
        assert auth_server.metadata["issuer"] == auth_server.issuer


@pytest.mark.parametrize("arguments", ["", "--gateway"])
def test_make_demo_prints_steps_from_challenge_to_revocation(arguments):
    with Process(
        *build_make_command("demo"), f"ARGS={arguments}", cwd=REPOSITORY_ROOT
    ) as demo_process:
        wait_until(lambda: demo_process.popen.poll() is not None, 120)

        assert demo_process.popen.returncode == 0, demo_process.output
        search_index = 0
        for expected_text in (
            "401 Bearer resource_metadata=",
            "fetches the client's document from https://",
            "signs in",
            "returns a code, with iss=http://127.0.0.1:",
            "alice with notes:read",
            "notes:write",
            "Buy milk",
            "401 for the same token",
        ):
            search_index = demo_process.output.index(expected_text, search_index)
