"""Tests of `authz doctor MCP_URL` against the guard and against servers with one defect each."""

import json
from ipaddress import ip_address

import pytest
from mcp.server.mcpserver import MCPServer
from werkzeug import Request, Response

from authz.doctor.mcp_server import check_mcp_server
from authz.doctor.probe import Probe, is_address_allowed
from authz.guard import Guard
from tests.support.auth_server import build_notes_resource
from tests.support.loopback import serve_wsgi_app
from tests.support.mcp_servers import build_mcp_url, serve_asgi_app
from tests.support.processes import allocate_port
from tests.support.users import add_user

pytestmark = pytest.mark.sqlite_only

RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource/mcp"
ISSUER_METADATA_PATH = "/.well-known/oauth-authorization-server"


class ThirdPartyServer:
    """A combined MCP server and authorization server whose initial metadata is valid."""

    def __init__(self):
        self.port = allocate_port()
        self.origin = f"http://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/mcp"
        self.challenge = f'Bearer resource_metadata="{self.origin}{RESOURCE_METADATA_PATH}"'
        self.handle_mcp_request = lambda _: Response("", 401, {"WWW-Authenticate": self.challenge})
        self.resource_metadata = {"resource": self.url, "authorization_servers": [self.origin]}
        self.issuer_metadata = {
            "issuer": self.origin,
            "authorization_endpoint": f"{self.origin}/authorize",
            "token_endpoint": f"{self.origin}/token",
            "grant_types_supported": ["authorization_code", "refresh_token"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["none"],
            "authorization_response_iss_parameter_supported": True,
            "client_id_metadata_document_supported": True,
        }
        self.documents = {
            RESOURCE_METADATA_PATH: self.resource_metadata,
            ISSUER_METADATA_PATH: self.issuer_metadata,
        }

    def handle_request(self, request):
        request.get_data()
        if request.path == "/mcp":
            return (
                Response(status=204)
                if request.method == "OPTIONS"
                else self.handle_mcp_request(request)
            )
        document = self.documents.get(request.path)
        return Response(json.dumps(document), 404 if document is None else 200)


@pytest.fixture
def third_party_server():
    third_party_server = ThirdPartyServer()
    with serve_wsgi_app(
        Request.application(third_party_server.handle_request), third_party_server.port
    ):
        yield third_party_server


@pytest.fixture
def get_failed_checks(make_auth_server):
    """Return a function that runs `authz doctor` and maps each failed check's ID to its status."""
    auth_server = make_auth_server()

    def run_doctor(url, *options, **invoke_options):
        result = auth_server.invoke_cli("doctor", url, "--json", *options, **invoke_options)
        failed_checks = {
            finding["id"]: finding
            for finding in json.loads(result.stdout)
            if finding["status"] != "ok"
        }
        assert all(finding["fix"] for finding in failed_checks.values())
        assert result.exit_code == any(
            finding["status"] == "problem" for finding in failed_checks.values()
        )
        return {check_id: finding["status"] for check_id, finding in failed_checks.items()}

    return run_doctor


def test_guarded_server_passes_checks_and_unlisted_resource_is_reported(
    make_auth_server, get_failed_checks
):
    port = allocate_port()
    auth_server = make_auth_server(resources=[build_notes_resource(build_mcp_url(port))]).start()
    add_user(auth_server)
    guard = Guard(issuer=auth_server.issuer, resource=build_mcp_url(port))
    token = auth_server.run_cli("token", "--user", "alice", "--resource", build_mcp_url(port))

    with serve_asgi_app(guard.asgi(MCPServer("Notes").streamable_http_app()), port) as url:
        assert "Ready for MCP 2026-07-28." in auth_server.run_cli(
            "doctor", url, "--token-stdin", input=token
        )
        assert get_failed_checks(url) == {"revision": "warning"}
        assert get_failed_checks(url, "--token-stdin", input="stale") == {"token": "problem"}
        auth_server.update_settings(resources=[build_notes_resource()])
        assert get_failed_checks(url)["catalog"] == "problem"


def test_unguarded_server_fails_challenge_check(get_failed_checks):
    with serve_asgi_app(MCPServer("Notes").streamable_http_app(), allocate_port()) as url:
        assert get_failed_checks(url) == {"challenge": "problem", "resource_metadata": "problem"}
        assert get_failed_checks(f"{url}s") == {"challenge": "problem"}


@pytest.mark.parametrize(
    ("document_name", "field_name", "value", "expected_finding"),
    [
        ("resource_metadata", "resource", "https://other.example/mcp", ("resource", "problem")),
        ("resource_metadata", "resource", None, ("resource", "problem")),
        (
            "resource_metadata",
            "authorization_servers",
            "text",
            ("authorization_servers", "problem"),
        ),
        ("resource_metadata", "authorization_servers", ["ftp://a.example"], ("issuer", "problem")),
        ("issuer_metadata", "issuer", "https://other.example", ("issuer", "problem")),
        (
            "issuer_metadata",
            "token_endpoint",
            "http://a.example/token",
            ("token_endpoint", "problem"),
        ),
        ("issuer_metadata", "code_challenge_methods_supported", ["plain"], ("pkce", "problem")),
        ("issuer_metadata", "code_challenge_methods_supported", 7, ("pkce", "problem")),
        (
            "issuer_metadata",
            "grant_types_supported",
            ["authorization_code"],
            ("refresh", "warning"),
        ),
        (
            "issuer_metadata",
            "authorization_response_iss_parameter_supported",
            None,
            ("iss", "warning"),
        ),
        (
            "issuer_metadata",
            "client_id_metadata_document_supported",
            False,
            ("registration", "warning"),
        ),
        (
            "issuer_metadata",
            "token_endpoint_auth_methods_supported",
            [],
            ("registration", "warning"),
        ),
    ],
)
def test_invalid_metadata_field_is_reported(
    third_party_server, get_failed_checks, document_name, field_name, value, expected_finding
):
    getattr(third_party_server, document_name)[field_name] = value

    assert get_failed_checks(third_party_server.url) == dict(
        [expected_finding, ("revision", "warning")]
    )


def test_issuer_with_extra_trailing_slash_is_explained(third_party_server, make_auth_server):
    third_party_server.resource_metadata["authorization_servers"] = [
        f"{third_party_server.origin}/"
    ]

    result = make_auth_server().invoke_cli("doctor", third_party_server.url)

    assert "trailing slash" in result.stdout
    assert "Not ready for MCP 2026-07-28." in result.stdout


def test_doctor_uses_fallback_discovery_urls(third_party_server, get_failed_checks):
    third_party_server.challenge = "Bearer"
    third_party_server.documents = {
        "/.well-known/oauth-protected-resource": third_party_server.resource_metadata,
        "/.well-known/openid-configuration": third_party_server.issuer_metadata,
    }

    assert get_failed_checks(third_party_server.url) == {
        "resource_metadata_link": "warning",
        "revision": "warning",
    }


def test_old_protocol_revision_and_unverified_token_are_reported(
    third_party_server, get_failed_checks
):
    send_challenge = third_party_server.handle_mcp_request

    def serve_old_revision(request):
        if "Authorization" not in request.headers:
            return send_challenge(request)
        is_initialize = request.json["method"] == "initialize"
        message = {"result": {"protocolVersion": "2025-06-18"}} if is_initialize else {"error": {}}
        return Response(f"data: {json.dumps(message)}\r\n\r\n", mimetype="text/event-stream")

    third_party_server.handle_mcp_request = serve_old_revision

    failed_checks = get_failed_checks(third_party_server.url, "--token-stdin", input="token\n")
    assert failed_checks == {"bad_token": "problem", "revision": "problem"}


def test_token_is_not_sent_over_plain_http_to_remote_host(third_party_server):
    send_challenge, authorization_headers = third_party_server.handle_mcp_request, set()

    def record_authorization(request):
        authorization_headers.add(request.headers.get("Authorization"))
        return send_challenge(request)

    third_party_server.handle_mcp_request = record_authorization
    url = third_party_server.url.replace("127.0.0.1", "notes.example")

    report = check_mcp_server(
        url, Probe(resolver=lambda _: [ip_address("127.0.0.1")]), "secret-token"
    )

    assert report.problems[0].id == "https"
    assert authorization_headers == {None, "Bearer not-a-token"}


def test_untrusted_server_text_is_escaped_and_truncated(third_party_server, make_auth_server):
    third_party_server.resource_metadata["resource"] = "\x1b[2J\u202e" * 999

    result = make_auth_server().invoke_cli("doctor", third_party_server.url)

    assert all(line.isprintable() and len(line) < 600 for line in result.output.splitlines())


def test_unreachable_or_malformed_url_is_reported(make_auth_server, get_failed_checks):
    assert get_failed_checks(build_mcp_url(allocate_port())) == {"connection": "problem"}
    assert (
        "MCP_URL must start with"
        in make_auth_server().invoke_cli("doctor", "notes.example/mcp").stderr
    )


@pytest.mark.parametrize(
    ("server_address", "discovered_address", "is_allowed"),
    [
        ("93.184.216.34", "93.184.216.35", True),
        ("93.184.216.34", "10.0.0.1", False),
        ("93.184.216.34", "127.0.0.1", False),
        ("10.0.0.1", "10.0.0.2", True),
        ("10.0.0.1", "127.0.0.1", False),
        ("127.0.0.1", "::1", True),
        ("127.0.0.1", "169.254.0.7", False),
    ],
)
def test_discovered_address_in_narrower_scope_than_server_address_is_rejected(
    server_address, discovered_address, is_allowed
):
    assert (
        is_address_allowed([ip_address(server_address)], ip_address(discovered_address))
        == is_allowed
    )
