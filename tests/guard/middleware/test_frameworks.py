"""Tests of the guard as middleware for MCP SDK, FastMCP and FastAPI apps, with the SDK client."""

import asyncio

import fastmcp
import pytest
from fastapi import FastAPI
from fastmcp.server.dependencies import get_access_token as get_fastmcp_token
from mcp import Client
from mcp.client.oauth import BearerAuth
from mcp.server.auth.middleware.auth_context import get_access_token as get_sdk_token
from mcp.server.mcpserver import MCPServer
from starlette.middleware import Middleware

from authz.guard import Guard, Policy, Rule, caller
from tests.support.http import create_http_client
from tests.support.mcp_servers import build_mcp_url, serve_asgi_app
from tests.support.middleware import build_rpc_request
from tests.support.processes import allocate_port

POLICY = Policy([Rule(tools=["whoami"])])


def register_tools(server, get_access_token):
    @server.tool()
    def whoami() -> str:
        token = get_access_token()
        return f"{caller().subject} {token.subject} {token.claims['iss']} {token.scopes}"

    @server.tool()
    def hidden_tool() -> str:
        return "ran"

    return server


def make_sdk_app(guard, **options):
    return guard.asgi(register_tools(MCPServer("a"), get_sdk_token).streamable_http_app(**options))


def make_stateless_json_sdk_app(guard):
    return make_sdk_app(guard, stateless_http=True, json_response=True)


def make_sdk_app_with_middleware(guard):
    app = register_tools(MCPServer("a"), get_sdk_token).streamable_http_app()
    app.add_middleware(guard.asgi)
    return app


def make_fastmcp_app_with_middleware(guard):
    server = register_tools(fastmcp.FastMCP("a"), get_fastmcp_token)
    return server.http_app(middleware=[Middleware(guard.asgi)])


def make_mounted_fastmcp_app(guard):
    mcp_app = guard.asgi(register_tools(fastmcp.FastMCP("a"), get_fastmcp_token).http_app())
    fastapi_app = FastAPI(lifespan=mcp_app.lifespan)
    fastapi_app.mount("/", mcp_app)
    return fastapi_app


def make_fastapi_app_with_middleware(guard):
    server = register_tools(MCPServer("a"), get_sdk_token)
    mcp_app = server.streamable_http_app()
    fastapi_app = FastAPI(lifespan=lambda _: server.session_manager.run())
    fastapi_app.mount("/", mcp_app)
    fastapi_app.add_middleware(guard.asgi)
    return fastapi_app


@pytest.mark.parametrize(
    "make_app",
    [
        make_sdk_app,
        make_stateless_json_sdk_app,
        make_sdk_app_with_middleware,
        make_fastmcp_app_with_middleware,
        make_mounted_fastmcp_app,
        make_fastapi_app_with_middleware,
    ],
)
def test_caller_is_available_in_tools_for_current_and_legacy_clients(
    make_app, synced_issuer, stub_issuer
):
    port = allocate_port()
    guard = Guard(synced_issuer, build_mcp_url(port), POLICY, only=["/mcp"], audit=False)

    async def call_tools(url, mode, subject):
        auth = BearerAuth(stub_issuer.issue_token(aud=url, sub=subject))
        async with Client(url, auth=auth, mode=mode) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["whoami"]
            assert (await client.call_tool("hidden_tool")).is_error
            result_text = (await client.call_tool("whoami")).content[0].text
            assert result_text == f"{subject} {subject} {stub_issuer.url} ['notes:read']"

    async def call_tools_concurrently(url):
        await asyncio.gather(call_tools(url, "auto", "u_alice"), call_tools(url, "legacy", "u_bob"))

    with serve_asgi_app(make_app(guard), port) as url, create_http_client() as http_client:
        asyncio.run(call_tools_concurrently(url))
        metadata_response = http_client.get(
            url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
        )
        assert metadata_response.json()["resource"] == url


def test_session_serves_only_owner_and_uses_latest_token(synced_issuer, stub_issuer):
    port = allocate_port()
    app = make_sdk_app(Guard(synced_issuer, build_mcp_url(port), audit=False), json_response=True)
    initialize_params = {"capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    with serve_asgi_app(app, port) as url, create_http_client() as http_client:

        def post_message(message, **claims):
            headers = {"Authorization": f"Bearer {stub_issuer.issue_token(aud=url, **claims)}"}
            return http_client.post(url, json=message, headers=headers)

        initialize_response = post_message(
            build_rpc_request("initialize", protocolVersion="2025-11-25", **initialize_params)
        )
        http_client.headers["Mcp-Session-Id"] = initialize_response.headers["mcp-session-id"]
        post_message({"jsonrpc": "2.0", "method": "notifications/initialized"})

        assert (
            post_message(build_rpc_request("tools/call", name="whoami"), sub="u_bob").status_code
            == 404
        )
        assert (
            "['more']"
            in post_message(build_rpc_request("tools/call", name="whoami"), scope="more").text
        )
