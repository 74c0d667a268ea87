"""The error for a registration request sent to the gateway instead of the authorization server."""

import asyncio
import re
import subprocess

import httpx2
import pytest
from mcp.client.auth import OAuthRegistrationError
from mcp.client.auth.utils import handle_registration_response

from authz.gateway.app import Gateway
from authz.gateway.settings import GatewaySettings, UpstreamSettings
from tests.support.tools import NODE_TESTS_DIRECTORY, require_node

REGISTER_SCRIPT = """
const { registerClient } = await import(process.argv[1]);
await registerClient(process.argv[2], { clientMetadata: { redirect_uris: [] } })
  .catch((error) => console.log(error.message));
"""


def test_registration_request_returns_oauth_error_with_issuer_and_fixes(gateway, upstream):
    response = gateway.http.post("/register", json={"client_name": "Editor"})

    assert (response.status_code, response.json()["error"]) == (400, "invalid_request")
    description = response.json()["error_description"]
    for expected_fragment in (
        *("not the authorization server", gateway.stub_issuer.url, "registration_endpoint"),
        *("dynamic_registration = 'loopback'", "[clients]", "metadata document", "pre-registered"),
    ):
        assert expected_fragment in description
    assert re.fullmatch(r"[\x20\x21\x23-\x5b\x5d-\x7e]+", description)  # RFC 6749 §5.2
    assert not upstream.requests


def test_registration_error_allows_cross_origin_access(gateway):
    headers = {"Origin": "https://app.example", "Access-Control-Request-Headers": "content-type"}
    preflight_response = gateway.http.options("/register", headers=headers)

    assert preflight_response.status_code == 204
    assert preflight_response.headers["access-control-allow-headers"] == "content-type"
    for response in preflight_response, gateway.http.post("/register", headers=headers):
        assert response.headers["access-control-allow-origin"] == "*"


def test_python_sdk_exception_contains_error_description(gateway):
    response = gateway.http.post("/register", json={})

    with pytest.raises(OAuthRegistrationError) as exc_info:
        asyncio.run(handle_registration_response(response))

    assert response.json()["error_description"] in str(exc_info.value)


@pytest.mark.parametrize("module_name", ["sdk/client/auth.js", "client"])
def test_typescript_sdk_exception_contains_error_description(gateway, module_name):
    command = [require_node(), "--input-type=module", "-e", REGISTER_SCRIPT]
    command += [f"@modelcontextprotocol/{module_name}", f"http://127.0.0.1:{gateway.port}"]

    output = subprocess.check_output(command, cwd=NODE_TESTS_DIRECTORY, text=True, timeout=30)

    assert gateway.http.post("/register").json()["error_description"] in output


def test_resource_at_register_path_takes_precedence_on_matching_host(gateway):
    servers = tuple(
        UpstreamSettings(resource=resource, upstream=gateway.upstream.url)
        for resource in ("https://a.example/register", "https://b.example/mcp")
    )
    app = Gateway(GatewaySettings(issuer=gateway.stub_issuer.url, servers=servers))

    async def get_status(host):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as http:
            return (await http.post(f"https://{host}/register", json={})).status_code

    try:
        assert asyncio.run(get_status("a.example")) == 401
        assert asyncio.run(get_status("b.example")) == 400
    finally:
        for guarded_upstream in app.guarded_upstreams:
            guarded_upstream.guard.close()
