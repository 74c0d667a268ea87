"""A TypeScript SDK server with no authorization logic, behind `authz gateway`."""

import asyncio
import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from mcp import Client
from mcp.types import ElicitResult

from tests.support.approvals import create_server_credentials, submit_approval_decision
from tests.support.auth_server import AuthServer, build_notes_resource
from tests.support.gateway import start_gateway
from tests.support.mcp_servers import build_mcp_url
from tests.support.middleware import build_rpc_request
from tests.support.oauth import OAuthClient
from tests.support.processes import Process, allocate_port, wait_until
from tests.support.sdk import SimulatedUser, create_browser_auth
from tests.support.tools import NODE_TESTS_DIRECTORY, require_node
from tests.support.users import add_user

POLICY_TOML = """
scopes = ["notes:read"]

[[rules]]
tools = ["whoami"]

[[rules]]
tools = ["add_note"]
scopes = ["notes:write"]

[[rules]]
tools = ["delete_*"]
approval = "user"

[[rules]]
tools = ["purge"]
groups = ["editors"]
"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gateway")
    port, upstream_port = allocate_port(), allocate_port()
    url = build_mcp_url(port)
    with ExitStack() as stack:
        script = NODE_TESTS_DIRECTORY / "plain_notes.mjs"
        upstream = stack.enter_context(
            Process(require_node(), script, upstream_port, port=upstream_port)
        )
        auth_server = AuthServer(directory / "auth_server", resources=[build_notes_resource(url)])
        stack.callback(auth_server.close)
        auth_server.start_process()
        add_user(auth_server)
        add_user(auth_server, "erin", groups=["editors"])
        (directory / "policy.toml").write_text(POLICY_TOML)
        flags = (
            "--issuer",
            auth_server.issuer,
            "--resource",
            url,
            "--upstream",
            build_mcp_url(upstream_port),
        )
        environment = create_server_credentials(auth_server, url)
        stack.enter_context(
            start_gateway(port, *flags, "--policy", "policy.toml", cwd=directory, env=environment)
        )
        yield SimpleNamespace(auth_server=auth_server, url=url, upstream=upstream)


def run_client(deployment, user, operation, **options):
    async def connect_and_run():
        async with Client(deployment.url, auth=create_browser_auth(user), **options) as client:
            return await operation(client)

    return asyncio.run(connect_and_run())


async def call_tool_and_get_text(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_client_logs_in_and_steps_up_through_gateway(deployment, mode):
    user = SimulatedUser(deployment.auth_server)

    async def call_tools(client):
        return await call_tool_and_get_text(client, "whoami"), await call_tool_and_get_text(
            client, "add_note", note_id="n1"
        )

    assert run_client(deployment, user, call_tools, mode=mode) == ("alice, token null", "Added n1.")
    assert ["notes:write" in request["scope"] for request in user.authorization_requests] == [
        False,
        True,
    ]


def test_tool_list_contains_only_tools_available_to_user(deployment):
    async def list_tools_and_purge(client):
        tool_names = [tool.name for tool in (await client.list_tools()).tools]
        return tool_names, await call_tool_and_get_text(client, "purge")

    alice_result, erin_result = (
        run_client(deployment, SimulatedUser(deployment.auth_server, name), list_tools_and_purge)
        for name in ("alice", "erin")
    )

    assert alice_result[0] == ["whoami", "add_note", "delete_note"]
    assert "restricted to groups that you are not a member of" in alice_result[1]
    assert erin_result == ([*alice_result[0], "purge"], "Purged.")


def test_revoked_grant_returns_401(deployment):
    tokens = OAuthClient(deployment.auth_server, resource=deployment.url).obtain_tokens()
    headers = {
        "Authorization": f"Bearer {tokens['access_token']}",
        "Accept": "application/json, text/event-stream",
    }

    def get_status_code():
        return deployment.auth_server.http.post(
            deployment.url, json=build_rpc_request("tools/list"), headers=headers
        ).status_code

    assert get_status_code() == 200
    deployment.auth_server.run_cli("grants", "revoke", tokens.claims["grant_id"])
    wait_until(lambda: get_status_code() == 401)


def test_python_client_call_executes_once_after_approval(deployment):
    async def approve_call(context, params):
        assert "deleted p1" not in deployment.upstream.output
        await asyncio.to_thread(submit_approval_decision, deployment.auth_server, params.url)
        return ElicitResult(action="accept")

    def delete_note(client):
        return call_tool_and_get_text(client, "delete_note", note_id="p1")

    assert (
        run_client(
            deployment,
            SimulatedUser(deployment.auth_server),
            delete_note,
            elicitation_callback=approve_call,
        )
        == "Deleted p1."
    )
    assert deployment.upstream.output.count("deleted p1") == 1


def test_legacy_client_call_executes_once_on_retry_after_approval(deployment):
    async def delete_note_with_retry(client):
        approval_url = re.search(
            r"http\S+", await call_tool_and_get_text(client, "delete_note", note_id="o1")
        )[0]
        await asyncio.to_thread(submit_approval_decision, deployment.auth_server, approval_url)
        return await call_tool_and_get_text(client, "delete_note", note_id="o1")

    assert (
        run_client(
            deployment, SimulatedUser(deployment.auth_server), delete_note_with_retry, mode="legacy"
        )
        == "Deleted o1."
    )
    assert deployment.upstream.output.count("deleted o1") == 1


def test_typescript_client_call_waits_for_approval_and_executes_once(deployment):
    token = OAuthClient(deployment.auth_server, resource=deployment.url).obtain_tokens()[
        "access_token"
    ]
    command = require_node(), NODE_TESTS_DIRECTORY / "sdk_approved_call.mjs", deployment.url, "t1"

    with Process(*command, env={"TOKEN": token}) as client_process:
        client_process.wait_until(lambda: "open http" in client_process.output)
        submit_approval_decision(
            deployment.auth_server, re.search(r"open (\S+)", client_process.output)[1]
        )
        client_process.popen.wait(60)

    assert client_process.output.splitlines()[1:] == ["Deleted t1."]
    assert deployment.upstream.output.count("deleted t1") == 1
