"""Browser login sessions."""

from collections.abc import Sequence

import msgspec
from sqlalchemy import BigInteger, Column, Connection, Table, Text, bindparam, func, select

from authz.common.devices import Device
from authz.server.store.columns import fetch_all, table_metadata
from authz.server.store.prepared import KeyListSelect
from authz.server.store.tables.users import User, build_user_id_column, users

sessions = Table(
    "sessions",
    table_metadata,
    Column("digest", Text, primary_key=True),
    build_user_id_column(index=True),
    Column("method", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("address", Text),
    Column("auth_time", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False, index=True),
    Column("browser_name", Text),
    Column("system_name", Text),
    Column("started_at", BigInteger),
)


class Session(msgspec.Struct, frozen=True, kw_only=True):
    # The HMAC of the session cookie's secret.
    digest: str
    user_id: str
    # The authentication method with which the user signed in.
    method: str
    # A hash of the destination for which the user signed in. The hash is cleared after use.
    purpose: str
    # The browser's IP address at sign-in.
    address: str | None
    auth_time: int
    expires_at: int
    # The remaining fields are None in a session from release 0.1.0.
    browser_name: str | None = None
    system_name: str | None = None
    # The time of the sign-in here. An identity provider's `auth_time` may be much earlier.
    started_at: int | None = None

    @property
    def signed_in_at(self) -> int:
        return self.started_at or self.auth_time

    @property
    def device(self) -> Device:
        return Device(
            browser_name=self.browser_name, system_name=self.system_name, address=self.address
        )


_SELECT_WITH_USERS = KeyListSelect(
    select(sessions, users).join_from(sessions, users), sessions.c.digest
)


def get_sessions_with_users(
    conn: Connection, digests: Sequence[str]
) -> dict[str, tuple[Session, User]]:
    """Return each stored session, even an expired one, and its user, by digest."""
    return {
        row["digest"]: (msgspec.convert(row, Session), msgspec.convert(row, User))
        for row in _SELECT_WITH_USERS.fetch_rows(conn, digests)
    }


def find_session_with_user(
    conn: Connection, digest: str, now: float
) -> tuple[Session, User] | None:
    """Return the unexpired session with `digest` and its user, or None."""
    result = get_sessions_with_users(conn, [digest]).get(digest)
    return result if result and result[0].expires_at > now else None


_SELECT_BY_USER = (
    select(sessions)
    .where(sessions.c.user_id == bindparam("user_id"), sessions.c.expires_at > bindparam("now"))
    .order_by(func.coalesce(sessions.c.started_at, sessions.c.auth_time).desc())
    .limit(bindparam("limit"))
)


def list_user_sessions(conn: Connection, user_id: str, now: float, limit: int) -> list[Session]:
    """Return up to `limit` of the user's unexpired sessions, newest first."""
    return fetch_all(conn, Session, _SELECT_BY_USER, user_id=user_id, now=int(now), limit=limit)


def insert_session(conn: Connection, session: Session) -> None:
    conn.execute(sessions.insert(), msgspec.structs.asdict(session))


def delete_sessions(conn: Connection, **filters: str) -> int:
    """Delete the sessions whose columns equal the values in `filters`, and return their count."""
    return conn.execute(sessions.delete().filter_by(**filters)).rowcount


def delete_user_sessions(conn: Connection, user_id: str, except_digest: str) -> None:
    conn.execute(
        sessions.delete().filter_by(user_id=user_id).where(sessions.c.digest != except_digest)
    )


def update_session(conn: Connection, digest: str, /, **values: str) -> None:
    conn.execute(sessions.update().filter_by(digest=digest).values(values))
