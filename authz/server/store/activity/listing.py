"""Queries for single calls, and for the time of a caller's last call."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import msgspec
from sqlalchemy import Connection, and_, func, select, tuple_

from authz.server.store.activity import totals
from authz.server.store.activity.selection import (
    ActivityFilter,
    Selection,
    build_in_condition,
    iterate_segments,
    list_stored_days,
)
from authz.server.store.columns import fetch_all, fetch_one
from authz.server.store.tables.activity import caller_totals, callers, calls, operations

# A call's time and ID, which define the order of the log.
type Position = tuple[int, int]
type CallerColumn = Literal["subject", "username", "client_id", "grant_id", "resource"]


class StoredCall(msgspec.Struct, frozen=True):
    time: int
    id: int
    subject: str | None
    username: str | None
    groups: list[str]
    client_id: str | None
    grant_id: str | None
    resource: str
    method: str
    name: str | None
    result: int
    reason: str | None
    duration_us: int
    request_bytes: int
    response_bytes: int
    trace_id: str | None
    arguments: str | None
    connections: str | None


class GrantOwner(msgspec.Struct, frozen=True):
    subject: str
    username: str | None
    client_id: str
    resource: str


_SELECT_CALLS = (
    select(
        *(column for column in calls.c if column.key not in ("method", "name")),
        *callers.c["subject", "username", "groups", "client_id", "grant_id", "resource"],
        func.coalesce(calls.c.method, operations.c.method).label("method"),
        func.coalesce(calls.c.name, operations.c.name).label("name"),
    )
    .outerjoin_from(calls, callers, callers.c.id == calls.c.caller_id)
    .outerjoin(operations, operations.c.id == calls.c.operation_id)
)


def list_calls(
    conn: Connection,
    filters: ActivityFilter,
    *,
    limit: int,
    start: Position | None,
    newest_first: bool,
    is_timed_out: Callable[[], bool],
) -> tuple[list[StoredCall], Position | None]:
    """Return up to `limit` matching calls that follow `start` in the selected order.

    If `is_timed_out` ends the search early, also return the position at which it can continue.
    """
    selection = Selection(conn, filters)
    if selection.has_user_filter and not selection.caller_ids:
        return [], None
    since, until, conditions = filters.since, filters.until, []
    sort_key = calls.c.time + 0, calls.c.id + 0
    if start and newest_first:
        # The ID 0 marks the start of a segment, which the search must not read again.
        until, conditions = min(until, start[0] + bool(start[1])), [tuple_(*sort_key) < start]
    elif start:
        since, conditions = max(since, start[0]), [tuple_(*sort_key) > start]
    order = [column.desc() if newest_first else column for column in sort_key]
    positions: list[Any] = []
    resume_position = None
    # No index has the result as its prefix, so the totals tell which days need no scan.
    skippable_until = totals.get_last_segment(conn)[1] if filters.outcome or filters.status else 0
    for segment_range in iterate_segments(conn, since, until, newest_first=newest_first):
        statement = select(calls.c.time, calls.c.id).order_by(*order).limit(limit - len(positions))
        if segment_range.until > skippable_until or selection.has_matching_totals(
            segment_range.since, segment_range.until
        ):
            positions += conn.execute(
                statement.where(*conditions, *selection.build_call_conditions(segment_range))
            )
        boundary = segment_range.since if newest_first else segment_range.until
        if len(positions) == limit or boundary in (since, until):
            break
        if is_timed_out():
            resume_position = boundary, 0
            break
    statement = _SELECT_CALLS.where(
        build_in_condition(calls.c.time, {time for time, _ in positions}),
        build_in_condition(calls.c.id + 0, [call_id for _, call_id in positions]),
    )
    return fetch_all(conn, StoredCall, statement.order_by(*order)), resume_position


def list_subjects(conn: Connection, column_key: CallerColumn, value: str) -> list[str]:
    """Return the subjects of the callers that have `value` in the column `column_key`."""
    statement = select(callers.c.subject).where(callers.c[column_key] == value).distinct()
    return list(conn.scalars(statement))


def has_caller(conn: Connection, column_key: CallerColumn, value: str) -> bool:
    statement = select(callers.c.id).where(callers.c[column_key] == value).limit(1)
    return conn.scalar(statement) is not None


def find_grant_owner(conn: Connection, grant_id: str) -> GrantOwner | None:
    statement = select(callers).filter_by(grant_id=grant_id).order_by(callers.c.id + 0).limit(1)
    return fetch_one(conn, GrantOwner, statement)


def list_tool_names(conn: Connection) -> list[str]:
    return list(conn.scalars(select(operations.c.name).where(operations.c.name != "").distinct()))


def list_group_names(conn: Connection) -> set[str]:
    return {name for names in conn.scalars(select(callers.c.groups).distinct()) for name in names}


def get_last_usernames(conn: Connection, subjects: Collection[str]) -> dict[str, str]:
    """Return the most recently recorded username of each of `subjects` that has one."""
    statement = select(callers.c.subject, callers.c.username).where(
        callers.c.subject.in_(subjects), callers.c.username.is_not(None)
    )
    return {row.subject: row.username for row in conn.execute(statement.order_by(callers.c.id))}


def get_last_call_times(
    conn: Connection,
    values_by_column: Mapping[CallerColumn, Collection[str]],
    *extra_columns: CallerColumn,
) -> dict[tuple[str, ...], int]:
    """Return the last call's time for the callers that have the values in `values_by_column`.

    Each key has a caller's values of those columns, followed by its values of `extra_columns`.
    """
    columns = [callers.c[key] for key in (*values_by_column, *extra_columns)]
    is_selected = and_(*(callers.c[key].in_(values) for key, values in values_by_column.items()))
    keys = {
        row[0]: row[1:] for row in conn.execute(select(callers.c.id, *columns).where(is_selected))
    }
    if not keys:
        return {}
    # The last segment is read first, because its calls may move to the totals at any time.
    is_recent = calls.c.segment_id == totals.get_last_segment(conn)[0]
    last_times: dict[tuple[str, ...], int] = {}

    def merge_times(caller_id: Any, time: Any, condition: Any) -> None:
        statement = select(caller_id, func.max(time)).group_by(caller_id)
        for row in conn.execute(statement.where(condition, build_in_condition(caller_id, keys))):
            last_times[keys[row[0]]] = max(row[1], last_times.get(keys[row[0]], 0))

    merge_times(calls.c.caller_id, calls.c.time, is_recent)
    days, day_count = list_stored_days(conn), 1
    while days:
        # An earlier day cannot change a time that was already found.
        if not (keys := {id: key for id, key in keys.items() if key not in last_times}):
            break
        is_in_step = build_in_condition(caller_totals.c.day, days[-day_count:])
        merge_times(caller_totals.c.caller_id, caller_totals.c.last_time, is_in_step)
        days, day_count = days[:-day_count], 2 * day_count
    return last_times
