"""Real clients with their default options, against the quick start's unmodified settings.

No client receives a client ID or a metadata URL. Only ports differ from the defaults, so that
tests can run in parallel.
"""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.browser import PASSWORD, Browser
from tests.support.processes import (
    Process,
    allocate_port,
    build_clean_environment,
    is_listening,
    wait_until,
)
from tests.support.tools import NODE_TESTS_DIRECTORY, REPOSITORY_ROOT, require_node

AUTHZ_EXECUTABLE = Path(sys.executable).with_name("authz")
INSPECTOR_EXECUTABLE = NODE_TESTS_DIRECTORY / "node_modules" / ".bin" / "mcp-inspector"
CLIENT_TIMEOUT_SECONDS = 60
EXPECTED_TOOL_RESULT = "Hello, alice."

# The rename is atomic, so the test never reads a partial URL.
BROWSER_SCRIPT = """#!/bin/sh
printf %s "$1" > "$HOME/authorization_url.tmp"
mv "$HOME/authorization_url.tmp" "$HOME/authorization_url"
"""

FASTMCP_SCRIPT = """
import asyncio, sys
from fastmcp import Client

async def call_tool():
    async with Client(sys.argv[1], auth="oauth") as client:
        print((await client.call_tool("hello")).content[0].text)

asyncio.run(call_tool())
"""


@dataclass(frozen=True)
class Deployment:
    issuer: str
    mcp_url: str


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Follow the quick start in an empty directory, on free ports."""
    directory = tmp_path_factory.mktemp("quick_start")
    authz_port, mcp_port = allocate_port(), allocate_port()

    def start_authz_server():
        return Process(
            AUTHZ_EXECUTABLE, "serve", "--port", authz_port, port=authz_port, cwd=directory
        )

    def replace_ports(text):
        ports = {"9000": authz_port, "8000": mcp_port}
        return re.sub(r"(?<=[:=])[89]000\b", lambda match: str(ports[match[0]]), text)

    # The first run of `authz serve` writes authz.toml. No CLI option sets the resource's port.
    with start_authz_server() as first_process:
        first_process.stop()
    settings_file = directory / "authz.toml"
    settings_file.write_text(replace_ports(settings_file.read_text()))

    quick_start = (REPOSITORY_ROOT / "docs" / "quick-start.md").read_text()
    server_source = re.search(r"```python\n(.*?)```", quick_start, re.DOTALL)[1]
    (directory / "server.py").write_text(replace_ports(server_source))

    with start_authz_server(), Process(sys.executable, "server.py", port=mcp_port, cwd=directory):
        subprocess.run(
            [AUTHZ_EXECUTABLE, "users", "add", "alice", "--password-stdin"],
            input=PASSWORD,
            text=True,
            cwd=directory,
            env=build_clean_environment(),
            check=True,
        )
        yield Deployment(f"http://127.0.0.1:{authz_port}", f"http://127.0.0.1:{mcp_port}/mcp")


def create_client_environment(home_directory):
    """Return environment variables that confine a client's files to `home_directory`.

    `BROWSER` names a script that writes the authorization URL to a file in that directory.
    """
    browser_script = home_directory / "browser"
    browser_script.write_text(BROWSER_SCRIPT)
    browser_script.chmod(0o700)
    return {
        "HOME": str(home_directory),
        **{
            f"XDG_{name}_HOME": str(home_directory / name.lower())
            for name in ("CONFIG", "DATA", "STATE", "CACHE")
        },
        # Without a display or a known desktop, xdg-open runs $BROWSER.
        "BROWSER": str(browser_script),
        "DISPLAY": "",
        "WAYLAND_DISPLAY": "",
        "XDG_CURRENT_DESKTOP": "X-Generic",
    }


def authorize_client(issuer, authorization_url):
    """Log in, consent and deliver the authorization response. Return the consent page's text."""
    browser = Browser(issuer)
    consent_page = browser.log_in_user(authorization_url)
    callback_url = browser.submit_form(consent_page, decision="allow").location
    wait_until(
        lambda: is_listening(urlsplit(callback_url).port), description="the callback listener"
    )
    browser.http.get(callback_url)
    return consent_page.text


@pytest.fixture
def run_client(deployment, tmp_path):
    """Return a function that runs a client to completion and returns (consent_text, output)."""
    url_file = tmp_path / "authorization_url"

    def run_command(*command, **variables):
        environment = create_client_environment(tmp_path) | variables
        with Process(*command, cwd=tmp_path, env=environment) as process:
            process.wait_until(url_file.exists)
            consent_text = authorize_client(deployment.issuer, url_file.read_text())
            try:
                exit_status = process.popen.wait(CLIENT_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired as error:
                pytest.fail(f"{error}:\n{process.output}")
            assert exit_status == 0, process.output
            return consent_text, process.output

    return run_command


def test_inspector_cli_with_default_options_calls_tool(deployment, run_client):
    consent_text, output = run_client(
        require_node(),
        INSPECTOR_EXECUTABLE,
        "--cli",
        deployment.mcp_url,
        "--method=tools/call",
        "--tool-name=hello",
        # Use the default callback URL, with a free port instead of 6276.
        MCP_OAUTH_CALLBACK_URL=f"http://127.0.0.1:{allocate_port()}/oauth/callback",
        # Without a TTY, Inspector opens the browser only when this variable is set.
        MCP_AUTO_OPEN_ENABLED="true",
        # The default store is the operating system's keychain, which HOME does not isolate.
        MCP_INSPECTOR_SECRET_STORE="file",
    )

    assert "Unverified" in consent_text
    assert EXPECTED_TOOL_RESULT in output


def test_mcp_remote_with_default_options_calls_tool(deployment, run_client):
    # The default port is a hash of the URL, so it can equal a port that another test reserved.
    callback_port = allocate_port()

    consent_text, output = run_client(
        require_node(),
        NODE_TESTS_DIRECTORY / "through_mcp_remote.mjs",
        deployment.mcp_url,
        callback_port,
        TOOL_NAME="hello",
    )

    assert "Unverified" in consent_text
    assert EXPECTED_TOOL_RESULT in output


def test_typescript_sdk_with_default_options_calls_tool(deployment, run_client):
    consent_text, output = run_client(
        require_node(), NODE_TESTS_DIRECTORY / "sdk_default_client.mjs", deployment.mcp_url, "hello"
    )

    assert "Unverified" in consent_text
    assert EXPECTED_TOOL_RESULT in output


def test_fastmcp_client_with_default_options_calls_tool(deployment, run_client):
    consent_text, output = run_client(sys.executable, "-c", FASTMCP_SCRIPT, deployment.mcp_url)

    assert "Unverified" in consent_text
    assert EXPECTED_TOOL_RESULT in output
