"""The modules that the CLI imports at startup."""

import subprocess
import sys

import pytest

LIST_COMMANDS_SCRIPT = """
import sys
from authz.cli import main

for command in "grants list", "clients list", "users list", "audit":
    main(command.split(), standalone_mode=False)
print(*sys.modules)
"""


@pytest.mark.sqlite_only
def test_list_commands_do_not_import_server_only_libraries(auth_server):
    output = subprocess.check_output(
        [sys.executable, "-c", LIST_COMMANDS_SCRIPT], cwd=auth_server.directory, text=True
    )
    imported_modules = set(output.splitlines()[-1].split())

    assert "alice" in output
    assert "authz.cli.audit" in imported_modules
    assert not imported_modules & {
        "alembic",
        "argon2",
        "authlib",
        "flask",
        "httpcore2",
        "httpx2",
        "joserfc",
    }
