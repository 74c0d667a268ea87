"""The audit log."""

from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Index,
    Table,
    Text,
    and_,
    bindparam,
    func,
    literal,
    literal_column,
    or_,
    select,
    text,
    type_coerce,
)

from authz.server.store.columns import JsonText, Serial, fetch_all, table_metadata
from authz.server.store.pagination import Listing
from authz.server.store.prepared import PreparedStatement
from authz.server.store.tables.clients import clients
from authz.server.store.tables.grants import grants
from authz.server.store.tables.users import users

audit = Table(
    "audit",
    table_metadata,
    Column("id", Serial, primary_key=True),
    Column("at", BigInteger, nullable=False, index=True),
    Column("event", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("address", Text),
    Column("person_id", Text, key="user_id"),
    Column("client_id", Text),
    Column("resource", Text),
    Column("detail", JsonText, nullable=False),
    Column("username", Text),
    Column("client_name", Text),
    Column("actor_person_id", Text, key="actor_user_id"),
    Column("actor_client_name", Text),
    Index(None, "event", "id"),
    Index(None, "user_id", "id"),
    Index(None, "client_id", "id"),
    sqlite_autoincrement=True,
)


class AuditEntry(msgspec.Struct, frozen=True):
    id: int
    # The timestamp of the event.
    at: int
    event: str
    # The initiator of the event, such as "client:<id>" or "system".
    actor: str
    # The actor's IP address.
    address: str | None
    user_id: str | None
    client_id: str | None
    resource: str | None
    # Fields that are specific to the event.
    detail: dict[str, Any]
    # The names at the time of the event, or None if they are unknown.
    username: str | None = None
    client_name: str | None = None
    # Set if the actor is a user, whose username another user may have later.
    actor_user_id: str | None = None
    # Set if the actor is a client other than `client_id`.
    actor_client_name: str | None = None


class AuditFilter(msgspec.Struct, frozen=True, kw_only=True):
    # A complete event name, or the prefix before its dot.
    event: str | None = None
    events: tuple[str, ...] | None = None
    user_ids: tuple[str, ...] | None = None
    client_ids: tuple[str, ...] | None = None
    resource: str | None = None
    # The name of each actor, with its user ID if it is a user.
    actors: tuple[tuple[str, str | None], ...] | None = None
    # Inclusive bounds on the timestamp.
    since: int | None = None
    until: int | None = None
    max_id: int | None = None


def _select_username(user_id: ColumnElement[str]) -> ColumnElement[str]:
    return select(users.c.username).where(users.c.id == user_id).scalar_subquery()


def _select_client_name(
    client_id: ColumnElement[str], *conditions: ColumnElement[bool]
) -> ColumnElement[str]:
    name = func.nullif(clients.c.name, literal_column("''"))
    return select(name).where(clients.c.id == client_id, *conditions).scalar_subquery()


def _select_user_id(username: ColumnElement[str]) -> ColumnElement[str]:
    return select(users.c.id).where(users.c.username == username).scalar_subquery()


# The names are subqueries, so that an entry costs the token endpoint only one statement.
_INSERT_ENTRY = PreparedStatement(
    audit.insert()
    .values(
        username=_select_username(bindparam("named_user_id")),
        client_name=_select_client_name(bindparam("named_client_id")),
        actor_user_id=_select_user_id(bindparam("actor_username")),
        actor_client_name=_select_client_name(bindparam("actor_client_id")),
    )
    .inline()
)
# An entry of release 0.1.0 may have no names. Only a CIMD client's name can have changed since.
_SELECT_ENTRIES = select(
    *(column for column in audit.c if column.key not in ("username", "client_name")),
    func.coalesce(audit.c.username, _select_username(audit.c.user_id)).label("username"),
    func.coalesce(
        audit.c.client_name, _select_client_name(audit.c.client_id, clients.c.kind != "document")
    ).label("client_name"),
)


def insert_entry(
    conn: Connection, *, actor: str, user_id: str | None, client_id: str | None, **values: object
) -> None:
    """Insert an entry with the current names of its actor, user and client."""
    values["user_id"] = values["named_user_id"] = user_id
    values["client_id"] = values["named_client_id"] = client_id
    values |= _bind_actor(actor, client_id)
    _INSERT_ENTRY.execute_write(conn, values)


def insert_grant_entries(
    conn: Connection,
    grant_ids: Collection[str] | None,
    grant_filters: dict[str, str],
    *,
    at: int,
    event: str,
    actor: str,
    address: str | None,
    reason: str,
    limit: int,
) -> None:
    """Insert an entry for each of the newest `limit` active grants that match `grant_filters`.

    If `grant_ids` is not None, only grants with these IDs match.
    """
    # Converts the JSON array ["a","b"] to the JSON string "a b".
    scopes = type_coerce(grants.c.scopes, Text)
    scope = func.replace(func.substr(scopes, 2, func.length(scopes) - 2), '","', " ", type_=Text)
    detail = '{"grant_id":"' + grants.c.id + '","scope":'
    detail += func.coalesce(func.nullif(scope, ""), '""', type_=Text)
    actor_fields = _bind_actor(actor, grant_filters.get("client_id"))
    values: dict[str, ColumnElement[Any]] = {
        "at": literal(at),
        "event": literal(event),
        "actor": literal(actor),
        "address": literal(address, Text),
        "user_id": grants.c.user_id,
        "client_id": grants.c.client_id,
        "resource": grants.c.resource,
        "detail": detail + f',"reason":{msgspec.json.encode(reason).decode()}}}',
        "username": _select_username(grants.c.user_id),
        "client_name": _select_client_name(grants.c.client_id),
        "actor_user_id": _select_user_id(literal(actor_fields["actor_username"], Text)),
        "actor_client_name": _select_client_name(literal(actor_fields["actor_client_id"], Text)),
    }
    rows = select(*values.values()).where(grants.c.generation > 0, grants.c.expires_at > at)
    rows = rows.where(*(grants.c[key] == value for key, value in grant_filters.items()))
    if grant_ids is not None:
        rows = rows.where(grants.c.id.in_(grant_ids))
    rows = rows.order_by(grants.c.created_at.desc(), grants.c.id.desc()).limit(limit)
    conn.execute(audit.insert().from_select(list(values), rows))


def _bind_actor(actor: str, client_id: str | None) -> dict[str, str | None]:
    actor_type, _, name = actor.partition(":")
    return {
        "actor": actor,
        "actor_username": name if actor_type == "person" else None,
        "actor_client_id": name if actor_type == "client" and name != client_id else None,
    }


def build_listing(filters: AuditFilter) -> Listing[AuditEntry]:
    """Select the entries that match `filters`, newest first."""
    statement = _SELECT_ENTRIES.where(*_build_conditions(filters))
    return Listing(AuditEntry, statement, (audit.c.id,), is_descending=True)


def list_entries(
    conn: Connection,
    filters: AuditFilter,
    *,
    limit: int | None,
    before_id: int | None = None,
    after_id: int | None = None,
    oldest_first: bool = False,
) -> list[AuditEntry]:
    """Return up to `limit` entries that match `filters`, with IDs within the exclusive bounds."""
    statement = _SELECT_ENTRIES.where(*_build_conditions(filters)).limit(limit)
    if before_id is not None:
        statement = statement.where(audit.c.id < before_id)
    if after_id is not None:
        statement = statement.where(audit.c.id > after_id)
    order = audit.c.id if oldest_first else audit.c.id.desc()
    return fetch_all(conn, AuditEntry, statement.order_by(order))


def _build_conditions(filters: AuditFilter) -> Iterator[ColumnElement[bool]]:
    if event := filters.event:
        has_prefix = audit.c.event.startswith(f"{event}.", autoescape=True)
        yield audit.c.event == event if "." in event else has_prefix
    for column, values in (
        (audit.c.event, filters.events),
        (audit.c.user_id, filters.user_ids),
        (audit.c.client_id, filters.client_ids),
    ):
        if values is not None:
            yield column.in_(values)
    if filters.resource:
        yield audit.c.resource == filters.resource
    if filters.actors is not None:
        user_ids = [user_id for _, user_id in filters.actors if user_id]
        yield and_(
            audit.c.actor.in_({name for name, _ in filters.actors}),
            or_(audit.c.actor_user_id.is_(None), audit.c.actor_user_id.in_(user_ids)),
        )
    if filters.max_id is not None:
        yield audit.c.id <= filters.max_id
    # `+ 0` prevents the query planner from using the index on `at`. With that index, the query for
    # each page would sort all remaining entries.
    if filters.since is not None:
        yield audit.c.at + 0 >= filters.since
    if filters.until is not None:
        yield audit.c.at + 0 <= filters.until


def get_last_committed_id(conn: Connection) -> int:
    """Return an ID up to which all entries are committed. `conn` must be in a write transaction."""
    if conn.dialect.name == "postgresql":
        # IDs can commit out of order, so wait for the inserts that are in progress.
        conn.execute(text("LOCK TABLE audit IN SHARE MODE"))
    return conn.scalar(select(func.max(audit.c.id))) or 0


def list_entries_by_events(
    conn: Connection, events: Collection[str], since: int
) -> list[AuditEntry]:
    statement = _SELECT_ENTRIES.where(audit.c.event.in_(events), audit.c.at >= since)
    return fetch_all(conn, AuditEntry, statement.order_by(audit.c.id))


def list_event_names(conn: Connection) -> list[str]:
    """Return the distinct events, with one index lookup for each instead of a scan."""
    names = select(func.min(audit.c.event).label("name")).cte(recursive=True)
    next_name = select(func.min(audit.c.event)).where(audit.c.event > names.c.name)
    names = names.union_all(select(next_name.scalar_subquery()).where(names.c.name.is_not(None)))
    return [name for name in conn.scalars(select(names.c.name)) if name]


def count_events_since(conn: Connection, since: int) -> dict[str, int]:
    """Return the number of entries per event name, at or after the timestamp `since`."""
    # Grouping by an expression prevents SQLite from scanning the entire index on `event`.
    event = audit.c.event.concat(literal_column("''"))
    statement = select(event, func.count()).where(audit.c.at >= since).group_by(event)
    return {name: count for name, count in conn.execute(statement)}  # noqa: C416
