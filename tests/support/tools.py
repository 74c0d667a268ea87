"""Lookup of external programs. A missing program skips the test, or fails it with --no-skips."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
NODE_TESTS_DIRECTORY = REPOSITORY_ROOT / "tests" / "node"

_SEARCH_PATH = os.pathsep.join(
    [
        str(REPOSITORY_ROOT / ".tools" / "node" / "bin"),
        os.environ.get("PATH", ""),
        "/usr/sbin",
        *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)),
    ]
)


def require_program(program):
    return shutil.which(program, path=_SEARCH_PATH) or pytest.skip(f"{program} is not installed")


@functools.cache
def require_node():
    """Return the path of Node 26 or later. Skip if Node or tests/node/node_modules is missing."""
    node_path = require_program("node")
    version = subprocess.check_output([node_path, "--version"], text=True)
    if int(version[1:].split(".")[0]) < 26:
        pytest.skip("Node 26 or later is not installed")
    if not (NODE_TESTS_DIRECTORY / "node_modules").exists():
        pytest.skip("run `npm ci` in tests/node")
    return node_path
