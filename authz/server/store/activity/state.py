"""The activity log's lock and retention bounds, and the reporting state of each resource."""

import msgspec
from sqlalchemy import Connection, bindparam, func, select

from authz.server.store.columns import (
    fetch_all,
    fetch_one,
    insert_record_if_absent,
)
from authz.server.store.prepared import PreparedStatement
from authz.server.store.tables.activity import reports, resources, state


class LogState(msgspec.Struct, frozen=True):
    id: int = 1
    last_call_id: int = 0
    calls_since: int = 0
    totals_since: int = 0


class ResourceState(msgspec.Struct, frozen=True):
    url: str
    reported_at: int
    dropped_count: int = 0
    dropped_at: int | None = None


class _StoredReport(msgspec.Struct, frozen=True):
    digest: int
    received_at: int


_LOCK_STATE = PreparedStatement(select(state).with_for_update())
_UPDATE_STATE = PreparedStatement(state.update())
_SELECT_RESOURCES = select(resources)
_UPDATE_RESOURCE = PreparedStatement(
    resources.update()
    .where(resources.c.url == bindparam("resource"))
    .values(
        reported_at=bindparam("now"),
        dropped_count=resources.c.dropped_count + bindparam("count"),
        dropped_at=func.coalesce(bindparam("drop_time"), resources.c.dropped_at),
    )
)


def get_state(conn: Connection) -> LogState:
    return fetch_one(conn, LogState, select(state)) or LogState()


def lock_state(conn: Connection) -> LogState:
    """Return the state, and exclude the log's other writers until commit."""
    while (current_state := fetch_one(conn, LogState, _LOCK_STATE)) is None:
        insert_record_if_absent(conn, state, LogState())
    return current_state


def update_state(conn: Connection, **values: int) -> None:
    _UPDATE_STATE.execute_write(conn, values)


def insert_report_if_absent(conn: Connection, digest: int, now: int) -> bool:
    return insert_record_if_absent(conn, reports, _StoredReport(digest, now))


def update_resource_state(conn: Connection, url: str, now: int, dropped_count: int) -> None:
    """Record a report for the resource `url`, and add `dropped_count` to its total."""
    drop_time = now if dropped_count else None
    values = {"resource": url, "now": now, "count": dropped_count, "drop_time": drop_time}
    while not _UPDATE_RESOURCE.execute_write(conn, values):
        insert_record_if_absent(conn, resources, ResourceState(url, now))


def list_resource_states(conn: Connection) -> list[ResourceState]:
    return fetch_all(conn, ResourceState, _SELECT_RESOURCES)
