"""The page behind a connect URL, and the authorization at the provider."""

import pytest

from authz.common.clock import HOUR, MINUTE
from authz.errors import InvalidInputError
from authz.server.audit import SYSTEM_ACTOR
from authz.server.connections.api_keys import parse_api_key
from tests.support.browser import Browser
from tests.support.connected_accounts import ConnectionCaller, is_cached_copy_revoked
from tests.support.connection_providers import parse_query
from tests.support.users import add_user, list_audit_events


@pytest.mark.sqlite_only
def test_user_connects_and_mcp_server_obtains_the_token(caller, third_party):
    request = caller.obtain_credential()
    assert (request["state"], request["label"]) == ("required", "Vendor")
    assert caller.obtain_credential() == caller.watch_request(request) == request
    assert "Example App wants to use your Vendor account" in caller.open_connect_page().text

    callback_url = third_party.build_callback_url(caller.begin_authorization())
    page = caller.browser.open_page(callback_url)

    assert (page.url, "Vendor is connected" in page.text) == (request["url"], True)
    assert caller.watch_request(request) == {"state": "connected", "label": "Vendor"}
    status = caller.obtain_credential()
    assert (status["credential"], status["cache_ttl"]) == (third_party.access_token, 300)
    assert not is_cached_copy_revoked(caller.auth_server, status)
    events = [entry.event for entry in list_audit_events(caller.auth_server, "connection")]
    assert events == ["connection.connected", "connection.agreed"]
    # A repeated callback redeems nothing.
    assert caller.browser.open_page(callback_url).url == request["url"]
    assert len(third_party.list_requests("/token")) == 1


@pytest.mark.sqlite_only
def test_another_user_can_use_neither_the_link_nor_the_callback(caller, third_party):
    add_user(caller.auth_server, "bob")
    bob = ConnectionCaller(caller.mcp_server, third_party, username="bob")
    url, own_form = caller.obtain_credential()["url"], bob.open_connect_page().find_form("decision")
    callback_url = third_party.build_callback_url(caller.begin_authorization())

    pages = [
        bob.browser.open_page(callback_url),
        bob.browser.post_form(url, own_form.hidden_fields | {"decision": "connect"}),
        bob.browser.open_page(url),
    ]

    for page in pages:
        assert (page.status, "You are signed in as bob" in page.text) == (403, True)
        assert "alice" not in page.text
    assert not third_party.requests
    assert caller.obtain_credential()["state"] == bob.obtain_credential()["state"] == "required"
    login_page = bob.browser.submit_form(pages[-1], next=pages[-1].forms[0].hidden_fields["next"])
    assert bob.browser.log_in_user(login_page.url, "alice").url == url


@pytest.mark.sqlite_only
def test_callback_is_tied_to_browser_connection_and_time(caller, third_party):
    callback_url = third_party.build_callback_url(caller.begin_authorization())

    pages = [
        Browser(caller.auth_server.issuer).log_in_user(callback_url),
        caller.browser.open_page(callback_url.replace("/vendor/", "/search/")),
        caller.browser.open_page(callback_url + "x"),
    ]
    caller.auth_server.clock.advance_time(16 * MINUTE)
    pages.append(caller.browser.open_page(callback_url))

    for page in pages:
        assert (page.status, "Try again, and stay in one browser" in page.text) == (400, True)
    assert not third_party.requests


@pytest.mark.sqlite_only
def test_two_tabs_complete_in_either_order(caller, third_party):
    urls = [third_party.build_callback_url(caller.begin_authorization()) for _ in range(2)]
    assert "is connected" in caller.browser.open_page(urls[0]).text
    first_status = caller.obtain_credential()

    assert "is connected" in caller.browser.open_page(urls[1]).text

    status = caller.obtain_credential()
    assert status["credential"] == third_party.access_token != first_status["credential"]
    assert is_cached_copy_revoked(caller.auth_server, first_status)
    assert not is_cached_copy_revoked(caller.auth_server, status)


@pytest.mark.sqlite_only
def test_failed_authorization_says_what_to_do_and_ends_the_wait(caller, third_party):
    cases = [
        ({"error": "access_denied", "code": None}, None, 403, "You cancelled at Vendor"),
        ({"error": "invalid_scope", "error_description": "Call 555"}, None, 400, "invalid_scope"),
        ({"error": "Call 555"}, None, 400, "Vendor refused the request"),
        ({"code": None}, None, 400, "missing_code"),
        ({"code": ["one", "two"]}, None, 400, "duplicate_parameter"),
        ({"code": "unknown"}, None, 400, "did not accept the sign-in"),
        ({}, (502, b"", {}), 503, "Vendor is not responding"),
        ({}, (200, {"access_token": "a\r\nb"}, {}), 503, "Vendor is not responding"),
        ({}, (401, {"error": "invalid_client"}, {}), 503, "Tell an administrator"),
    ]
    for parameters, token_response, http_status, text in cases:
        third_party.responses["/token"] = token_response or third_party.handle_token_request
        request = caller.obtain_credential()
        assert caller.watch_request(request)["state"] == "required"

        url = third_party.build_callback_url(caller.begin_authorization(), **parameters)
        page = caller.browser.open_page(url)

        assert (page.status, text in page.text) == (http_status, True), page.text
        assert (request["url"] in page.links, "555" in page.text.split()) == (True, False)
        assert caller.watch_request(request)["state"] == "denied"
    assert len(list_audit_events(caller.auth_server, "connection.failed")) == len(cases) - 1


@pytest.mark.sqlite_only
def test_tokens_are_revoked_if_access_ends_while_the_code_is_redeemed(caller, third_party):
    def disable_user_and_respond(request):
        caller.auth_server.container.user_admin.disable_user(SYSTEM_ACTOR, "alice")
        return third_party.handle_token_request(request)

    third_party.responses["/token"] = disable_user_and_respond

    page = caller.browser.open_page(third_party.build_callback_url(caller.begin_authorization()))

    assert (page.status, third_party.access_token in third_party.revoked_tokens) == (404, True)
    assert caller.auth_server.container.connection_admin.list_connections() == []


@pytest.mark.sqlite_only
def test_denied_request_can_be_repeated_until_it_expires(caller):
    request = caller.obtain_credential()

    page = caller.browser.submit_form(caller.open_connect_page(), decision="deny")

    assert "You denied this request" in page.text
    assert "declined" in caller.watch_request(request)["description"]
    assert caller.obtain_credential() == request
    caller.auth_server.clock.advance_time(3 * HOUR)
    assert caller.watch_request(request) == {"state": "gone"}
    page = caller.browser.log_in_user(request["url"])
    assert (page.status, "Start again from your application" in page.text) == (404, True)
    caller.sign_in()
    assert caller.obtain_credential()["id"] != request["id"]


@pytest.mark.sqlite_only
def test_response_from_another_issuer_is_not_redeemed(caller, third_party):
    origin = third_party.origin
    settings = third_party.build_discovery_settings(
        authorization_response_iss_parameter_supported=True
    )
    caller.auth_server.update_settings(connections=[settings])

    for parameters in {}, {"iss": "https://other.example"}, {"iss": f"{origin}/", "error": "x"}:
        url = third_party.build_callback_url(caller.begin_authorization(), **parameters)
        assert "issuer_mismatch" in caller.browser.open_page(url).text
    assert not third_party.list_requests("/token")

    authorization_url = caller.begin_authorization()
    assert parse_query(authorization_url)["code_challenge_method"] == "S256"
    caller.browser.open_page(third_party.build_callback_url(authorization_url, iss=origin))
    assert caller.obtain_credential()["credential"] == third_party.access_token


@pytest.mark.sqlite_only
def test_page_shows_the_scopes_that_a_remote_mcp_server_selects(caller, third_party):
    settings = third_party.build_discovery_settings() | {"mcp_url": third_party.mcp_url}
    del settings["issuer"], settings["scopes"]
    caller.auth_server.update_settings(connections=[settings])
    assert "Permissions" not in caller.open_connect_page().text

    third_party.publish_resource(scopes_supported=["wiki:delete", "wiki:\u202edaer"])
    caller.auth_server.restart()
    text = caller.open_connect_page().text
    assert ("wiki:delete" in text, "\u202e" in text) == (True, False)

    caller.connect_account()  # The token response has no `scope`.
    assert "wiki:delete" in caller.open_account_page().text


@pytest.mark.sqlite_only
def test_api_key_is_stored_never_shown_and_can_be_replaced(caller):
    caller.name = "search"
    page = caller.browser.submit_form(
        caller.open_connect_page(), decision="connect", api_key="secret-one two"
    )
    assert (page.status, "secret-" in page.response.text) == (400, False)

    page = caller.browser.submit_form(page, decision="connect", api_key=" secret-first\n")

    status = caller.obtain_credential()
    assert ("Search is connected" in page.text, status["credential"]) == (True, "secret-first")
    rejection = caller.obtain_credential(rejected=status["version"])
    assert rejection["state"] == "rejected"
    page = caller.browser.open_page(rejection["url"])
    assert "Search did not accept your key" in page.text
    assert caller.obtain_credential() == status
    caller.browser.submit_form(page, decision="connect", api_key="secret-second")
    assert caller.obtain_credential(rejected=status["version"])["credential"] == "secret-second"
    assert is_cached_copy_revoked(caller.auth_server, status)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff\tk_1=\u200b\r\n",
        '"k_1="',
        "\u201ck_1=\u201d",
        "\u00a0Bearer k_1=",
        "'Authorization: bearer k_1='",
    ],
)
def test_pasted_api_key_is_trimmed(text):
    assert parse_api_key(text) == "k_1="


@pytest.mark.parametrize("text", ["", '""', "k\r\nHost: x", "k 1", "k\u2026", "k\x7f", "k" * 8193])
def test_api_key_that_is_unsafe_in_a_header_is_rejected(text):
    with pytest.raises(InvalidInputError, match="API key"):
        parse_api_key(text)
