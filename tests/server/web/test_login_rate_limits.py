"""Login rate limits slow password guessing and do not let an attacker lock out a user."""

from contextlib import ExitStack

import pytest

from authz.server.store.tables.rate_limits import throttles
from authz.server.users.errors import RateLimitError
from authz.server.users.login_rate_limits import (
    ATTACK_FAILURE_THRESHOLD,
    ATTEMPT_WINDOW,
    MAX_ATTEMPTS_PER_IP,
    MAX_PASSWORD_ATTEMPTS,
    PROXY_LIMIT_FACTOR,
)
from authz.server.users.passwords import MAX_CONCURRENT_HASH_REQUESTS
from authz.server.users.sessions import LoginContext
from tests.support.browser import PASSWORD, create_in_process_browser
from tests.support.http import run_concurrently
from tests.support.users import add_user

sqlite_only = pytest.mark.sqlite_only

ATTACKER_IP, USER_IP, PROXY_IP = "203.0.113.7", "198.51.100.1", "10.0.0.1"


def attempt_login(auth_server, ip_address, username="alice", password=PASSWORD, forwarded_ip=None):
    browser = create_in_process_browser(auth_server, ip_address)
    if forwarded_ip:
        browser.http.headers["X-Forwarded-For"] = f"192.0.2.9, {forwarded_ip}"
    return browser.log_in_user(f"{auth_server.issuer}/account", username, password)


def record_failures(auth_server, ip_address, username="alice", count=1, forwarded_ip=None):
    """Record `count` failed password attempts directly, to avoid the cost of Argon2."""
    rate_limiter = auth_server.container.user_service.rate_limiter
    for _ in range(count):
        attempt = rate_limiter.count_password_attempt(
            username, LoginContext("browser-id", ip_address, "/", None, forwarded_ip)
        )
        auth_server.container.db.run_transaction(rate_limiter.record_failure, attempt)


def test_concurrent_password_attempts_cannot_exceed_limit(auth_server):
    pages = run_concurrently(
        MAX_PASSWORD_ATTEMPTS + 4,
        lambda _: attempt_login(auth_server, ATTACKER_IP, password="wrong password"),
    )

    assert sorted(page.status for page in pages) == [400] * MAX_PASSWORD_ATTEMPTS + [429] * 4


@sqlite_only
def test_rate_limit_blocks_correct_password_and_does_not_reveal_usernames(auth_server):
    for username in "alice", "unknown-user":
        record_failures(auth_server, ATTACKER_IP, username, MAX_PASSWORD_ATTEMPTS)

    known_user_page = attempt_login(auth_server, ATTACKER_IP, "Alice ")
    unknown_user_page = attempt_login(auth_server, ATTACKER_IP, "unknown-user")

    assert (known_user_page.status, known_user_page.text) == (
        unknown_user_page.status,
        unknown_user_page.text,
    )
    assert "Try again in 5 minutes" in known_user_page.text
    assert 0 < int(known_user_page.response.headers["retry-after"]) <= ATTEMPT_WINDOW
    auth_server.clock.advance_time(ATTEMPT_WINDOW)
    assert attempt_login(auth_server, ATTACKER_IP).status == 200


@sqlite_only
def test_distributed_failures_lower_limit_without_locking_out_user(auth_server):
    for index in range(ATTACK_FAILURE_THRESHOLD):
        record_failures(auth_server, f"203.0.113.{index + 10}")

    statuses = [
        attempt_login(auth_server, ATTACKER_IP, password="wrong password").status for _ in range(3)
    ]

    assert statuses == [400, 400, 429]
    assert attempt_login(auth_server, USER_IP).status == 200


def test_known_browser_is_not_limited_by_failures_from_same_ip(auth_server):
    browser = create_in_process_browser(auth_server, USER_IP)
    account_page = browser.log_in_user(f"{auth_server.issuer}/account")
    record_failures(auth_server, USER_IP, count=MAX_PASSWORD_ATTEMPTS)

    assert attempt_login(auth_server, USER_IP).status == 429
    for logout_path in "/sign-out", "/sign-out-everywhere":
        browser.submit_form_by_action(account_page, logout_path)
        assert browser.log_in_user(f"{auth_server.issuer}/account").status == 200


@sqlite_only
def test_known_browser_has_separate_attempt_limit(auth_server):
    rate_limiter = auth_server.container.user_service.rate_limiter
    login_context = LoginContext("browser-id", USER_IP, "/")
    auth_server.container.db.run_transaction(
        rate_limiter.store_known_browser, add_user(auth_server, "bob"), login_context
    )
    record_failures(auth_server, USER_IP, "bob", MAX_PASSWORD_ATTEMPTS)

    with pytest.raises(RateLimitError):
        record_failures(auth_server, ATTACKER_IP, "bob")


@sqlite_only
def test_forwarded_ip_from_unlisted_proxy_is_limited_per_client_and_per_proxy(
    make_auth_server,
):
    auth_server = make_auth_server(issuer="https://auth.example").start()
    add_user(auth_server)
    record_failures(auth_server, PROXY_IP, count=MAX_PASSWORD_ATTEMPTS, forwarded_ip=ATTACKER_IP)
    statuses = [
        attempt_login(auth_server, PROXY_IP, forwarded_ip=ip_address).status
        for ip_address in (ATTACKER_IP, USER_IP)
    ]
    assert statuses == [429, 200]

    for index in range(MAX_PASSWORD_ATTEMPTS * (PROXY_LIMIT_FACTOR - 1)):
        record_failures(auth_server, PROXY_IP, forwarded_ip=f"2001:db8:{index}::1")
    assert attempt_login(auth_server, PROXY_IP, forwarded_ip=USER_IP).status == 429

    assert attempt_login(auth_server, PROXY_IP, "bob", forwarded_ip=USER_IP).status == 400
    # Only the proxy's per-IP counter includes the attempts for both usernames.
    proxy_counter_update = throttles.update().filter_by(
        attempts=MAX_PASSWORD_ATTEMPTS * PROXY_LIMIT_FACTOR + 1
    )
    auth_server.container.db.run_transaction(
        lambda conn: conn.execute(
            proxy_counter_update.values(attempts=MAX_ATTEMPTS_PER_IP * PROXY_LIMIT_FACTOR)
        )
    )
    assert attempt_login(auth_server, PROXY_IP, "bob", forwarded_ip=USER_IP).status == 429


@sqlite_only
def test_forwarded_ip_is_ignored_for_loopback_issuer(auth_server):
    record_failures(auth_server, PROXY_IP, count=MAX_PASSWORD_ATTEMPTS)
    assert attempt_login(auth_server, PROXY_IP, forwarded_ip=USER_IP).status == 429


@sqlite_only
def test_forwarded_ip_is_ignored_with_public_peer_trusted_proxies_or_direct_tls(make_auth_server):
    auth_server, public_ip = make_auth_server(issuer="https://auth.example").start(), "2600::1"
    (auth_server.directory / "tls.pem").touch()
    for ip_address in public_ip, PROXY_IP:
        record_failures(auth_server, ip_address, count=MAX_PASSWORD_ATTEMPTS)

    assert attempt_login(auth_server, public_ip, forwarded_ip=USER_IP).status == 429
    for server_settings in (
        {"trusted_proxies": ["10.9.9.9"]},
        {"tls_cert": "tls.pem", "tls_key": "tls.pem"},
    ):
        auth_server.update_settings(server=server_settings)
        assert attempt_login(auth_server, PROXY_IP, forwarded_ip=USER_IP).status == 429


@sqlite_only
def test_attempts_from_one_ip_are_limited_across_usernames(auth_server):
    for index in range(1, MAX_ATTEMPTS_PER_IP):
        record_failures(auth_server, f"2001:db8::{index:x}", f"name{index}")
    assert attempt_login(auth_server, "2001:db8::", "last-username").status == 400

    assert attempt_login(auth_server, "2001:db8::ffff:1").status == 429
    assert attempt_login(auth_server, "2001:db8:0:1::1").status == 200


@sqlite_only
def test_successful_login_resets_attempt_count(auth_server):
    record_failures(auth_server, USER_IP, count=MAX_PASSWORD_ATTEMPTS - 1)

    assert [attempt_login(auth_server, USER_IP).status for _ in range(2)] == [200, 200]


@sqlite_only
def test_hash_concurrency_limit_returns_503_without_blocking_token_endpoint(auth_server, client):
    tokens = client.obtain_tokens()

    with ExitStack() as exit_stack:
        for _ in range(MAX_CONCURRENT_HASH_REQUESTS):
            exit_stack.enter_context(
                auth_server.container.user_service.password_service.limit_concurrency()
            )
        overload_page = attempt_login(auth_server, USER_IP)
        assert client.refresh_tokens(tokens).status == 200

    assert (overload_page.status, overload_page.response.headers["retry-after"]) == (503, "2")
    assert overload_page.find_form("username", "password")
    assert attempt_login(auth_server, USER_IP).status == 200
