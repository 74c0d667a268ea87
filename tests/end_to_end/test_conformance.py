"""Runs the official MCP conformance suite against the authorization server."""

import re

import pytest

from tests.support.auth_server import APP_CLIENT_ID, NOTES_RESOURCE
from tests.support.browser import Browser
from tests.support.processes import Process, allocate_port, wait_until
from tests.support.tools import NODE_TESTS_DIRECTORY, require_node
from tests.support.users import add_user


@pytest.mark.sqlite_only
@pytest.mark.parametrize("path", ["", "/auth"])
def test_official_authorization_conformance_scenarios_pass(make_auth_server, tmp_path, path):
    auth_server = make_auth_server(path=path)
    auth_server.start_process()
    add_user(auth_server)
    suite_command = (
        require_node(),
        NODE_TESTS_DIRECTORY / "node_modules" / ".bin" / "conformance",
        "authorization",
    )
    options = (
        "--url",
        auth_server.issuer,
        "--client-id",
        APP_CLIENT_ID,
        "--resource",
        NOTES_RESOURCE,
        "--port",
        allocate_port(),
    )

    with Process(*suite_command, *options, cwd=tmp_path) as process:
        authorization_url_pattern = re.compile(
            re.escape(auth_server.metadata["authorization_endpoint"]) + r"\?\S+(?=\s)"
        )
        process.wait_until(lambda: authorization_url_pattern.search(process.output))
        browser = Browser(auth_server.issuer)
        callback_url = browser.complete_authorization(
            authorization_url_pattern.search(process.output)[0]
        )
        browser.http.get(callback_url)
        wait_until(lambda: process.popen.poll() is not None, description=process.output)

        assert process.popen.returncode == 0, process.output
        assert re.search(r"Total: [1-9]\d* passed, 0 failed", process.output), process.output
