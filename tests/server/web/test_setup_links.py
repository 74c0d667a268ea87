"""Setup links for new users, account resets and the first administrator."""

import pytest

from tests.support.browser import Browser
from tests.support.http import run_concurrently
from tests.support.mfa import AuthenticatorApp
from tests.support.users import add_user

sqlite_only = pytest.mark.sqlite_only

NEW_PASSWORD = "replacement password"


def redeem_link(auth_server, link, password=NEW_PASSWORD, **fields):
    browser = Browser(auth_server.issuer)
    return browser.submit_form(
        browser.open_page(link), **{"password": password, "repeat": password} | fields
    )


def test_concurrent_setup_link_redemptions_set_password_once(auth_server):
    link = auth_server.run_cli("users", "add", "bob").split()[-1]
    browsers = [Browser(auth_server.issuer) for _ in range(4)]
    form_pages = [browser.open_page(link) for browser in browsers]

    pages = run_concurrently(
        4,
        lambda index: browsers[index].submit_form(
            form_pages[index], password=f"{NEW_PASSWORD} {index}"
        ),
    )

    statuses = [page.status for page in pages]
    assert sorted(statuses) == [200, 410, 410, 410]
    accepted_password = f"{NEW_PASSWORD} {statuses.index(200)}"
    assert (
        "Signed in as bob"
        in Browser(auth_server.issuer)
        .log_in_user(auth_server.issuer, "bob", accepted_password)
        .text
    )


@sqlite_only
def test_rejected_password_does_not_consume_setup_link(auth_server):
    link = auth_server.run_cli("users", "add", "bobbybobby", "--json")["link"]

    assert "8 to 1024 characters" in redeem_link(auth_server, link, "short").text
    assert "differ from the username" in redeem_link(auth_server, link, "BobbyBobby").text
    assert "two passwords differ" in redeem_link(auth_server, link, repeat="something else").text
    assert "Signed in as bobbybobby" in redeem_link(auth_server, link, username="alice").text


def test_setup_link_is_invalid_after_expiry_reset_or_user_deactivation(auth_server):
    links = [auth_server.run_cli("users", "add", name, "--json")["link"] for name in "abcd"]
    for command, name in ("reset", "a"), ("disable", "b"), ("enable", "b"), ("remove", "c"):
        auth_server.run_cli("users", command, name)

    assert [auth_server.http.get(link).status_code for link in links] == [410, 410, 410, 200]
    auth_server.clock.advance_time(24 * 3600)
    assert "Ask an administrator" in Browser(auth_server.issuer).open_page(links[3]).text


def test_reset_removes_second_factors_unless_keep_factors_is_set(auth_server):
    browser = Browser(auth_server.issuer)
    browser.log_in_user(auth_server.issuer)
    AuthenticatorApp(auth_server, browser)

    keep_factors_link = auth_server.run_cli("users", "reset", "alice", "--keep-factors", "--json")[
        "link"
    ]
    assert redeem_link(auth_server, keep_factors_link).find_form("code")

    reset_link = auth_server.run_cli("users", "reset", "alice", "--json")["link"]
    assert "Signed in as alice" in redeem_link(auth_server, reset_link).text


def test_first_admin_link_is_valid_only_until_admin_exists(auth_server):
    link, unused_link = (
        auth_server.container.setup_service.issue_first_administrator_link() for _ in range(2)
    )

    assert "is already in use" in redeem_link(auth_server, link, username="alice").text
    assert "Signed in as root Administrator" in redeem_link(auth_server, link, username="root").text
    assert auth_server.http.get(unused_link).status_code == 410


@sqlite_only
def test_first_admin_link_expires_and_is_bound_to_issuer(make_auth_server):
    auth_server, other_server = make_auth_server().start(), make_auth_server().start()
    link = auth_server.container.setup_service.issue_first_administrator_link()
    add_user(auth_server)

    assert (
        auth_server.http.get(link.replace(auth_server.issuer, other_server.issuer)).status_code
        == 410
    )
    assert auth_server.http.get(link).status_code == 200
    auth_server.clock.advance_time(15 * 60)
    assert auth_server.http.get(link).status_code == 410
