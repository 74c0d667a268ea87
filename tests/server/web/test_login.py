"""Password login and sessions."""

import argon2
import pytest

from authz.server.store.tables import credentials, users
from authz.server.users.passwords import MAX_PASSWORD_LENGTH, PasswordService
from tests.support.browser import PASSWORD, Browser, create_in_process_browser
from tests.support.users import add_user, is_logged_in, list_audit_events

sqlite_only = pytest.mark.sqlite_only


def log_in_with_password(auth_server, browser=None, username="alice", password=PASSWORD):
    return (browser or Browser(auth_server.issuer)).log_in_user(
        f"{auth_server.issuer}/account", username, password
    )


def get_session_cookie(browser):
    return next(cookie for cookie in browser.http.cookies.jar if "session" in cookie.name)


def test_wrong_password_and_unknown_username_return_identical_responses(auth_server):
    auth_server.run_cli("users", "add", "unset")
    add_user(auth_server, "disabled")
    auth_server.run_cli("users", "disable", "disabled")
    usernames = "alice", "unknown-user", "unset", "disabled"

    pages = [
        log_in_with_password(auth_server, username=username, password="wrong password")
        for username in usernames
    ]

    assert len({(page.status, page.text) for page in pages}) == 1
    assert "username or password is incorrect" in pages[0].text
    assert "unknown-user" not in repr(list_audit_events(auth_server, "sign_in.failed"))
    assert len(list_audit_events(auth_server, "sign_in.failed")) == 4


def test_login_normalizes_unicode_in_username_and_password(auth_server):
    auth_server.run_cli("users", "add", "Zoë", "--password-stdin", input="crème brûlée 42")

    page = log_in_with_password(
        auth_server, username=" ZOE\u0308 ", password="cre\u0300me bru\u0302le\u0301e 42"
    )

    assert "Signed in as zoë" in page.text
    [entry] = list_audit_events(auth_server, "sign_in.succeeded")
    assert (entry.actor, entry.address) == ("person:zoë", "127.0.0.1")


def test_malformed_credentials_return_400(auth_server):
    for malformed_value in "a\0b", "\u202e\U0010ffff", "\ufdfa" * 3000, "", "' OR 1=1 --":
        assert log_in_with_password(auth_server, username=malformed_value).status == 400
        assert log_in_with_password(auth_server, password=malformed_value).status == 400


@sqlite_only
def test_login_upgrades_weak_password_hash(auth_server):
    db, weak_hash = auth_server.container.db, argon2.PasswordHasher(1, 8, 1).hash(PASSWORD)
    alice = db.run_query(users.get_user_by_username, "alice")
    db.run_transaction(credentials.set_password_hash, alice.id, weak_hash)

    assert "Signed in as alice" in log_in_with_password(auth_server).text
    assert db.run_query(credentials.get_password_hash, alice.id).startswith(
        "$argon2id$v=19$m=19456,t=2,"
    )


@sqlite_only
def test_login_creates_new_session_and_revokes_previous_session(auth_server):
    browser = Browser(auth_server.issuer)
    log_in_with_password(auth_server, browser)
    first_cookie = get_session_cookie(browser)
    old_session_browser = Browser(
        auth_server.issuer, cookies={first_cookie.name: first_cookie.value}
    )
    assert is_logged_in(old_session_browser, auth_server)

    browser.log_in_user(f"{auth_server.issuer}/sign-in?fresh=1")

    assert is_logged_in(browser, auth_server)
    assert not is_logged_in(old_session_browser, auth_server)


def test_logout_revokes_session_on_server(auth_server):
    browser = Browser(auth_server.issuer)
    account_page, cookie = log_in_with_password(auth_server, browser), get_session_cookie(browser)

    browser.submit_form_by_action(account_page, "/sign-out")

    assert not is_logged_in(
        Browser(auth_server.issuer, cookies={cookie.name: cookie.value}), auth_server
    )


def test_session_persists_across_restart_and_expires_after_ttl(auth_server):
    browser = Browser(auth_server.issuer)
    log_in_with_password(auth_server, browser)
    auth_server.restart()
    auth_server.clock.advance_time(12 * 3600 - 60)
    assert is_logged_in(browser, auth_server)

    auth_server.clock.advance_time(60)

    assert not is_logged_in(browser, auth_server)


@sqlite_only
def test_next_parameter_outside_issuer_redirects_to_account_page(auth_server):
    browser = Browser(auth_server.issuer)
    log_in_with_password(auth_server, browser)
    external_urls = ["https://evil.example", "//evil.example", "/\\evil.example", "@evil.example"]

    for next_path in [
        *external_urls,
        ".evil.example",
        "/../x",
        "/%2e%2e/x",
        "/a\r\nX: y",
        "/a?\n",
        "",
    ]:
        response = browser.http.get(f"{auth_server.issuer}/sign-in", params={"next": next_path})
        assert response.headers["location"] == f"{auth_server.issuer}/account"


@sqlite_only
def test_https_issuer_sets_secure_host_prefixed_cookies(make_auth_server):
    auth_server = make_auth_server(issuer="https://auth.example/tenant").start()
    add_user(auth_server)
    browser = create_in_process_browser(auth_server)

    page = log_in_with_password(auth_server, browser)

    assert page.url == "https://auth.example/tenant/account"
    assert "max-age" in page.response.headers["strict-transport-security"]
    cookies = list(browser.http.cookies.jar)
    assert len(cookies) == 2
    for cookie in cookies:
        assert cookie.name.startswith("__Host-")
        assert (cookie.secure, cookie.path, cookie.domain_specified) == (True, "/", False)
        assert cookie.has_nonstandard_attr("HttpOnly")
        assert cookie.get_nonstandard_attr("SameSite") == "Lax"


@sqlite_only
def test_disabling_passwords_blocks_all_local_account_access(auth_server, client):
    tokens = client.obtain_tokens()
    browser, pending_browser = Browser(auth_server.issuer), Browser(auth_server.issuer)
    log_in_with_password(auth_server, browser)
    login_page = pending_browser.open_page(f"{auth_server.issuer}/sign-in")
    link = auth_server.run_cli("users", "add", "bob", "--json")["link"]

    auth_server.update_settings(sign_in={"passwords": False})

    assert not is_logged_in(browser, auth_server)
    assert client.refresh_tokens(tokens).error == "invalid_grant"
    assert browser.open_page(f"{auth_server.issuer}/sign-in").find_form("password") is None
    assert (
        "accounts are disabled"
        in pending_browser.submit_form(login_page, username="alice", password=PASSWORD).text
    )
    assert "accounts are disabled" in browser.open_page(link).text
    assert "sign_in.passwords" in auth_server.invoke_cli("users", "add", "carol").stderr


@sqlite_only
def test_empty_development_server_shows_add_user_hint(make_auth_server):
    auth_server = make_auth_server().start()
    assert "authz users add" in Browser(auth_server.issuer).open_page(auth_server.issuer).text

    add_user(auth_server)

    assert "authz users add" not in Browser(auth_server.issuer).open_page(auth_server.issuer).text


def test_password_verification_for_unknown_user_still_computes_hash():
    hashed_passwords = []

    class RecordingPasswordService(PasswordService):
        def hash_password(self, password):
            hashed_passwords.append(password)

    assert not RecordingPasswordService().verify_password("wrong password", None)
    assert hashed_passwords == ["wrong password"]


@sqlite_only
def test_maximum_length_password_is_compared_in_full(auth_server):
    max_length_password = "x" * MAX_PASSWORD_LENGTH
    auth_server.run_cli("users", "add", "bob", "--password-stdin", input=max_length_password)

    passwords = max_length_password[:-1], f"{max_length_password}x", max_length_password
    assert [
        log_in_with_password(auth_server, None, "bob", password).status for password in passwords
    ] == [
        400,
        400,
        200,
    ]


@sqlite_only
def test_remaining_session_of_disabled_user_is_rejected(auth_server):
    browser = Browser(auth_server.issuer)
    log_in_with_password(auth_server, browser)
    db = auth_server.container.db

    db.run_transaction(
        users.update_user, db.run_query(users.get_user_by_username, "alice").id, disabled=True
    )

    assert not is_logged_in(browser, auth_server)
