"""The transaction that stores a batch of reports."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import chain

import msgspec
from sqlalchemy import Connection, Text

from authz.common.clock import HOUR
from authz.common.logging import log_event
from authz.protocol.activity import ActivityReport
from authz.server.store.activity import identities, state, totals
from authz.server.store.activity.encoding import RESULT_CODES, TOOL_CALL_METHOD, compute_digest
from authz.server.store.activity.identities import Caller, Operation
from authz.server.store.prepared import execute_sql
from authz.server.store.tables import rate_limits
from authz.server.store.tables.activity import calls

# Clients choose methods and names, so a resource has a limited number of operations. A request that
# did not succeed has a lower limit, so that invented names cannot exclude the real ones.
MAX_OPERATIONS = 2500
MAX_UNCONFIRMED_OPERATIONS = 500

# The names of other methods, such as resource URIs, are too numerous to intern.
_METHODS_WITH_INTERNED_NAMES = frozenset({TOOL_CALL_METHOD, "prompts/get"})

_MAX_ROWS_PER_INSERT = 64
_INSERT_TARGET = f"{calls.name} ({', '.join(column.name for column in calls.c)})"
_POSTGRESQL_VALUES = ", ".join(
    f"(value ->> {index})::{'text' if isinstance(column.type, Text) else 'bigint'}"
    for index, column in enumerate(calls.c)
)
# The only parameter is a JSON array of rows.
_POSTGRESQL_INSERT_SQL = (
    f"INSERT INTO {_INSERT_TARGET} "  # noqa: S608
    f"SELECT {_POSTGRESQL_VALUES} FROM jsonb_array_elements(%s::jsonb)"
)

log = logging.getLogger("authz.server")


class ReceivedReport(msgspec.Struct, frozen=True):
    # The client that sent `content`.
    client_id: str
    content: ActivityReport
    # The time at which each of the calls is stored.
    times: Sequence[int]
    # The size of the request body.
    byte_count: int


def store_reports(
    conn: Connection,
    reports: Sequence[ReceivedReport],
    now: int,
    *,
    retains_calls: bool,
    max_bytes_per_hour: int,
) -> int:
    """Store `reports`, except those whose ID their client has already sent. Return the call count.

    Without `retains_calls`, only the totals are updated. The calls of a report that exceeds its
    resource's `max_bytes_per_hour` are counted as dropped.
    """
    # The lock is first, so that the batches of two replicas cannot deadlock on the other rows.
    log_state = state.lock_state(conn)
    new_reports = []
    for report in reports:
        content = report.content
        dropped_count = content.dropped_count
        if content.calls or dropped_count:  # Any other report is a heartbeat.
            digest = compute_digest(report.client_id, content.id)
            if not state.insert_report_if_absent(conn, digest, now):
                continue
            if _consume_quota(conn, report, now, max_bytes_per_hour):
                new_reports.append(report)
            else:
                dropped_count += len(content.calls)
        state.update_resource_state(conn, content.resource, now, dropped_count)
    times = [time for report in new_reports for time in report.times]
    if times:
        contents = [report.content for report in new_reports]
        _store_calls(conn, log_state, contents, times, retains_calls)
    return len(times)


def _consume_quota(conn: Connection, report: ReceivedReport, now: int, max_bytes: int) -> bool:
    """Add the size of `report` to its resource's total, and return whether that is in the quota."""
    resource = report.content.resource
    key = f"activity:{resource}"
    total_bytes = rate_limits.record_attempt(
        conn, key, now / 1000, HOUR, report.byte_count
    ).attempts
    if total_bytes - report.byte_count <= max_bytes < total_bytes:
        detail = "Calls are dropped for up to an hour. Raise activity.max_megabytes_per_hour."
        log_event(log, "activity.quota_exceeded", logging.ERROR, resource=resource, detail=detail)
    return total_bytes <= max_bytes


def _store_calls(
    conn: Connection,
    log_state: state.LogState,
    reports: Sequence[ActivityReport],
    times: Sequence[int],
    retains_calls: bool,
) -> None:
    first_time, last_time = min(times), max(times)
    while not (segments := totals.list_segments_since(conn, first_time)):
        totals.insert_segment(conn, 0, 0, 0)
    rows = _build_rows(conn, reports, times, segments, log_state.last_call_id)
    _insert_rows(conn, rows)
    last_call_id = log_state.last_call_id + len(rows)
    state.update_state(conn, last_call_id=last_call_id)

    _, segment_start_time, previous_call_id = segments[-1]
    if not retains_calls:
        is_new = calls.c.time.between(first_time, last_time) & (calls.c.id > log_state.last_call_id)
        totals.add_to_totals(conn, first_time, last_time, is_new)
        conn.execute(calls.delete().where(is_new))
        state.update_state(conn, calls_since=max(log_state.calls_since, last_time + 1))
        return
    # The segments of late calls are already in the totals.
    if late_times := {time for time in times if time < segment_start_time}:
        is_late = calls.c.time.in_(late_times) & (calls.c.id > log_state.last_call_id)
        # Without the redundant range, PostgreSQL scans the table until it has statistics.
        is_in_range = calls.c.time.between(first_time, max(late_times))
        totals.add_to_totals(conn, first_time, max(late_times), is_late, is_in_range)
    if last_call_id - previous_call_id >= totals.SEGMENT_SIZE:
        totals.close_last_segment(conn, last_call_id)


def _build_rows(
    conn: Connection,
    reports: Sequence[ActivityReport],
    times: Sequence[int],
    segments: Sequence[tuple[int, int, int]],
    last_call_id: int,
) -> list[tuple[object, ...]]:
    """Return the values of each call in the order of the table's columns."""
    caller_ids = _list_caller_ids(conn, reports)
    keys, limits = _list_operations(reports)
    operations = identities.intern_operations(conn, limits)
    start_times = [start_time for _, start_time, _ in segments]
    rows: list[tuple[object, ...]] = []
    reported_calls = chain.from_iterable(report.calls for report in reports)
    for call, time, key, caller_id in zip(reported_calls, times, keys, caller_ids, strict=True):
        operation_id, (_, method, name) = operations[key]
        is_forwarded_tool_call = call.method == TOOL_CALL_METHOD and call.status is not None
        last_call_id += 1
        rows.append(
            (
                time,
                last_call_id,
                segments[bisect_right(start_times, time) - 1][0],
                caller_id,
                operation_id,
                RESULT_CODES[call.outcome, call.status] + is_forwarded_tool_call,
                round(call.duration_ms * 1000),
                call.request_bytes,
                call.response_bytes,
                call.method if method is None else None,
                call.name if name is None else None,
                call.reason,
                call.trace_id,
                call.arguments,
                call.connections,
            )
        )
    return rows


def _list_caller_ids(conn: Connection, reports: Sequence[ActivityReport]) -> list[int]:
    """Return the ID of each call's caller."""
    positions: list[tuple[int, int | None]] = []
    callers: dict[tuple[int, int | None], Caller] = {}
    for report_index, report in enumerate(reports):
        for call in report.calls:
            caller = None if call.caller_index is None else report.callers[call.caller_index]
            positions.append(position := (report_index, call.caller_index))
            callers[position] = report.resource, caller
    ids = dict(zip(callers, identities.intern_callers(conn, list(callers.values())), strict=True))
    return [ids[position] for position in positions]


def _list_operations(
    reports: Sequence[ActivityReport],
) -> tuple[list[Operation], dict[Operation, int]]:
    """Return each call's operation, and the limits for `identities.intern_operations`."""
    keys: list[Operation] = []
    limits: dict[Operation, int] = {}
    for report in reports:
        for call in report.calls:
            name = call.name if call.method in _METHODS_WITH_INTERNED_NAMES else None
            keys.append(key := (report.resource, call.method, name))
            if call.caller_index is None:
                limits.setdefault(key, 0)
            # A server accepts a notification with any name, and responds without a body.
            elif call.status == "ok" and call.response_bytes:
                limits[key] = MAX_OPERATIONS
            elif not limits.get(key):
                limits[key] = MAX_UNCONFIRMED_OPERATIONS
    return keys, limits


def _insert_rows(conn: Connection, rows: list[tuple[object, ...]]) -> None:
    if conn.dialect.name == "postgresql":
        execute_sql(conn, _POSTGRESQL_INSERT_SQL, [msgspec.json.encode(rows).decode()])
        return
    # With `executemany`, the SQLite driver would reacquire the GIL for every row while it holds the
    # write lock. The row counts are powers of two, so that the driver's statement cache has them.
    while rows:
        row_count = min(1 << len(rows).bit_length() - 1, _MAX_ROWS_PER_INSERT)
        values = list(chain.from_iterable(rows[:row_count]))
        execute_sql(conn, _build_sqlite_insert_sql(row_count), values)
        rows = rows[row_count:]


@cache
def _build_sqlite_insert_sql(row_count: int) -> str:
    # With OR FAIL, SQLite keeps no journal for the statement. An error rolls back the transaction.
    placeholders = f"({', '.join('?' * len(calls.c))})"
    values = ", ".join([placeholders] * row_count)
    return f"INSERT OR FAIL INTO {_INSERT_TARGET} VALUES {values}"  # noqa: S608
