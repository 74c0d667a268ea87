"""Helpers that create users and inspect sessions and audit events."""

import functools

from authz.server.audit import SYSTEM_ACTOR
from authz.server.store.tables import audit, credentials
from authz.server.users.passwords import PasswordService
from tests.support.browser import PASSWORD


@functools.cache
def _get_password_hash():
    return PasswordService().hash_password(PASSWORD)


def add_user(auth_server, username="alice", *, groups=(), admin=False):
    """Create a local user with the password PASSWORD, and return the User."""
    container = auth_server.container
    user = container.user_admin.build_local_user(username, groups=groups, admin=admin)

    def insert_rows(conn):
        container.user_admin.insert_and_audit_user(conn, SYSTEM_ACTOR, user)
        credentials.set_password_hash(conn, user.id, _get_password_hash())

    container.db.run_transaction(insert_rows)
    return user


def is_logged_in(browser, auth_server):
    return browser.open_page(f"{auth_server.issuer}/account").url == f"{auth_server.issuer}/account"


def list_audit_events(auth_server, event):
    """Return the audit log entries for `event`, newest first."""
    return auth_server.container.db.run_query(
        audit.list_entries, audit.AuditFilter(event=event), limit=1000
    )
