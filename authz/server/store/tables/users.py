"""Users, both local and federated. The SQL name of the table is `people`."""

from collections.abc import Collection
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    ForeignKey,
    Table,
    Text,
    bindparam,
    false,
    func,
    or_,
    select,
    type_coerce,
)

from authz.server.store.columns import (
    JsonText,
    fetch_all,
    fetch_one,
    insert_record_if_absent,
    table_metadata,
)
from authz.server.store.pagination import Listing
from authz.server.store.prepared import PreparedStatement
from authz.server.store.search import build_search_condition, build_search_text

LOCAL_SOURCE = "local"

users = Table(
    "people",
    table_metadata,
    Column("id", Text, primary_key=True),
    Column("username", Text, nullable=False, unique=True),
    Column("source", Text, nullable=False),
    Column("name", Text),
    Column("email", Text),
    Column("groups", JsonText, nullable=False),
    Column("admin", Boolean, nullable=False, index=True),
    Column("disabled", Boolean, nullable=False),
    Column("mark", Text, nullable=False, key="revocation_id"),
    Column("created_at", BigInteger, nullable=False),
    Column("signed_in_at", BigInteger),
    Column("search_text", Text),
    Column("custom_claims", Text),
    Column("auditor", Boolean, nullable=False, server_default=false()),
)
# The columns of a `User`.
USER_COLUMNS = [column for column in users.c if column is not users.c.search_text]
_SEARCHED_COLUMNS = users.c.username, users.c.name, users.c.email


class User(msgspec.Struct, frozen=True, kw_only=True):
    # A random ID with the prefix "u_".
    id: str
    # A local username never contains a colon, which reserves "<source>:<name>" for external users.
    username: str
    # LOCAL_SOURCE, or the external source that authenticates the user. Only local users have
    # passwords, second factors and setup links.
    source: str = LOCAL_SOURCE
    name: str | None = None
    email: str | None = None
    # Stored in the same row as `revocation_id`, so that no token combines outdated groups with a
    # new revocation ID.
    groups: tuple[str, ...] = ()
    admin: bool = False
    # An auditor can read every console page, and can change nothing.
    auditor: bool = False
    disabled: bool = False
    # The ID that the user's new access tokens contain. Publishing it revokes those tokens.
    revocation_id: str
    created_at: int
    signed_in_at: int | None = None
    # The result of `encode_custom_claims`. It is in this row for the same reason as `groups`.
    custom_claims: str | None = None

    @property
    def is_local(self) -> bool:
        return self.source == LOCAL_SOURCE

    @property
    def has_console_access(self) -> bool:
        return self.admin or self.auditor


def build_user_id_column(**options: Any) -> Column[str]:
    """Return a `user_id` foreign key column. Deleting a user deletes the referencing rows."""
    foreign_key = ForeignKey(users.c.id, ondelete="CASCADE")
    return Column("person_id", Text, foreign_key, key="user_id", nullable=False, **options)


_SELECT_BY_ID = select(*USER_COLUMNS).where(users.c.id == bindparam("id"))
_SELECT_BY_USERNAME = select(users).where(users.c.username == bindparam("username"))
_SELECT_BY_IDS = select(users).where(users.c.id.in_(bindparam("ids", expanding=True)))
_GET_USER = PreparedStatement(_SELECT_BY_ID)
_LOCK_USER = PreparedStatement(_SELECT_BY_ID.with_for_update())


def get_user(conn: Connection, user_id: str) -> User | None:
    return fetch_one(conn, User, _GET_USER, id=user_id)


def get_users_by_id(conn: Connection, user_ids: Collection[str]) -> dict[str, User]:
    return {user.id: user for user in fetch_all(conn, User, _SELECT_BY_IDS, ids=list(user_ids))}


def lock_user(conn: Connection, user_id: str) -> User | None:
    """Lock the user's row until commit. Return the user, or None if `user_id` does not exist."""
    return fetch_one(conn, User, _LOCK_USER, id=user_id)


def lock_users(conn: Connection, user_ids: Collection[str]) -> None:
    """Lock the rows of `user_ids` until commit."""
    statement = select(users.c.id).where(users.c.id.in_(user_ids)).order_by(users.c.id)
    conn.execute(statement.with_for_update()).all()


def get_user_by_username(conn: Connection, username: str) -> User | None:
    return fetch_one(conn, User, _SELECT_BY_USERNAME, username=username)


def insert_user(conn: Connection, user: User) -> bool:
    """Insert `user`. Return False if its ID or username already exists."""
    search_text = build_search_text(user.username, user.name, user.email)
    return insert_record_if_absent(conn, users, user, search_text=search_text)


def update_user(conn: Connection, user_id: str, /, **values: object) -> None:
    statement = users.update().filter_by(id=user_id)
    conn.execute(statement.values(values))
    if any(column.key in values for column in _SEARCHED_COLUMNS):
        for row in conn.execute(select(*_SEARCHED_COLUMNS).filter_by(id=user_id)).all():
            conn.execute(statement.values(search_text=build_search_text(*row)))


def delete_user(conn: Connection, user_id: str) -> None:
    conn.execute(users.delete().filter_by(id=user_id))


def count_users(conn: Connection, /, **filters: object) -> int:
    """Count the users whose columns equal the values in `filters`."""
    return conn.scalar(select(func.count()).select_from(users).filter_by(**filters)) or 0


def build_match_condition(conn: Connection, query: str) -> ColumnElement[bool]:
    """Return a condition that each word of `query` is in the username, name or email address."""
    return build_search_condition(conn, query, users.c.search_text, *_SEARCHED_COLUMNS)


def build_listing(
    conn: Connection, *, search: str | None = None, groups: Collection[str] | None = None
) -> Listing[User]:
    """Select the users who match `search` and are in one of `groups`, sorted by username."""
    statement = select(users)
    if search:
        statement = statement.where(build_match_condition(conn, search))
    if groups is not None:
        # LIKE is unsuitable, because it is case-insensitive on SQLite.
        groups_json = type_coerce(users.c.groups, Text)
        conditions = (
            func.replace(groups_json, msgspec.json.encode(group).decode(), "") != groups_json
            for group in groups
        )
        statement = statement.where(or_(false(), *conditions))
    return Listing(User, statement, (users.c.username,), sorts_matches=bool(search))


def has_member(conn: Connection, group: str) -> bool:
    if not group.isprintable():
        return False
    statement = build_listing(conn, groups=[group]).statement
    return conn.execute(statement.limit(1)).first() is not None


def count_users_by_group(conn: Connection) -> dict[str, int]:
    member_counts: dict[str, int] = {}
    statement = select(users.c.groups, func.count()).group_by("groups")
    for groups, user_count in conn.execute(statement):
        for group in groups:
            member_counts[group] = member_counts.get(group, 0) + user_count
    return dict(sorted(member_counts.items()))
