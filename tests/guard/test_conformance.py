"""The MCP conformance scenarios, run against examples/notes with and without the guard."""

import json
import re
import subprocess

from authz.guard import Guard, Policy, Rule
from authz.guard.identity import Caller, current_caller
from examples.notes.server import server
from tests.support.mcp_servers import build_mcp_url, serve_asgi_app
from tests.support.processes import allocate_port, build_clean_environment
from tests.support.tools import NODE_TESTS_DIRECTORY, require_node

# The scenarios define the tool names that they call, so the policy must allow every name.
POLICY = Policy(
    [Rule(tools=["*"], prompts=["*"], resources=["*"], methods=["*"], scopes=["notes:read"])]
)


def wrap_with_token(app, token):
    async def add_token(scope, receive, send):
        if scope["type"] == "http":
            scope["headers"] = [*scope["headers"], (b"authorization", f"Bearer {token}".encode())]
        await app(scope, receive, send)

    return add_token


def wrap_with_fixed_caller(app):
    async def set_caller(scope, receive, send):
        current_caller.set(Caller(issuer="none", subject="any", client_id="any"))
        await app(scope, receive, send)

    return set_caller


def run_scenarios(app, port, output_directory):
    program_path = NODE_TESTS_DIRECTORY / "node_modules" / ".bin" / "conformance"
    with serve_asgi_app(app, port) as url:
        command = [
            require_node(),
            program_path,
            "server",
            "--url",
            url,
            "--suite",
            "all",
            "-o",
            output_directory,
        ]
        subprocess.run(command, capture_output=True, env=build_clean_environment(), timeout=200)
    return {
        (re.sub(r"-\d{4}-\d\d-\d\dT.*", "", checks_path.parent.name), index, check["id"]): check[
            "status"
        ]
        for checks_path in output_directory.glob("*/checks.json")
        for index, check in enumerate(json.loads(checks_path.read_text()))
    }


def test_guard_does_not_change_conformance_scenario_results(synced_issuer, stub_issuer, tmp_path):
    port = allocate_port()
    guard = Guard(synced_issuer, build_mcp_url(port), POLICY, audit=False)
    guarded_app = wrap_with_token(
        guard.asgi(server.streamable_http_app()), stub_issuer.issue_token(aud=build_mcp_url(port))
    )

    guarded_results = run_scenarios(guarded_app, port, tmp_path / "guarded")
    unguarded_results = run_scenarios(
        wrap_with_fixed_caller(server.streamable_http_app()),
        allocate_port(),
        tmp_path / "unguarded",
    )

    assert guarded_results == unguarded_results
    assert list(unguarded_results.values()).count("SUCCESS") > 50
