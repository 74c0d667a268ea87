"""Locking and replacement of the revocation IDs of users and clients.

An access token contains the revocation IDs that its user and client had when it was issued.
"""

from typing import Literal

from sqlalchemy import Connection, bindparam, func, literal, select

from authz.server.store.prepared import PreparedStatement
from authz.server.store.tables.clients import clients
from authz.server.store.tables.users import users

_OWNER_TABLES = {"user": users, "client": clients}
OwnerType = Literal["user", "client"]
_SELECT_REVOCATION_ID = {
    owner_type: select(table.c.revocation_id).where(table.c.id == bindparam("id"))
    for owner_type, table in _OWNER_TABLES.items()
}
# PostgreSQL grants a shared row lock ahead of a waiting writer, so continuous token requests could
# starve a revocation. A user's row is therefore locked exclusively. A client has too many
# concurrent requests for an exclusive lock, so each request first acquires a shared advisory lock,
# which is granted in queue order.
_LOCK_REVOCATION_ID = {
    "user": PreparedStatement(_SELECT_REVOCATION_ID["user"].with_for_update()),
    "client": PreparedStatement(
        _SELECT_REVOCATION_ID["client"].with_for_update(read=True, key_share=True)
    ),
}
_ADVISORY_LOCK_KEY = func.hashtext(bindparam("id"))
_SHARED_ADVISORY_LOCK = PreparedStatement(
    select(func.pg_advisory_xact_lock_shared(_ADVISORY_LOCK_KEY))
)
_EXCLUSIVE_ADVISORY_LOCK = select(func.pg_advisory_xact_lock(_ADVISORY_LOCK_KEY))


def has_owner(conn: Connection, owner_type: OwnerType, owner_id: str) -> bool:
    """Return whether a user or client with `owner_id` exists."""
    return conn.scalar(select(_OWNER_TABLES[owner_type].c.id).filter_by(id=owner_id)) is not None


def lock_revocation_id(conn: Connection, owner_type: OwnerType, owner_id: str) -> str | None:
    """Lock the owner's row until commit. Return its revocation ID, or None if there is no row.

    The lock blocks `replace_revocation_id` and deletion of the row.
    """
    if _should_use_advisory_lock(conn, owner_type):
        _SHARED_ADVISORY_LOCK.fetch_rows(conn, {"id": owner_id})
    rows = _LOCK_REVOCATION_ID[owner_type].fetch_rows(conn, {"id": owner_id})
    return rows[0]["revocation_id"] if rows else None


def replace_revocation_id(
    conn: Connection, owner_type: OwnerType, owner_id: str, new_revocation_id: str
) -> str | None:
    """Store `new_revocation_id`. Return the previous ID, or None if the owner does not exist."""
    table = _OWNER_TABLES[owner_type]
    if _should_use_advisory_lock(conn, owner_type):
        conn.execute(_EXCLUSIVE_ADVISORY_LOCK, {"id": owner_id})
    locking_query = _SELECT_REVOCATION_ID[owner_type].with_for_update()
    old_revocation_id: str | None = conn.scalar(locking_query, {"id": owner_id})
    statement = table.update().where(table.c.id == owner_id)
    conn.execute(statement.values(revocation_id=new_revocation_id))
    return old_revocation_id


def _should_use_advisory_lock(conn: Connection, owner_type: OwnerType) -> bool:
    return owner_type == "client" and conn.dialect.name == "postgresql"


def replace_all_prefixes(conn: Connection, prefix: str) -> None:
    """Overwrite the start of every revocation ID with `prefix`. The suffixes remain distinct."""
    for table in _OWNER_TABLES.values():
        suffix = func.substr(table.c.revocation_id, len(prefix) + 1)
        conn.execute(table.update().values(revocation_id=literal(prefix).concat(suffix)))
