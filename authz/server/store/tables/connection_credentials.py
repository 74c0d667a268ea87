"""Each user's encrypted credential for a connection, and the state of its refresh."""

from typing import Literal

import msgspec
from sqlalchemy import BigInteger, Column, Connection, Table, Text, bindparam, func, select, tuple_

from authz.server.store.columns import (
    EncryptedText,
    JsonText,
    build_upsert,
    fetch_all,
    fetch_one,
    table_metadata,
)
from authz.server.store.pagination import Listing
from authz.server.store.prepared import PreparedStatement
from authz.server.store.tables.users import users

connection_credentials = Table(
    "connection_credentials",
    table_metadata,
    Column("user_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("id", Text, nullable=False),
    Column("identity", Text, nullable=False),
    Column("ciphertext", EncryptedText, nullable=False),
    Column("generation", BigInteger, nullable=False),
    Column("scopes", JsonText, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("valid_until", BigInteger),
    Column("refresh_at", BigInteger),
    Column("rejected_at", BigInteger),
    Column("lease_id", Text),
    Column("locked_until", BigInteger, nullable=False),
    Column("failure", Text),
)

CredentialFailure = Literal[
    "outage", "configuration", "provider_changed", "invalid_grant", "unreadable"
]


class CredentialRecord(msgspec.Struct, frozen=True, kw_only=True):
    user_id: str
    # The connection's name in the settings.
    name: str
    # A random value, which changes when the user connects again.
    id: str
    # The connection's `identity` at the time when the user connected.
    identity: str
    ciphertext: str
    # The number of token responses that were stored after the first.
    generation: int = 0
    scopes: tuple[str, ...] = ()
    created_at: int
    # The expiry of the access token, if it is known.
    valid_until: int | None = None
    # The time at which a refresh is due. None if there is no refresh token.
    refresh_at: int | None = None
    # The time of the last rejection that caused a refresh.
    rejected_at: int | None = None
    # No refresh starts before `locked_until`. With a `lease_id`, a refresh is running until then.
    lease_id: str | None = None
    locked_until: int = 0
    # The cause of the last refresh's failure, or None after a success.
    failure: CredentialFailure | None = None

    @property
    def version(self) -> str:
        return f"{self.id}.{self.generation}"

    def is_expired(self, now: float) -> bool:
        return self.valid_until is not None and self.valid_until <= now

    def is_refresh_due(self, now: float) -> bool:
        return self.refresh_at is not None and self.refresh_at <= now

    def is_usable(self, identity: str, now: float) -> bool:
        """Return False if the user must connect again to use the connection with `identity`."""
        return (
            self.identity == identity
            and self.failure not in ("invalid_grant", "unreadable")
            and (self.refresh_at is not None or not self.is_expired(now))
        )


_SELECT_CREDENTIAL = select(connection_credentials).filter_by(
    user_id=bindparam("user_id"), name=bindparam("name")
)
_PREPARED_SELECT_CREDENTIAL = PreparedStatement(_SELECT_CREDENTIAL)


def get_credential(conn: Connection, user_id: str, name: str) -> CredentialRecord | None:
    return fetch_one(
        conn, CredentialRecord, _PREPARED_SELECT_CREDENTIAL, user_id=user_id, name=name
    )


def lock_credential(conn: Connection, user_id: str, name: str) -> CredentialRecord | None:
    """Lock the row until commit, and return it. Return None if it does not exist."""
    statement = _SELECT_CREDENTIAL.with_for_update()
    return fetch_one(conn, CredentialRecord, statement, user_id=user_id, name=name)


_SELECT_WITH_USERNAMES = (
    select(connection_credentials, users.c.username)
    .join(users, users.c.id == connection_credentials.c.user_id)
    .order_by(users.c.username, connection_credentials.c.name)
)


def list_credentials(
    conn: Connection, user_id: str | None, limit: int | None, after: tuple[str, str] | None = None
) -> list[tuple[CredentialRecord, str]]:
    """Return the records of `user_id` or of all users with their usernames, sorted by username.

    `after` is the username and the connection's name of the previous page's last record.
    """
    table = connection_credentials
    statement = _SELECT_WITH_USERNAMES
    if user_id is not None:
        statement = statement.where(table.c.user_id == user_id)
    if after:
        statement = statement.where(tuple_(users.c.username, table.c.name) > after)
    rows = conn.execute(statement.limit(limit))
    return [
        (msgspec.convert(row, CredentialRecord, from_attributes=True), row.username) for row in rows
    ]


def build_listing(name: str | None) -> Listing[CredentialRecord]:
    """Return the listing of the records of the connection `name`, or of all connections."""
    table = connection_credentials
    statement = select(table) if name is None else select(table).filter_by(name=name)
    return Listing(CredentialRecord, statement, (table.c.user_id, table.c.name))


def count_credentials(conn: Connection) -> dict[str, tuple[int, int]]:
    """Map each connection's name to its number of records, and of records with a failure."""
    columns = connection_credentials.c
    statement = select(columns.name, func.count(), func.count(columns.failure))
    rows = conn.execute(statement.group_by(columns.name).order_by(columns.name))
    return {name: (row_count, failure_count) for name, row_count, failure_count in rows}


def upsert_credential(conn: Connection, record: CredentialRecord) -> None:
    row, table = msgspec.structs.asdict(record), connection_credentials
    statement = build_upsert(conn, table).values(row)
    conn.execute(statement.on_conflict_do_update(index_elements=table.primary_key, set_=row))


def update_credential(conn: Connection, record: CredentialRecord, /, **values: object) -> bool:
    """Update the row if it has the `id` and `generation` of `record`. Return whether it has."""
    statement = connection_credentials.update().filter_by(
        user_id=record.user_id, name=record.name, id=record.id, generation=record.generation
    )
    return conn.execute(statement.values(values)).rowcount == 1


def delete_credentials(conn: Connection, /, **filters: str) -> list[CredentialRecord]:
    """Delete and return the records whose columns equal the values in `filters`."""
    statement = connection_credentials.delete().filter_by(**filters)
    return fetch_all(conn, CredentialRecord, statement.returning(connection_credentials))
