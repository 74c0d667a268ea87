"""Requests that run concurrently with an uncommitted change, on PostgreSQL."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from msgspec import Raw

from authz.errors import NotFoundError
from authz.protocol.approval import Call
from authz.server.app.services import ProtocolServices
from authz.server.approvals.requests import ApprovalRequest
from authz.server.audit import SYSTEM_ACTOR
from authz.server.store import revocation_ids
from authz.server.store.tables import clients, credentials, users
from authz.server.store.tables.external_identities import ExternalSubject, UpstreamClaims
from authz.server.users.errors import UserDisabledError
from authz.server.users.external import MappedAttributes
from authz.server.users.sessions import LoginContext
from authz.server.wsgi.errors import OAuthRequestError
from tests.support.assertions import IDP_ISSUER, AssertionIssuer, send_assertion
from tests.support.auth_server import APP_CLIENT_ID, NOTES_RESOURCE
from tests.support.browser import PASSWORD, Browser
from tests.support.clients import create_client
from tests.support.mfa import AuthenticatorApp, PasskeyDevice, use_localhost_issuer
from tests.support.processes import wait_until
from tests.support.races import BLOCKED_LOCK_COUNT_QUERY, run_during_write
from tests.support.users import add_user

pytestmark = pytest.mark.sqlite_only


@pytest.fixture
def auth_server(make_auth_server, postgres):
    auth_server = use_localhost_issuer(
        make_auth_server(database=postgres.create_database())
    ).start()
    add_user(auth_server)
    return auth_server


def race_request_with_change(
    auth_server, send_request, apply_change, acquire_lock=None, username="alice"
):
    """Return the result of `send_request()` when it races with `apply_change(conn, user)`.

    A transaction locks the row of `username` and calls `acquire_lock(conn)`, if provided. Once the
    request has finished or is blocked on a lock, the transaction applies the change and commits.
    """
    db, lock_acquired, can_commit = auth_server.container.db, threading.Event(), threading.Event()

    def lock_and_apply_change(conn):
        user = users.lock_user(conn, users.get_user_by_username(conn, username).id)
        if acquire_lock:
            acquire_lock(conn)
        lock_acquired.set()
        can_commit.wait(30)
        apply_change(conn, user)

    with ThreadPoolExecutor() as pool:
        change_future = pool.submit(db.run_transaction, lock_and_apply_change)
        lock_acquired.wait(30)
        request_future = pool.submit(send_request)
        wait_until(
            lambda: (
                request_future.done()
                or db.run_query(lambda conn: conn.scalar(BLOCKED_LOCK_COUNT_QUERY))
            )
        )
        can_commit.set()
        change_future.result()
        return request_future.result()


def make_access_revoker(auth_server):
    return lambda conn, user: auth_server.container.user_admin.revoke_user_access(
        conn, SYSTEM_ACTOR, user, "signed_out"
    )


def test_requests_with_old_credentials_fail_after_concurrent_reset(auth_server):
    browser = Browser(auth_server.issuer)
    form_page = browser.log_in_user(f"{auth_server.issuer}/account/authenticator")
    with pytest.raises(AssertionError, match="You have been signed out"):
        race_request_with_change(
            auth_server,
            lambda: AuthenticatorApp(auth_server, browser, form_page.url),
            make_access_revoker(auth_server),
        )

    def rehash_password(conn, user):
        credentials.set_password_hash(
            conn,
            user.id,
            auth_server.container.user_service.password_service.hash_password(PASSWORD),
        )

    assert (
        "username or password is incorrect"
        in race_request_with_change(
            auth_server, lambda: browser.log_in_user(auth_server.issuer), rehash_password
        ).text
    )
    form_page = browser.log_in_user(f"{auth_server.issuer}/account/password")
    page = race_request_with_change(
        auth_server,
        lambda: browser.submit_form(form_page, current=PASSWORD, password="x" * 8),
        rehash_password,
    )
    assert "current password is incorrect" in page.text

    form_page = browser.open_page(auth_server.run_cli("users", "reset", "alice", "--json")["link"])
    page = race_request_with_change(
        auth_server,
        lambda: browser.submit_form(form_page, password=PASSWORD),
        make_access_revoker(auth_server),
    )
    assert page.status == 410


def test_first_admin_link_fails_after_concurrent_admin_creation(auth_server):
    browser, container = Browser(auth_server.issuer), auth_server.container
    form_page = browser.open_page(container.setup_service.issue_first_administrator_link())

    page = race_request_with_change(
        auth_server,
        lambda: browser.submit_form(form_page, username="second", password=PASSWORD),
        lambda conn, _: container.user_admin.insert_and_audit_user(
            conn, SYSTEM_ACTOR, container.user_admin.build_local_user("first", admin=True)
        ),
        acquire_lock=container.cache_revision.increment_revision,
    )

    assert page.status == 410


def test_passkey_login_fails_after_concurrent_counter_update(auth_server):
    browser, device = Browser(auth_server.issuer), PasskeyDevice()
    browser.log_in_user(auth_server.issuer)
    device.register_passkey(auth_server, browser)
    form_page = browser.open_page(f"{auth_server.issuer}/sign-in?fresh=1")

    page = race_request_with_change(
        auth_server,
        lambda: device.submit_assertion(browser, form_page, sign_count=5),
        lambda conn, _: credentials.record_passkey_use(
            conn, credentials.get_passkey(conn, device.id), 5, 0
        ),
    )

    assert page.status == 400


def test_consent_fails_after_concurrent_logout_everywhere(auth_server, client):
    auth_server.update_settings(
        clients={
            "rules": [{"client": APP_CLIENT_ID, "grants": ["authorization_code", "device_code"]}]
        }
    )
    browser = client.get_browser()
    device_authorization = client.post_to_endpoint("device_authorization", resource=NOTES_RESOURCE)

    for url in client.build_authorization_url(), device_authorization["verification_uri_complete"]:
        submit_consent = partial(browser.submit_form, browser.log_in_user(url), decision="allow")
        assert (
            "has just changed"
            in race_request_with_change(
                auth_server, submit_consent, make_access_revoker(auth_server)
            ).text
        )


def test_jwt_bearer_grant_fails_after_concurrent_logout_everywhere(auth_server):
    identity_provider, agent_client = (
        AssertionIssuer(auth_server, IDP_ISSUER),
        create_client(auth_server),
    )
    auth_server.update_settings(trusted_issuers=[identity_provider.build_settings("enterprise")])
    # The assertion in `request_token` is not newer than the assertion that creates the user, so
    # the request reads the user's row without a lock, before the logout commits.
    request_token = partial(
        send_assertion, agent_client, identity_provider.sign_id_jag(agent_client)
    )
    username = send_assertion(agent_client, identity_provider.sign_id_jag(agent_client)).claims[
        "preferred_username"
    ]

    assert (
        race_request_with_change(
            auth_server, request_token, make_access_revoker(auth_server), username=username
        ).error
        == "invalid_grant"
    )
    assert auth_server.run_cli("grants", "list", "--json") == []


def test_first_consent_fails_after_concurrent_client_block(auth_server, client):
    def block_client(conn, _):
        clients.insert_client(
            conn, auth_server.container.client_registry.build_cimd_row(APP_CLIENT_ID, "")
        )
        clients.update_client(conn, APP_CLIENT_ID, blocked=True)
        auth_server.container.revocation_service.revoke_client_access(
            conn, SYSTEM_ACTOR, "client_blocked", APP_CLIENT_ID
        )

    browser = client.get_browser()
    submit_consent = partial(
        browser.submit_form, browser.log_in_user(client.build_authorization_url()), decision="allow"
    )

    page = race_request_with_change(auth_server, submit_consent, block_client)

    assert page.location is None
    assert "has just changed" in page.text


def test_jwt_bearer_grant_fails_after_concurrent_client_revocation(auth_server):
    identity_provider, agent_client = (
        AssertionIssuer(auth_server, IDP_ISSUER),
        create_client(auth_server),
    )
    auth_server.update_settings(trusted_issuers=[identity_provider.build_settings("enterprise")])
    username = send_assertion(agent_client, identity_provider.sign_id_jag(agent_client)).claims[
        "preferred_username"
    ]

    def revoke_client(conn, _):
        auth_server.container.revocation_service.revoke_client_access(
            conn, SYSTEM_ACTOR, "revoked", agent_client.id
        )

    request_token = partial(
        send_assertion, agent_client, identity_provider.sign_id_jag(agent_client)
    )

    assert (
        race_request_with_change(auth_server, request_token, revoke_client, username=username).error
        == "invalid_grant"
    )
    assert auth_server.run_cli("grants", "list", "--json") == []


@pytest.mark.parametrize("owner_type", ["user", "client"])
def test_new_grants_do_not_starve_waiting_revocation(auth_server, owner_type):
    db, lock_acquired, can_commit = auth_server.container.db, threading.Event(), threading.Event()
    owner_id = (
        db.run_query(users.get_user_by_username, "alice").id
        if owner_type == "user"
        else create_client(auth_server).id
    )

    def lock_row_until_signaled(conn):
        revocation_ids.lock_revocation_id(conn, owner_type, owner_id)
        lock_acquired.set()
        can_commit.wait(30)

    with ThreadPoolExecutor() as pool:
        pool.submit(db.run_transaction, lock_row_until_signaled)
        lock_acquired.wait(30)
        pool.submit(
            db.run_transaction, revocation_ids.replace_revocation_id, owner_type, owner_id, "new"
        )
        wait_until(lambda: db.run_query(lambda conn: conn.scalar(BLOCKED_LOCK_COUNT_QUERY)))
        later_lock_future = pool.submit(
            db.run_transaction, revocation_ids.lock_revocation_id, owner_type, owner_id
        )
        wait_until(
            lambda: (
                later_lock_future.done()
                or db.run_query(lambda conn: conn.scalar(BLOCKED_LOCK_COUNT_QUERY)) > 1
            )
        )
        can_commit.set()

    assert later_lock_future.result() == "new"


def test_login_and_update_fail_after_concurrent_user_removal(auth_server):
    def remove_user(conn, user):
        users.delete_user(conn, user.id)

    browser, device = Browser(auth_server.issuer), PasskeyDevice()
    browser.log_in_user(auth_server.issuer)
    device.register_passkey(auth_server, browser)
    form_page = browser.open_page(f"{auth_server.issuer}/sign-in?fresh=1")
    assert (
        race_request_with_change(
            auth_server, lambda: device.submit_assertion(browser, form_page), remove_user
        ).status
        == 400
    )

    bob = add_user(auth_server, "bob")
    with pytest.raises(NotFoundError, match="was removed by a concurrent request"):
        race_request_with_change(
            auth_server,
            partial(auth_server.container.user_admin.disable_user, SYSTEM_ACTOR, "bob"),
            remove_user,
            None,
            "bob",
        )
    with pytest.raises(UserDisabledError):
        auth_server.container.db.run_transaction(
            auth_server.container.user_service.session_manager.create_session,
            bob.id,
            "password",
            LoginContext("", None, "/"),
        )


def test_concurrent_first_logins_of_external_identity_create_one_user(auth_server):
    db, attributes = auth_server.container.db, MappedAttributes("corp", UpstreamClaims(sub="1"))

    def upsert_user():
        return db.run_transaction(
            auth_server.container.user_service.external_identity_service.upsert_user,
            ExternalSubject(IDP_ISSUER, "", "1"),
            attributes,
        )

    first_user, second_user = run_during_write(db, upsert_user, upsert_user)

    assert first_user.id == second_user.id
    assert db.run_query(users.count_users, source="corp") == 1


def test_concurrent_approval_requests_cannot_exceed_max_pending(auth_server):
    auth_server.update_settings(approvals={"max_pending": 1})
    container, empty_object = auth_server.container, Raw(b"{}")
    access_token = container.development_token_issuer.issue_token(
        SYSTEM_ACTOR,
        container.db.run_query(users.get_user_by_username, "alice"),
        NOTES_RESOURCE,
        [],
    )
    token = ProtocolServices(container).token_verifier.verify_active_token(access_token).token

    def request_approval(tool_name):
        approval_request = ApprovalRequest(
            token, Call("tools/call", tool_name, empty_object, empty_object), None, SYSTEM_ACTOR
        )
        return ProtocolServices(container).approval_service.request_approval(approval_request, None)

    with pytest.raises(OAuthRequestError, match="limit of 1 pending approvals"):
        run_during_write(
            container.db, partial(request_approval, "a"), partial(request_approval, "b")
        )
