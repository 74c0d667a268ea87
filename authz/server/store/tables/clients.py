"""Clients: pre-registered clients, DCR clients, and the CIMD clients that are in use."""

from collections.abc import Collection
from typing import Any, Literal

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Index,
    Table,
    Text,
    bindparam,
    func,
    literal,
    null,
    or_,
    select,
)

from authz.server.store.columns import (
    JsonText,
    build_list_condition,
    build_upsert,
    fetch_all,
    fetch_one,
    insert_record_if_absent,
    set_fill_factor,
    table_metadata,
)
from authz.server.store.pagination import Listing
from authz.server.store.prepared import PreparedStatement
from authz.server.store.search import build_search_condition, build_search_text

# "document" is a CIMD client, "created" is a pre-registered client, and "dynamic" is a DCR client.
ClientKind = Literal["document", "created", "dynamic"]

clients = Table(
    "clients",
    table_metadata,
    Column("id", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("mark", Text, nullable=False, key="revocation_id"),
    Column("approved", Boolean, nullable=False),
    Column("blocked", Boolean, nullable=False),
    Column("registration", Text),
    Column("copy", JsonText, key="cached_response"),
    Column("allowance", JsonText, nullable=False, key="permissions"),
    Column("secrets", JsonText, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    # A use that was written immediately, such as the first. `client_uses` may have a later use.
    Column("last_used_at", BigInteger),
    Column("expires_at", BigInteger, index=True),
    Column("search_text", Text),
    Index(None, "created_at", "id"),
    Index(None, "kind", "created_at", "id"),
)

# The uses that are written in batches. A page holds ten times as many of these rows as of clients.
# There is no foreign key, because PostgreSQL's check would lock, and so write, each client's row.
client_uses = Table(
    "client_uses",
    table_metadata,
    Column("client_id", Text, primary_key=True),
    Column("used_at", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)
set_fill_factor(client_uses, 50)


class CachedResponse(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The cached HTTP response from a URL, with the validators for a conditional request."""

    # The response body.
    text: str
    fetched_at: int
    fresh_until: int
    etag: str | None = None
    last_modified: str | None = None
    # The headers that determine the freshness lifetime, which a 304 response may omit.
    cache_headers: dict[str, str] = msgspec.field(default_factory=dict, name="lasting")


class ClientPermissions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The permissions that the operator assigned to a pre-registered client."""

    # The grant types that the operator enabled.
    grants: tuple[str, ...] = ()
    resources: tuple[str, ...] | None = None
    scopes: tuple[str, ...] | None = None
    # The resources for which this client is the resource server.
    served_resources: tuple[str, ...] = msgspec.field(default=(), name="serves")
    # The scopes that the client can obtain for the admin API and SCIM.
    admin_scopes: tuple[str, ...] = ()


class ClientSecretHash(msgspec.Struct, frozen=True, omit_defaults=True):
    # The HMAC of the client secret.
    digest: str
    # The expiry timestamp, which is set when a newer secret replaces this secret.
    until: int | None = None


class ClientRow(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    kind: ClientKind
    name: str
    # The ID that the client's new access tokens contain. Publishing it revokes those tokens.
    revocation_id: str
    approved: bool = False
    blocked: bool = False
    # The metadata (RFC 7591 §2) of a pre-registered or DCR client, as JSON.
    registration: str | None = None
    # The last valid response for a CIMD client's metadata document.
    cached_response: CachedResponse | None = None
    # The grant types, resources and scopes that the operator assigned.
    permissions: ClientPermissions = ClientPermissions()
    secrets: tuple[ClientSecretHash, ...] = ()
    created_at: int
    last_used_at: int | None = None
    # Set only for a DCR client that has never been used.
    expires_at: int | None = None


_LATER_USE = select(client_uses.c.used_at).where(
    client_uses.c.client_id == clients.c.id,
    client_uses.c.used_at > func.coalesce(clients.c.last_used_at, 0),
)
_SELECT_ROWS = select(
    *(clients.c[key] for key in ClientRow.__struct_fields__ if key != "last_used_at"),
    func.coalesce(_LATER_USE.scalar_subquery(), clients.c.last_used_at).label("last_used_at"),
)
# `+ 0` prevents the query planner from using the index on `expires_at`.
_SELECT_UNEXPIRED = _SELECT_ROWS.where(
    or_(clients.c.expires_at.is_(None), clients.c.expires_at + 0 > bindparam("now"))
)
_SELECT_BY_ID = PreparedStatement(_SELECT_UNEXPIRED.where(clients.c.id == bindparam("id")))
_SELECT_BY_IDS = _SELECT_UNEXPIRED.where(clients.c.id.in_(bindparam("ids", expanding=True)))
_CLEAR_EXPIRY = clients.update().where(clients.c.expires_at.is_not(None)).values(expires_at=null())
_CLEAR_EXPIRY_BY_ID = PreparedStatement(_CLEAR_EXPIRY.where(clients.c.id == bindparam("client_id")))


def get_client(conn: Connection, client_id: str, now: float) -> ClientRow | None:
    return fetch_one(conn, ClientRow, _SELECT_BY_ID, id=client_id, now=int(now))


def insert_client(conn: Connection, row: ClientRow) -> bool:
    """Insert `row`. Return False without modifying the table if a row with its ID exists."""
    search_text = build_search_text(row.id, row.name)
    return insert_record_if_absent(conn, clients, row, search_text=search_text)


def extend_expiry(conn: Connection, row: ClientRow, min_extension: int) -> bool:
    """Set the stored row's expiry to `row.expires_at`, and return whether it changed.

    The row is not changed if it has no expiry, or if its expiry would increase by `min_extension`
    seconds or less.
    """
    statement = (
        clients.update()
        .filter_by(id=row.id)
        .where(clients.c.expires_at + min_extension < row.expires_at)
        .values(expires_at=row.expires_at)
    )
    return conn.execute(statement).rowcount == 1


def get_or_insert_client(conn: Connection, row: ClientRow) -> ClientRow:
    insert_client(conn, row)
    return get_client(conn, row.id, row.created_at) or row


def update_client(conn: Connection, client_id: str, /, **values: Any) -> None:
    if "name" in values:
        values["search_text"] = build_search_text(client_id, values["name"])
    conn.execute(clients.update().filter_by(id=client_id).values(**values))


def record_uses(
    conn: Connection, client_ids: Collection[str], used_at: int, stale_before: int
) -> None:
    """Store `used_at` for each existing client whose stored use is before `stale_before`."""
    # Replicas write overlapping sets of rows. A common order prevents deadlocks.
    rows = select(clients.c.id, literal(used_at, BigInteger)).order_by(clients.c.id)
    rows = rows.where(build_list_condition(conn, clients.c.id, client_ids))
    statement = build_upsert(conn, client_uses).from_select(["client_id", "used_at"], rows)
    conn.execute(
        statement.on_conflict_do_update(
            index_elements=[client_uses.c.client_id],
            set_={"used_at": used_at},
            where=client_uses.c.used_at < stale_before,
        )
    )


def clear_expiries(conn: Connection, client_ids: Collection[str]) -> None:
    is_listed = build_list_condition(conn, clients.c.id, client_ids)
    conn.execute(_CLEAR_EXPIRY.where(is_listed))


def clear_expiry(conn: Connection, client_id: str) -> None:
    _CLEAR_EXPIRY_BY_ID.execute_write(conn, {"client_id": client_id})


def delete_client(conn: Connection, client_id: str) -> None:
    conn.execute(clients.delete().filter_by(id=client_id))
    conn.execute(client_uses.delete().filter_by(client_id=client_id))


def list_clients_by_ids(
    conn: Connection, client_ids: Collection[str], now: float
) -> list[ClientRow]:
    if not client_ids:
        return []
    return fetch_all(conn, ClientRow, _SELECT_BY_IDS, ids=list(client_ids), now=int(now))


def build_match_condition(conn: Connection, query: str) -> ColumnElement[bool]:
    """Return a condition that each word of `query` is in the client's ID or name."""
    return build_search_condition(conn, query, clients.c.search_text, clients.c.id, clients.c.name)


def build_listing(
    conn: Connection,
    now: float,
    *,
    kind: ClientKind | None = None,
    search: str | None = None,
    only_blocked: bool = False,
) -> Listing[ClientRow]:
    """Select the unexpired clients that match the filters, newest first."""
    statement = _SELECT_ROWS.where(func.coalesce(clients.c.expires_at, int(now) + 1) > int(now))
    if kind:
        statement = statement.where(clients.c.kind == kind)
    if only_blocked:
        statement = statement.where(clients.c.blocked)
    if search:
        statement = statement.where(build_match_condition(conn, search))
    sort_key = clients.c.created_at, clients.c.id
    return Listing(ClientRow, statement, sort_key, is_descending=True, sorts_matches=bool(search))


def list_clients(conn: Connection, now: float, /, **filters: Any) -> list[ClientRow]:
    """Return every row that `build_listing` selects with `filters`."""
    return build_listing(conn, now, **filters).fetch_rows(conn, None)
