"""Fixed-window rate limit counters, shared by all replicas."""

from functools import cache

import msgspec
from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Executable,
    Table,
    Text,
    bindparam,
    case,
    select,
)

from authz.server.store.columns import build_dialect_insert, fetch_one, table_metadata

throttles = Table(
    "throttles",
    table_metadata,
    Column("key", Text, primary_key=True),
    Column("attempts", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False, index=True),
)


class RateLimitWindow(msgspec.Struct, frozen=True):
    attempts: int
    expires_at: int


def record_attempt(
    conn: Connection, key: str, now: float, window_seconds: int, count: int = 1
) -> RateLimitWindow:
    """Add `count` to the counter for `key` and return its window. An expired window is restarted.

    Call this function before the attempt, so that concurrent attempts cannot exceed the limit.
    """
    values = {"key": key, "attempts": count, "expires_at": int(now) + window_seconds}
    statement = _build_increment(conn.dialect.name)
    window = fetch_one(conn, RateLimitWindow, statement, now=int(now), **values)
    assert window is not None
    return window


@cache
def _build_increment(dialect_name: str) -> Executable:
    insert = build_dialect_insert(throttles, dialect_name)
    is_expired, new, old = throttles.c.expires_at <= bindparam("now"), insert.excluded, throttles.c
    return insert.on_conflict_do_update(
        index_elements=throttles.primary_key,
        set_={
            "attempts": case((is_expired, new.attempts), else_=old.attempts + new.attempts),
            "expires_at": case((is_expired, new.expires_at), else_=old.expires_at),
        },
    ).returning(throttles)


def get_current_window(conn: Connection, key: str, now: float) -> RateLimitWindow | None:
    statement = select(throttles).filter_by(key=key).where(throttles.c.expires_at > int(now))
    return fetch_one(conn, RateLimitWindow, statement)


def reset_attempts(conn: Connection, key: str) -> None:
    conn.execute(throttles.delete().filter_by(key=key))
