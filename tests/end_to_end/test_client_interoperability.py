"""Real client programs against `authz serve` and the guarded example server."""

import asyncio
import json
import re
import threading
import warnings
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from mcp import Client
from mcp.client.oauth import ClientCredentialsAuth

from tests.support.auth_server import AuthServer, build_notes_resource
from tests.support.browser import Browser
from tests.support.clients import ClientKey, create_machine_client
from tests.support.mcp_servers import build_mcp_url, start_example_server
from tests.support.metadata_host import MetadataHost
from tests.support.processes import Process, allocate_port, is_listening, wait_until
from tests.support.sdk import InMemoryTokenStorage
from tests.support.tools import NODE_TESTS_DIRECTORY, require_node
from tests.support.users import add_user

EXPECTED_WHOAMI_RESULT = "alice with notes:read"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("deployment"), allocate_port()
    with ExitStack() as stack:
        metadata_host = stack.enter_context(MetadataHost(directory))
        auth_server = AuthServer(
            directory / "auth_server",
            resources=[build_notes_resource(build_mcp_url(port))],
            clients={"dynamic_registration": True},
            ca_file=metadata_host.ca_file,
        )
        stack.callback(auth_server.close)
        auth_server.start_process()
        stack.enter_context(start_example_server("notes", auth_server.issuer, port))
        add_user(auth_server)
        yield SimpleNamespace(
            auth_server=auth_server, metadata_host=metadata_host, url=build_mcp_url(port)
        )


def authorize_client(auth_server, url):
    """Log in, consent, and deliver the authorization response to the client's loopback port."""
    browser = Browser(auth_server.issuer)
    callback_url = browser.complete_authorization(url)
    wait_until(lambda: is_listening(int(re.search(r":(\d+)/", callback_url)[1])))
    browser.http.get(callback_url)


def run_node_script(auth_server, script, *arguments, env=None):
    """Run `script` from tests/node, complete its authorization flow, and return its result."""
    authorization_url_pattern = re.compile(
        re.escape(auth_server.metadata["authorization_endpoint"]) + r"\?\S+(?=\s)"
    )
    with Process(require_node(), NODE_TESTS_DIRECTORY / script, *arguments, env=env) as process:
        process.wait_until(lambda: authorization_url_pattern.search(process.output))
        authorize_client(auth_server, authorization_url_pattern.search(process.output)[0])
        wait_until(lambda: process.popen.poll() is not None, description=process.output)
        assert process.popen.returncode == 0, process.output
        return json.loads(re.search(r"^Result (.*)", process.output, re.MULTILINE)[1])


def call_whoami(client):
    async def call_tool():
        async with client:
            return (await client.call_tool("whoami")).content[0].text

    return asyncio.run(call_tool())


@pytest.mark.parametrize("api_version", ["current", "legacy"])
@pytest.mark.parametrize("credential_type", ["secret", "key"])
def test_python_sdk_connects_with_client_credentials(deployment, api_version, credential_type):
    key = ClientKey("RS256")
    options = (
        ["--jwks", key.write_jwks(deployment.auth_server.directory)]
        if credential_type == "key"
        else []
    )
    machine_client = create_machine_client(
        deployment.auth_server, *options, resource=deployment.url
    )
    client_options = {"issuer": deployment.auth_server.issuer, "client_id": machine_client.id}
    with warnings.catch_warnings(action="ignore"):
        from mcp.client.auth.extensions import client_credentials as legacy_auth

        signer = legacy_auth.SignedJWTParameters(
            issuer=machine_client.id,
            subject=machine_client.id,
            signing_key=key.key.as_pem(True).decode(),
        )
        provider_class, credential = {
            "secret": (
                legacy_auth.ClientCredentialsOAuthProvider,
                {"client_secret": machine_client.secret},
            ),
            "key": (
                legacy_auth.PrivateKeyJWTOAuthProvider,
                {"assertion_provider": signer.create_assertion_provider()},
            ),
        }[credential_type]
        if api_version == "current":
            auth = ClientCredentialsAuth(
                deployment.url, scopes=["notes:read"], **client_options, **credential
            )
        else:
            auth = provider_class(
                deployment.url, InMemoryTokenStorage(), **client_options, **credential
            )

    assert call_whoami(Client(deployment.url, auth=auth)) == f"{machine_client.id} with notes:read"


@pytest.mark.filterwarnings("ignore:Using in-memory token storage")
@pytest.mark.parametrize("kind", ["document", "dynamic"])
def test_fastmcp_client_connects_with_cimd_or_dynamic_registration(deployment, kind, monkeypatch):
    import fastmcp
    from fastmcp.client.auth import OAuth

    def open_browser(url):
        threading.Thread(
            target=authorize_client, args=(deployment.auth_server, url), daemon=True
        ).start()

    monkeypatch.setattr("webbrowser.open", open_browser)
    url = deployment.metadata_host.publish_document(
        "/fastmcp.json", redirect_uris=["http://localhost/callback"]
    )
    auth = OAuth(client_metadata_url=url if kind == "document" else None, callback_timeout=60)

    assert call_whoami(fastmcp.Client(deployment.url, auth=auth)) == EXPECTED_WHOAMI_RESULT
    assert (
        deployment.auth_server.run_cli(
            "clients", "show", auth.context.client_info.client_id, "--json"
        )["kind"]
        == kind
    )


@pytest.mark.parametrize(("mode", "era"), [("legacy", "legacy"), ("auto", "modern")])
def test_typescript_client_connects_and_refreshes_in_both_protocol_eras(deployment, mode, era):
    client_id = deployment.metadata_host.publish_document(f"/{mode}.json")

    result = run_node_script(
        deployment.auth_server, "sdk_client.mjs", deployment.url, client_id, mode
    )

    assert result == {
        "toolResults": [EXPECTED_WHOAMI_RESULT, EXPECTED_WHOAMI_RESULT],
        "era": era,
        "refreshed": True,
    }
    assert deployment.metadata_host.count_requests(f"/{mode}.json") == 1


def test_openid_client_authenticates_with_private_key_jwt_and_client_secret(deployment):
    key, machine_client = (
        ClientKey(),
        create_machine_client(deployment.auth_server, resource=deployment.url),
    )
    auth_metadata = {"token_endpoint_auth_method": "private_key_jwt"}
    jwks_uri = deployment.metadata_host.set_response("/keys.json", key.jwks)
    script_input = {
        "issuer": deployment.auth_server.issuer,
        "resource": deployment.url,
        "clientId": deployment.metadata_host.publish_document(
            "/openid.json", **auth_metadata, jwks_uri=jwks_uri
        ),
        "jwk": key.key.as_dict(private=True),
        "machine": {"id": machine_client.id, "secret": machine_client.secret},
    }

    assert run_node_script(
        deployment.auth_server, "openid_client_with_credentials.mjs", json.dumps(script_input)
    ) == {
        "scope": "notes:read",
        "afterRevocation": "invalid_grant",
        "machineScopes": ["notes:read", "notes:read"],
    }


def call_tool_through_mcp_remote(deployment, directory, *options):
    # Without a display, mcp-remote runs $BROWSER, which is the no-op command `true`.
    desktop_environment = {"DISPLAY": "", "WAYLAND_DISPLAY": "", "XDG_CURRENT_DESKTOP": "X-Generic"}
    env = desktop_environment | {"BROWSER": "true", "MCP_REMOTE_CONFIG_DIR": str(directory)}
    return run_node_script(
        deployment.auth_server,
        "through_mcp_remote.mjs",
        deployment.url,
        allocate_port(),
        *options,
        env=env,
    )


def test_mcp_remote_connects_with_dynamic_registration(deployment, tmp_path):
    assert call_tool_through_mcp_remote(deployment, tmp_path) == EXPECTED_WHOAMI_RESULT
    assert deployment.auth_server.run_cli(
        "clients", "list", "--kind=dynamic", "--search=proxy", "--json"
    )


def test_mcp_remote_connects_with_client_metadata_document(deployment, tmp_path):
    url = deployment.metadata_host.publish_document(
        "/remote.json", redirect_uris=["http://localhost/oauth/callback"]
    )

    assert (
        call_tool_through_mcp_remote(deployment, tmp_path, "--client-metadata-url", url)
        == EXPECTED_WHOAMI_RESULT
    )
    assert deployment.metadata_host.count_requests("/remote.json") == 1
