"""Login and account operations that start before an account change and finish after the change."""

from dataclasses import replace

import pytest

from authz.errors import ConflictError
from authz.server.login import local
from authz.server.store.tables import credentials, sessions, users
from authz.server.users.errors import LoginError
from authz.server.users.sessions import LoginContext
from authz.server.users.setup_links import InvalidSetupLinkError
from tests.support.browser import PASSWORD, create_in_process_browser
from tests.support.mfa import AuthenticatorApp
from tests.support.users import list_audit_events

pytestmark = pytest.mark.sqlite_only

LOGIN_CONTEXT = LoginContext(browser_id="browser", ip_address="192.0.2.1", destination="/account")


def test_mfa_challenge_is_consumed_by_first_valid_code(auth_server):
    browser = create_in_process_browser(auth_server)
    browser.log_in_user(f"{auth_server.issuer}/account")
    recovery_codes = AuthenticatorApp(auth_server, browser).recovery_codes
    challenge = auth_server.container.local_login.log_in_with_password(
        "alice", PASSWORD, LOGIN_CONTEXT
    )

    assert auth_server.container.local_login.log_in_with_otp(
        challenge, recovery_codes[0], LOGIN_CONTEXT
    ).session_secret
    with pytest.raises(local.LoginExpiredError):
        auth_server.container.local_login.log_in_with_otp(
            challenge, recovery_codes[1], LOGIN_CONTEXT
        )


def test_revoked_session_cannot_regenerate_recovery_codes(auth_server):
    session_secret = auth_server.container.local_login.log_in_with_password(
        "alice", PASSWORD, LOGIN_CONTEXT
    ).session_secret
    login_context = replace(LOGIN_CONTEXT, session_secret=session_secret)
    account = auth_server.container.account_service.open_account(
        auth_server.container.user_queries.find_user("alice"), login_context
    )

    auth_server.run_cli("users", "reset", "alice")

    with pytest.raises(ConflictError, match="signed out"):
        auth_server.container.account_service.regenerate_recovery_codes(account)


def test_first_admin_link_is_invalid_once_admin_exists(auth_server):
    link = auth_server.container.setup_service.issue_first_administrator_link()
    setup_token = link.partition("token=")[2]
    assert auth_server.container.setup_service.get_setup_link_user(setup_token) is None

    auth_server.container.db.run_transaction(
        users.update_user, auth_server.container.user_queries.find_user("alice").id, admin=True
    )

    with pytest.raises(InvalidSetupLinkError):
        auth_server.container.setup_service.get_setup_link_user(setup_token)


def test_password_reset_during_verification_fails_recheck(auth_server):
    alice, password_hash = auth_server.container.local_login.verify_credentials(
        "alice", PASSWORD, LOGIN_CONTEXT
    )

    auth_server.run_cli("users", "reset", "alice")

    with pytest.raises(local.InvalidCredentialsError):
        auth_server.container.db.run_transaction(
            local.lock_and_recheck_password, alice, password_hash
        )


def test_first_factor_revokes_other_sessions_and_removal_deletes_recovery_codes(auth_server):
    current_browser, other_browser = (
        create_in_process_browser(auth_server),
        create_in_process_browser(auth_server),
    )
    for browser in current_browser, other_browser:
        browser.log_in_user(f"{auth_server.issuer}/account")
    alice, db = auth_server.container.user_queries.find_user("alice"), auth_server.container.db

    AuthenticatorApp(auth_server, current_browser)
    assert len(db.run_query(sessions.list_user_sessions, alice.id, auth_server.clock(), 9)) == 1

    current_browser.submit_form_by_action(
        current_browser.open_page(f"{auth_server.issuer}/account"), "/authenticator/remove"
    )
    assert db.run_query(credentials.get_second_factors, alice.id).recovery_code_count == 0


def test_code_from_removed_authenticator_is_rejected_and_audited(auth_server):
    browser = create_in_process_browser(auth_server)
    browser.log_in_user(f"{auth_server.issuer}/account")
    authenticator = AuthenticatorApp(auth_server, browser)
    challenge = auth_server.container.local_login.log_in_with_password(
        "alice", PASSWORD, LOGIN_CONTEXT
    )
    auth_server.container.db.run_transaction(credentials.delete_authenticator, challenge.user.id)

    with pytest.raises(LoginError, match="code is incorrect"):
        auth_server.container.local_login.log_in_with_otp(
            challenge, authenticator.generate_next_code(), LOGIN_CONTEXT
        )
    failures = list_audit_events(auth_server, "sign_in.failed")
    assert [entry.detail["method"] for entry in failures] == ["totp"]
