"""The console's grant and signing key pages."""

from types import SimpleNamespace

import pytest

from authz.common.clock import MINUTE
from tests.support.auth_server import APP_CLIENT_ID, FILES_RESOURCE
from tests.support.browser import PASSWORD
from tests.support.console import AdminBrowser, add_grant
from tests.support.oauth import OAuthClient, is_token_active
from tests.support.users import add_user, list_audit_events

sqlite_only = pytest.mark.sqlite_only


def find_revoke_links(page):
    return [link for link in page.links if "/revoke?" in link]


def test_revoking_filtered_grant_leaves_other_grants_active(auth_server, client, admin_browser):
    add_user(auth_server, "bob")
    other_token_sets = [
        client.obtain_tokens(),
        OAuthClient(auth_server, resource=FILES_RESOURCE).obtain_tokens("bob"),
    ]
    revoked_tokens = client.obtain_tokens("bob")

    [link] = find_revoke_links(
        admin_browser.open_page(
            "/grants", user="Bob", client=APP_CLIENT_ID, resource=client.resource
        )
    )
    admin_browser.submit_page_form(admin_browser.browser.open_page(link))

    access_tokens = [tokens["access_token"] for tokens in (*other_token_sets, revoked_tokens)]
    assert [is_token_active(auth_server, token) for token in access_tokens] == [True, True, False]
    assert admin_browser.browser.open_page(link).status == 404


@sqlite_only
def test_workload_grant_without_user_account_can_be_revoked(auth_server, admin_browser):
    workload = SimpleNamespace(id="workload:ci")
    grant = add_grant(auth_server, workload, workload.id)
    assert "workload:ci" in admin_browser.open_page("/grants").text

    page = admin_browser.run_action("/grants/revoke", grant.id)

    assert (page.status, "workload:ci" in page.text) == (200, False)


@sqlite_only
def test_key_rotation_preserves_tokens_and_key_revocation_invalidates_tokens(
    auth_server, client, admin_browser
):
    token = client.obtain_tokens()["access_token"]
    next_key_id, active_key_id = (key["id"] for key in auth_server.container.key_admin.list_keys())

    assert f"{next_key_id} signs from now on" in admin_browser.run_action("/keys/rotate").text
    assert is_token_active(auth_server, token)

    assert (
        "Revoke the retired key?" in admin_browser.open_page("/keys/revoke", id=active_key_id).text
    )
    assert active_key_id not in admin_browser.run_action("/keys/revoke", active_key_id).text
    assert not is_token_active(auth_server, token)


@sqlite_only
def test_second_rotation_before_key_propagation_is_rejected_unless_forced(
    auth_server, admin_browser
):
    admin_browser.run_action("/keys/rotate")

    error_page = admin_browser.run_action("/keys/rotate")
    assert (error_page.status, "Try again in" in error_page.text) == (400, True)

    admin_browser.submit_page_form(error_page, now="on")
    assert len(list_audit_events(auth_server, "key.rotated")) == 2


@sqlite_only
@pytest.mark.parametrize("path", ["", "/tenant/a"])
def test_form_from_stale_login_returns_to_confirmation_after_reauthentication(
    make_auth_server, path
):
    auth_server = make_auth_server(path=path).start()
    admin_browser = AdminBrowser(auth_server)
    form_page = admin_browser.open_page("/clients/block", id=APP_CLIENT_ID)
    auth_server.clock.advance_time(11 * MINUTE)

    login_page = admin_browser.submit_page_form(form_page)
    assert "The action was not performed" in login_page.text
    confirmation_page = admin_browser.browser.submit_form(
        login_page, username="root", password=PASSWORD
    )

    assert (confirmation_page.url, list_audit_events(auth_server, "client.blocked")) == (
        form_page.url,
        [],
    )
    assert "The client is blocked" in admin_browser.submit_page_form(confirmation_page).text
