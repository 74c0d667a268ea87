"""The SDK's OAuth clients, `authz serve` and guarded MCP servers, each in a separate process."""

import asyncio
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from mcp import Client

from tests.support.auth_server import AuthServer, build_notes_resource
from tests.support.metadata_host import MetadataHost
from tests.support.oauth import decode_claims
from tests.support.processes import Process, allocate_port
from tests.support.sdk import SimulatedUser, create_browser_auth, create_legacy_auth
from tests.support.tools import REPOSITORY_ROOT
from tests.support.users import add_user


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deployment")
    ports = {"sdk": allocate_port(), "fastmcp": allocate_port()}
    urls = {name: f"http://127.0.0.1:{port}/mcp" for name, port in ports.items()}
    with ExitStack() as stack:
        metadata_host = stack.enter_context(MetadataHost(directory))
        resources = [build_notes_resource(url) for url in urls.values()]
        auth_server = AuthServer(
            directory / "auth_server", resources=resources, ca_file=metadata_host.ca_file
        )
        stack.callback(auth_server.close)
        commands = {
            "sdk": [
                REPOSITORY_ROOT / "examples" / "notes" / "server.py",
                "--issuer",
                auth_server.issuer,
                "--port",
            ],
            "fastmcp": [Path(__file__).with_name("fastmcp_server.py"), auth_server.issuer],
        }
        # The MCP servers start first, while the authorization server is still unavailable.
        for name, port in ports.items():
            stack.enter_context(Process(sys.executable, *commands[name], port, port=port))
        auth_server.start_process()
        add_user(auth_server)
        yield auth_server, metadata_host, urls


class CurrentApiAdapter:
    def __init__(self, user, url, client_id):
        self.auth = create_browser_auth(user, client_id)
        self._server = self.auth.for_server(url)

    async def get_tokens(self):
        return await self._server.get_tokens()

    async def force_refresh(self):
        await self._server.refresh()


class LegacyApiAdapter:
    def __init__(self, user, url, client_id):
        self.auth = create_legacy_auth(user, url, client_id)

    async def get_tokens(self):
        return self.auth.context.current_tokens

    async def force_refresh(self):
        self.auth.context.token_expiry_time = 1


@pytest.mark.parametrize("server_name", ["sdk", "fastmcp"])
@pytest.mark.parametrize("adapter_class", [CurrentApiAdapter, LegacyApiAdapter])
def test_sdk_client_with_metadata_document_logs_in_calls_tool_and_refreshes(
    deployment, adapter_class, server_name
):
    auth_server, metadata_host, urls = deployment
    path, user = f"/{adapter_class.__name__}-{server_name}.json", SimulatedUser(auth_server)
    client_id = metadata_host.publish_document(path)

    async def call_tool_before_and_after_refresh():
        adapter = adapter_class(user, urls[server_name], client_id)
        async with Client(urls[server_name], auth=adapter.auth) as client:
            initial_result_and_tokens = await client.call_tool("whoami"), await adapter.get_tokens()
            await adapter.force_refresh()
            return initial_result_and_tokens, (
                await client.call_tool("whoami"),
                await adapter.get_tokens(),
            )

    (first_result, initial_tokens), (second_result, refreshed_tokens) = asyncio.run(
        call_tool_before_and_after_refresh()
    )

    assert first_result.content[0].text == second_result.content[0].text == "alice with notes:read"
    assert refreshed_tokens.refresh_token != initial_tokens.refresh_token
    claims = decode_claims(refreshed_tokens.access_token)
    assert (claims["client_id"], claims["aud"]) == (client_id, urls[server_name])
    assert (len(user.authorization_requests), metadata_host.count_requests(path)) == (1, 1)
