import asyncio
import subprocess
import sys

import pytest

from authz.errors import ConfigurationError
from authz.guard import Guard, Issuer, Policy
from tests.support.issuer import RESOURCE
from tests.support.middleware import build_tool_call

METADATA_PATH = "/.well-known/oauth-protected-resource/mcp"
BROWSER_ORIGIN = "https://app.example.com"
INTERNAL_URL_SETTING = {"internal_url": "http://authz:9000"}
PREFLIGHT_HEADERS = {
    "origin": BROWSER_ORIGIN,
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization, mcp-param-region",
}


def test_metadata_is_public_and_lists_minimal_scopes(make_guarded_app, isolated_stub_issuer):
    app = make_guarded_app(
        issuer=isolated_stub_issuer.url, only=["/mcp"], resource="HTTPS://Notes.Example.com:443/mcp"
    )

    response = app.send_request(
        method="GET", path=METADATA_PATH, headers={"origin": "https://any.example"}
    )

    assert response.headers["access-control-allow-origin"] == "*"
    assert response.json == {
        "resource": RESOURCE,
        "authorization_servers": [isolated_stub_issuer.url],
        "bearer_methods_supported": ["header"],
        "resource_name": "Notes",
        "scopes_supported": ["notes:read"],
    }
    app.guard.policy = Policy(scopes=["other"])
    assert app.send_request(method="GET", path=METADATA_PATH).json["scopes_supported"] == ["other"]
    assert (
        app.send_request(method="GET", path=METADATA_PATH.removesuffix("/mcp")).json["resource"]
        == RESOURCE
    )
    assert (
        app.send_request(method="OPTIONS", path=METADATA_PATH, headers=PREFLIGHT_HEADERS).status
        == 204
    )
    assert app.send_request(method="HEAD", path=METADATA_PATH).body == b""
    assert app.send_request(method="POST", path=METADATA_PATH).status == 405


@pytest.mark.parametrize(
    ("settings", "unguarded_paths", "guarded_paths"),
    [
        ({}, [], ["/", "/mcp", "/healthz", "/.well-known/other"]),
        (
            {"skip": ["/healthz", "/static/", "/"]},
            ["/", "/healthz", "/static/site.css"],
            ["/mcp", "/healthzz", "/static/../mcp", "/static/%2e%2e/mcp", "/static/..;/mcp"],
        ),
        (
            {"only": ["/mcp"]},
            ["/", "/mcpx", "/api/mcp"],
            ["/mcp/", "/mcp/x", "//mcp", "/MCP", "/a/../mcp", "/mcp;x", "/%6dcp", "/mcp\n", "mcp"],
        ),
        ({"only": ["/mpc"]}, ["/"], ["/mcp"]),
    ],
)
def test_only_and_skip_determine_unguarded_paths(
    make_guarded_app, settings, unguarded_paths, guarded_paths
):
    app = make_guarded_app(**settings)

    assert [path for path in unguarded_paths if not app.send_request(path=path).app_request] == []
    assert [path for path in guarded_paths if app.send_request(path=path).status != 401] == []


def test_paths_match_with_and_without_mount_prefix(make_guarded_app):
    app = make_guarded_app(only=["/mcp"], resource="https://example.com/notes")

    assert app.send_request(mount_path="/site", path="/mcp").status == 401
    assert app.send_request(mount_path="/mcp", path="/").status == 401
    assert app.send_request(mount_path="/site", path="/page").app_request
    assert make_guarded_app(skip=["/"]).send_request(mount_path="/mcp", path="/").status == 401


def test_websocket_is_closed_unless_path_is_unguarded(synced_issuer):
    events = []

    async def app(scope, receive, send):
        await send({"type": "websocket.accept"})

    async def send(event):
        events.append(event["type"])

    guarded_app = Guard(synced_issuer, RESOURCE, skip=["/chat"]).asgi(app)
    for path in ("/mcp", "/chat"):
        asyncio.run(guarded_app({"type": "websocket", "path": path}, None, send))

    assert events == ["websocket.close", "websocket.accept"]


@pytest.mark.parametrize(
    "origin", ["https://evil.example", "null", f"{BROWSER_ORIGIN}.evil.example", ""]
)
def test_unlisted_origin_is_rejected_despite_valid_token(make_guarded_app, stub_issuer, origin):
    response = make_guarded_app(origins=[BROWSER_ORIGIN]).send_request(
        build_tool_call("a"), stub_issuer.issue_token(), {"origin": origin}
    )

    assert (response.status, response.app_request) == (403, None)
    assert "access-control-allow-origin" not in response.headers


def test_resource_origin_is_allowed_without_listing(make_guarded_app, stub_issuer):
    response = make_guarded_app().send_request(
        build_tool_call("a"), stub_issuer.issue_token(), {"origin": "https://notes.example.com"}
    )
    assert response.app_request


def test_listed_origin_passes_preflight_and_can_read_challenge(make_guarded_app, stub_issuer):
    app = make_guarded_app(origins=["HTTPS://App.example.com:443/"])
    app.app_response = (200, [("access-control-allow-origin", "*")], [b"{}"])

    preflight_response = app.send_request(method="OPTIONS", headers=PREFLIGHT_HEADERS)
    challenge_response = app.send_request(build_tool_call("a"), None, {"origin": BROWSER_ORIGIN})
    allowed_response = app.send_request(
        build_tool_call("a"), stub_issuer.issue_token(), {"origin": BROWSER_ORIGIN}
    )

    assert (preflight_response.status, preflight_response.app_request) == (204, None)
    assert (
        preflight_response.headers["access-control-allow-headers"]
        == "authorization, mcp-param-region"
    )
    assert "WWW-Authenticate" in challenge_response.headers["access-control-expose-headers"]
    for response in (preflight_response, challenge_response, allowed_response):
        allowed_origins = [
            value for name, value in response.header_list if name.endswith("allow-origin")
        ]
        assert allowed_origins == [BROWSER_ORIGIN]
        assert "access-control-allow-credentials" not in response.headers


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"issuer": "https://auth.example.com/"}, "must be written as https://auth.example.com,"),
        ({"issuer": "http://auth.example.com"}, "must start with https://"),
        ({"issuer": []}, "at least one"),
        ({"issuer": ["https://auth.example.com"] * 2}, "each only once"),
        (
            {"issuer": ["https://a.example", "https://b.example"], **INTERNAL_URL_SETTING},
            "internal_url requires issuer to be a single URL",
        ),
        (
            {"issuer": Issuer("https://auth.example.com"), **INTERNAL_URL_SETTING},
            "internal_url requires issuer to be a single URL",
        ),
        ({"only": ["/mcp?a"]}, "without wildcards, escapes or a query"),
        ({"origins": "https://*.example.com"}, "origins must be a list"),
        ({"max_body": 0}, "max_body"),
        ({"audit": asyncio.sleep}, "synchronous function"),
        ({"client_secret": "a secret"}, "must be set together"),
        ({"resource": "notes.example.com/mcp"}, "resource 'notes.example.com/mcp' must start"),
        ({"skip": "/healthz"}, "skip must be a list"),
        ({"skip": ["healthz"]}, "starts with '/'"),
        ({"skip": ["/mcp"]}, "unguarded"),
        ({"only": []}, "would guard nothing"),
        ({"only": ["/mcp/*"]}, "without wildcards, escapes or a query"),
        ({"origins": ["app.example.com"]}, "or an origin such as"),
        ({"internal_url": "http://authz:9000/other"}, "only a scheme, a host and a port"),
        ({"ca_file": "missing.pem"}, "ca_file"),
        ({"max_stale": 0}, "max_stale"),
        ({"only": iter(["/admin"])}, "only must be a list"),
        ({"redis": "redis+sentinel://127.0.0.1:1/main"}, "For Sentinel"),
        ({"redis": "localhost"}, "redis must be a URL"),
        ({"audit": "audit.log"}, "audit must be"),
        ({"policy": "missing.toml"}, "Cannot read missing.toml"),
    ],
)
def test_invalid_setting_raises_configuration_error(settings, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message):
        Guard(**{"issuer": "https://auth.example.com", "resource": RESOURCE} | settings)


def test_guard_does_not_import_server_or_optional_dependencies():
    script = (
        "import sys; from authz.guard import Guard;"
        "Guard('https://auth.example.com', 'https://example.com/mcp').asgi(None);"
        "print(*sys.modules)"
    )
    loaded_modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    unexpected_modules = {
        "flask",
        "sqlalchemy",
        "granian",
        "pydantic",
        "authlib",
        "httpx2",
        "limits",
        "mcp",
    }
    assert "authz.guard" in loaded_modules
    assert not loaded_modules & {*unexpected_modules, "cel_expr_python"}


def test_joserfc_is_imported_on_guard_construction():
    script = (
        "import sys; from authz.guard import Guard; print('joserfc' in sys.modules);"
        "Guard('https://auth.example.com', 'https://example.com/mcp');"
        "print('authz.protocol.jose' in sys.modules)"
    )

    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"True"]


def test_client_secret_from_both_variable_and_file_is_rejected(monkeypatch):
    monkeypatch.setenv("AUTHZ_CLIENT_SECRET", "one")
    monkeypatch.setenv("AUTHZ_CLIENT_SECRET_FILE", "another")

    with pytest.raises(ConfigurationError, match="not both"):
        Guard("https://auth.example.com", RESOURCE, client_id="c_notes")


def test_wildcard_origin_allows_any_origin(make_guarded_app, stub_issuer):
    response = make_guarded_app(origins=["*"]).send_request(
        build_tool_call("a"), stub_issuer.issue_token(), {"origin": BROWSER_ORIGIN}
    )
    assert response.app_request
