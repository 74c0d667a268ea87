"""Counts and lookups for list pages.

Each count stops at `limit`, so that its cost does not grow with the size of the table.
"""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, Table, bindparam, func, literal, select

from authz.server.store.columns import fetch_all
from authz.server.store.tables.audit import audit
from authz.server.store.tables.clients import clients
from authz.server.store.tables.grants import grants
from authz.server.store.tables.users import User, users

_SELECT_ANY_USER = select(users.c.id).limit(1)
_SELECT_CLIENT_IDS = select(clients.c.id).where(clients.c.id.in_(bindparam("ids", expanding=True)))
_SELECT_USERNAMES = select(users.c.id, users.c.username).where(
    users.c.id.in_(bindparam("ids", expanding=True))
)
# SQLite and PostgreSQL limit the number of parameters in a statement.
_MAX_IDS_PER_QUERY = 1000


def has_users(conn: Connection) -> bool:
    return conn.scalar(_SELECT_ANY_USER) is not None


def count_users(conn: Connection, limit: int) -> int:
    return _count_rows(conn, users, limit)


def count_clients(conn: Connection, limit: int, now: float) -> int:
    """Count the unexpired clients, up to `limit`."""
    return _count_rows(conn, clients, limit, func.coalesce(clients.c.expires_at, now + 1) > now)


def count_grants(conn: Connection, limit: int, now: float) -> int:
    """Count the redeemed, unexpired grants, up to `limit`."""
    return _count_rows(conn, grants, limit, grants.c.generation > 0, grants.c.expires_at > int(now))


def count_events(conn: Connection, limit: int, event: str, since: float) -> int:
    """Count the audit entries for `event` at or after the timestamp `since`, up to `limit`."""
    # The index on `at` gives the first ID, and the index on `(event, id)` serves the count.
    recent_ids = select(audit.c.id).where(audit.c.at >= int(since))
    first_id = conn.scalar(recent_ids.order_by(audit.c.at, audit.c.id).limit(1))
    if first_id is None:
        return 0
    return _count_rows(conn, audit, limit, audit.c.event == event, audit.c.id >= first_id)


def list_active_admins(conn: Connection, limit: int) -> list[User]:
    """Return up to `limit` administrators who are not disabled, sorted by username."""
    statement = select(users).filter_by(admin=True, disabled=False).limit(limit)
    return sorted(fetch_all(conn, User, statement), key=lambda user: user.username)


def get_usernames(conn: Connection, user_ids: Collection[str]) -> dict[str, str]:
    """Return usernames by user ID, omitting the IDs that do not exist."""
    ids = list(user_ids)
    usernames = {}
    for start in range(0, len(ids), _MAX_IDS_PER_QUERY):
        batch_ids = ids[start : start + _MAX_IDS_PER_QUERY]
        for user_id, username in conn.execute(_SELECT_USERNAMES, {"ids": batch_ids}):
            usernames[user_id] = username
    return usernames


def list_existing_ids(conn: Connection, ids: Collection[str]) -> set[str]:
    """Return the items of `ids` that identify a user or a client."""
    client_ids = conn.scalars(_SELECT_CLIENT_IDS, {"ids": list(ids)})
    return {*client_ids, *get_usernames(conn, ids)}


def _count_rows(
    conn: Connection, table: Table, limit: int, *conditions: ColumnElement[bool]
) -> int:
    limited_rows = select(literal(1)).select_from(table).where(*conditions).limit(limit).subquery()
    return conn.scalar(select(func.count()).select_from(limited_rows)) or 0
