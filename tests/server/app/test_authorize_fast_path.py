"""The fast path for authorization requests that need no login or consent page.

The fast path bypasses Flask, but must apply the same checks as the Flask view.
"""

import pytest

from tests.support.auth_server import APP_REDIRECT_URI
from tests.support.browser import create_in_process_browser
from tests.support.oauth import OAuthClient, parse_url_query
from tests.support.users import add_user

pytestmark = pytest.mark.sqlite_only


@pytest.fixture
def client(auth_server):
    client = OAuthClient(auth_server, redirect_uri=APP_REDIRECT_URI)
    client.obtain_tokens(scope="notes:read")
    return client


def send_authorization_request(client, method="GET", **parameters):
    return client.get_browser().http.request(method, client.build_authorization_url(**parameters))


def is_code_redirect(response):
    return response.headers.get("location", "").startswith(f"{APP_REDIRECT_URI}?code=")


@pytest.mark.parametrize("issuer", ["http://127.0.0.1:9000", "https://auth.example/tenant"])
def test_fast_path_bypasses_flask_and_returns_same_headers(make_auth_server, issuer):
    auth_server = make_auth_server(issuer=issuer)
    auth_server.restart()
    add_user(auth_server)
    browser = create_in_process_browser(auth_server)
    auth_server.http = browser.http
    client = OAuthClient(auth_server, redirect_uri=APP_REDIRECT_URI)
    browser.complete_authorization(client.build_authorization_url())

    flask_response = browser.http.get(client.build_authorization_url(max_age="600"))
    auth_server.app.flask_app.wsgi_app = None
    fast_path_response = browser.http.get(client.build_authorization_url(state="a b/+%="))

    assert is_code_redirect(flask_response)
    assert fast_path_response.status_code == flask_response.status_code == 303
    header_names = set(flask_response.headers) - {"location", "content-type"}
    assert {name: fast_path_response.headers[name] for name in header_names} == {
        name: flask_response.headers[name] for name in header_names
    }
    redirect_query = parse_url_query(fast_path_response.headers["location"])
    assert (redirect_query["state"], redirect_query["iss"]) == ("a b/+%=", issuer)
    assert client.redeem_code(redirect_query["code"]).status == 200


def test_fast_path_does_not_skip_login_requested_by_client(auth_server, client):
    add_user(auth_server, "bob")
    bob_id_token = client.obtain_tokens("bob", scope="openid")["id_token"]
    client.request_code(scope="openid")
    auth_server.clock.advance_time(100)

    assert is_code_redirect(send_authorization_request(client, scope="openid"))
    for oidc_parameters in {"max_age": "50"}, {"prompt": "login"}, {"id_token_hint": bob_id_token}:
        assert (
            "/sign-in?"
            in send_authorization_request(client, scope="openid", **oidc_parameters).headers[
                "location"
            ]
        )


def test_fast_path_does_not_skip_newly_required_second_factor(auth_server, client):
    auth_server.update_settings(sign_in={"second_factor": "required"})

    assert "/account/second-factor" in send_authorization_request(client).headers["location"]


def test_fast_path_does_not_accept_post_or_expired_session(auth_server, client):
    assert send_authorization_request(client, "POST").status_code == 403

    auth_server.clock.advance_time(auth_server.container.settings.sign_in.session_ttl + 1)

    assert "/sign-in?" in send_authorization_request(client).headers["location"]


def test_invalid_request_falls_back_to_flask_and_is_logged_once(client, caplog):
    caplog.set_level("INFO", "authz")

    unlisted_uri_response = send_authorization_request(
        client, redirect_uri="https://app.example/unregistered"
    )
    plain_pkce_response = send_authorization_request(client, code_challenge_method="plain")

    assert (unlisted_uri_response.status_code, unlisted_uri_response.headers.get("location")) == (
        400,
        None,
    )
    assert parse_url_query(plain_pkce_response.headers["location"])["error"] == "invalid_request"
    assert caplog.text.count("request.refused") == 2
