import pytest

from tests.support.auth_server import NOTES_RESOURCE
from tests.support.in_process import start_server_in_process

pytestmark = pytest.mark.sqlite_only


@pytest.mark.parametrize("path", ["", "/auth", "/tenants/one"])
def test_metadata_is_served_at_path_inserted_url_with_exact_issuer(make_auth_server, path):
    auth_server = make_auth_server(path=path).start()
    origin = f"http://127.0.0.1:{auth_server.port}"

    metadata = auth_server.http.get(f"{origin}/.well-known/oauth-authorization-server{path}").json()

    assert metadata["issuer"] == origin + path
    endpoints = [url for name, url in metadata.items() if name.endswith(("_endpoint", "_uri"))]
    assert all(url.startswith(f"{origin}{path}/") for url in endpoints)
    assert len(auth_server.http.get(metadata["jwks_uri"]).json()["keys"]) == 2


def test_metadata_advertises_capabilities_required_by_mcp_clients(make_auth_server):
    metadata = make_auth_server().start().metadata

    assert metadata["client_id_metadata_document_supported"] is True
    assert metadata["authorization_response_iss_parameter_supported"] is True
    assert metadata["code_challenge_methods_supported"] == ["S256"]
    assert metadata["response_types_supported"] == ["code"]
    assert "none" in metadata["token_endpoint_auth_methods_supported"]
    assert "registration_endpoint" not in metadata


def test_metadata_issuer_ignores_host_and_forwarded_headers(make_auth_server):
    auth_server = make_auth_server(issuer="https://auth.example").start()
    headers = {
        "Host": "inside.example",
        "X-Forwarded-Host": "evil.example",
        "X-Forwarded-Proto": "http",
    }

    url = f"http://127.0.0.1:{auth_server.port}/.well-known/oauth-authorization-server"
    metadata = auth_server.http.get(url, headers=headers).json()

    assert metadata["issuer"] == "https://auth.example"
    assert metadata["token_endpoint"].startswith("https://auth.example/")


@pytest.mark.parametrize(
    "host", ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example:80"]
)
def test_loopback_issuer_rejects_other_host_headers(make_auth_server, host):
    auth_server = make_auth_server().start()

    for url in auth_server.metadata["jwks_uri"], auth_server.metadata["authorization_endpoint"]:
        assert auth_server.http.get(url, headers={"Host": host}).status_code == 421


def test_jwks_contains_only_public_key_fields(make_auth_server):
    auth_server = make_auth_server().start()

    for key in auth_server.http.get(auth_server.metadata["jwks_uri"]).json()["keys"]:
        assert key.keys() == {"kty", "crv", "x", "y", "kid", "alg", "use"}


def test_api_endpoints_allow_any_origin_without_credentials(make_auth_server):
    auth_server = make_auth_server().start()
    origin_headers = {"Origin": "https://app.example"}
    preflight_headers = {"Access-Control-Request-Headers": "authorization, mcp-protocol-version"}
    metadata_url = f"{auth_server.issuer}/.well-known/oauth-authorization-server"

    for url in (
        metadata_url,
        auth_server.metadata["jwks_uri"],
        auth_server.metadata["token_endpoint"],
    ):
        preflight = auth_server.http.options(url, headers=origin_headers | preflight_headers)
        assert preflight.status_code == 204
        assert preflight.headers["access-control-allow-headers"] == "Authorization, *"
        response = auth_server.http.get(url, headers=origin_headers)
        for headers in preflight.headers, response.headers:
            assert headers["access-control-allow-origin"] == "*"
            assert "access-control-allow-credentials" not in headers
    assert "WWW-Authenticate" in response.headers["access-control-expose-headers"]


def test_catalog_returns_resource_scopes_without_groups(make_auth_server):
    auth_server = make_auth_server().start()
    url = auth_server.metadata["resource_catalog_endpoint"]

    response = auth_server.http.get(url, params={"resource": NOTES_RESOURCE})

    assert response.json()["scopes"] == ["notes:read", "notes:write", "notes:admin"]
    assert "editors" not in response.text
    assert (
        auth_server.http.get(url, params={"resource": "https://other.example"}).status_code == 404
    )


def test_metadata_omits_empty_lists(make_auth_server):
    metadata = make_auth_server(resources=[{"url": NOTES_RESOURCE}]).start().metadata

    assert [] not in metadata.values()


def test_authorization_endpoint_sends_no_cors_header(auth_server, client):
    for method in "GET", "OPTIONS":
        origin_headers = {"Origin": "https://app.example"}
        response = auth_server.http.request(
            method, client.build_authorization_url(), headers=origin_headers
        )

        assert "access-control-allow-origin" not in response.headers


def test_api_endpoints_follow_http_method_and_header_semantics(make_auth_server):
    auth_server = start_server_in_process(make_auth_server())
    endpoint_names = {name for name in auth_server.metadata if name.endswith("_endpoint")}

    for url in map(
        auth_server.metadata.get, {*endpoint_names, "jwks_uri"} - {"authorization_endpoint"}
    ):
        allowed_methods = auth_server.http.put(url).headers["allow"].split(", ")
        for method in "GET", "HEAD", "POST", "OPTIONS":
            response = auth_server.http.request(
                method, url, data={"token": "t"} if method == "POST" else None
            )
            assert (response.status_code != 405) == (method in allowed_methods), (method, url)
            assert ("www-authenticate" in response.headers) == (response.status_code == 401)
            assert ("content-length" in response.headers) == (response.status_code != 204)
            assert bool(response.content) == (method in ("GET", "POST"))
