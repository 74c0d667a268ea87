"""Security headers, cookie attributes and request validation of the pages."""

import pytest

from tests.support.auth_server import APP_CLIENT_ID, APP_REDIRECT_URI
from tests.support.browser import Browser, create_in_process_browser
from tests.support.oauth import OAuthClient

pytestmark = pytest.mark.sqlite_only


def test_login_page_sets_nosniff_base_uri_and_restricted_cookies(auth_server):
    headers = auth_server.http.get(f"{auth_server.issuer}/sign-in").headers

    assert headers["x-content-type-options"] == "nosniff"
    assert "base-uri 'none'" in headers["content-security-policy"]
    cookies = [set(cookie.split("; ")) for cookie in headers.get_list("set-cookie")]
    assert cookies
    assert all(
        {"HttpOnly", "SameSite=Lax"} <= attributes and "Path=/" not in attributes
        for attributes in cookies
    )


def test_request_without_csrf_cookie_or_with_nul_is_rejected(auth_server):
    url, browser = f"{auth_server.issuer}/sign-in", Browser(auth_server.issuer)
    fields = browser.open_page(url).forms[0].hidden_fields | {"username": "alice", "password": "x"}

    assert "has expired" in Browser(auth_server.issuer).post_form(url, fields).text
    assert "NUL" in browser.post_form(url, fields | {"username": "a\0"}).text
    assert "NUL" in browser.open_page(f"{auth_server.issuer}/approvals/a%00").text


def test_client_id_field_does_not_bypass_csrf_check(auth_server, client):
    for url in f"{auth_server.issuer}/sign-out", client.build_authorization_url():
        response = auth_server.http.post(url, data={"client_id": client.id, "decision": "allow"})
        assert response.status_code == 403


def test_host_redirect_applies_only_to_get_on_loopback_issuer(auth_server, make_auth_server):
    localhost_headers = {"Host": f"localhost:{auth_server.port}"}
    assert (
        auth_server.http.post(
            f"{auth_server.issuer}/sign-out", headers=localhost_headers
        ).status_code
        == 403
    )

    auth_server = make_auth_server(issuer="https://auth.example:8443").start()
    internal_headers = {"Host": "authz:8443"}
    assert (
        create_in_process_browser(auth_server)
        .http.get(f"{auth_server.issuer}/sign-in", headers=internal_headers)
        .status_code
        == 200
    )


def test_metrics_token_with_basic_scheme_is_rejected(auth_server):
    auth_server.update_settings(metrics={"token": "t" * 16})

    response = auth_server.http.get(
        f"{auth_server.issuer}/metrics", headers={"Authorization": f"Basic {'t' * 16}"}
    )

    assert response.status_code == 401


def test_page_outside_issuer_path_returns_404(make_auth_server):
    auth_server = make_auth_server(path="/auth").start()

    response = auth_server.http.get(f"http://127.0.0.1:{auth_server.port}/sign-in")

    assert (response.status_code, response.json()["error"]) == (404, "not_found")


def test_authorization_code_is_not_issued_without_consent_or_for_post_request(auth_server):
    client = OAuthClient(auth_server, redirect_uri=APP_REDIRECT_URI)
    browser, url = client.get_browser(), client.build_authorization_url()
    browser.log_in_user(f"{auth_server.issuer}/account")
    assert browser.open_page(url).find_form("decision")

    auth_server.update_settings(
        clients={"rules": [{"client": APP_CLIENT_ID, "skip_consent": True}]}
    )

    assert "code=" in browser.open_page(url).location
    assert browser.http.post(url).status_code == 403
