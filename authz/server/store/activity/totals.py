"""Segments, and the addition of their calls to the daily totals.

Adding a whole segment at once modifies each page of the totals once, instead of once per report.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Select,
    Table,
    bindparam,
    case,
    func,
    literal_column,
    select,
)

from authz.server.store.activity import summaries
from authz.server.store.activity.encoding import ALL_CLIENTS_KEY, DAY_MS
from authz.server.store.columns import build_upsert, insert_row
from authz.server.store.prepared import PreparedStatement
from authz.server.store.tables.activity import (
    caller_totals,
    callers,
    calls,
    operation_totals,
    segments,
)

# The number of calls after which a new segment starts.
SEGMENT_SIZE = 8192

_SEGMENT_START_AT_TIME = (
    select(func.max(segments.c.start_time))
    .where(segments.c.start_time <= bindparam("time"))
    .correlate(None)
    .scalar_subquery()
)
_SELECT_SEGMENTS_SINCE = PreparedStatement(
    select(segments.c.id, segments.c.start_time, segments.c.previous_call_id)
    .where(segments.c.start_time >= _SEGMENT_START_AT_TIME)
    .order_by(segments.c.start_time)
)


def list_segments_since(conn: Connection, time: int) -> list[tuple[int, int, int]]:
    """Return the segment that contains `time` and all later ones, as tuples of their columns."""
    return _SELECT_SEGMENTS_SINCE.fetch_tuples(conn, {"time": time})


def insert_segment(
    conn: Connection, segment_id: int, start_time: int, previous_call_id: int
) -> None:
    row = {"id": segment_id, "start_time": start_time, "previous_call_id": previous_call_id}
    insert_row(conn, segments, row)


_SELECT_LAST_SEGMENT = (
    select(segments.c.id, segments.c.start_time).order_by(segments.c.id.desc()).limit(1)
)


def get_last_segment(conn: Connection) -> tuple[int, int]:
    """Return the ID and the start time of the segment whose calls are not in the totals."""
    row = conn.execute(_SELECT_LAST_SEGMENT).first()
    return (row[0], row[1]) if row else (0, 0)


def close_last_segment(conn: Connection, last_call_id: int) -> None:
    """Add the last segment to the totals and start a new one, unless the last one is empty."""
    segment_id, start_time = get_last_segment(conn)
    last_time = conn.scalar(select(func.max(calls.c.time)))
    if last_time is not None and last_time >= start_time:
        add_to_totals(conn, start_time, last_time, calls.c.segment_id == segment_id)
        insert_segment(conn, segment_id + 1, last_time + 1, last_call_id)


def add_to_totals(
    conn: Connection, first_time: int, last_time: int, *conditions: ColumnElement[bool]
) -> None:
    """Add the calls that satisfy `conditions`, which are between the two times, to the totals."""
    summaries.invalidate_summaries(conn, first_time, last_time)
    day = calls.c.time // build_constant(DAY_MS)
    tool_call_bit = calls.c.result % build_constant(2)
    result = calls.c.result - tool_call_bit

    def select_sums(*keys: ColumnElement[int]) -> Select[*tuple[Any, ...]]:
        statement = select(*keys, func.count(), func.sum(tool_call_bit))
        return statement.where(*conditions).group_by(*keys)

    by_caller = select_sums(day, calls.c.caller_id, result)
    _upsert_sums(conn, caller_totals, by_caller.add_columns(func.max(calls.c.time)))
    all_clients_key = func.abs(build_constant(ALL_CLIENTS_KEY))  # GROUP BY 0 would be a position.
    by_operation = select_sums(day, all_clients_key, calls.c.operation_id, result)
    _upsert_sums(conn, operation_totals, by_operation)
    # The inequality selects the index by caller, with which the callers are read sequentially.
    by_client = select_sums(day, callers.c.client_key, calls.c.operation_id, result).where(
        callers.c.id == calls.c.caller_id + 0, calls.c.caller_id > 0
    )
    _upsert_sums(conn, operation_totals, by_client)


def build_constant(value: int) -> ColumnElement[int]:
    """Return `value` as SQL text, because PostgreSQL cannot group by a bound parameter."""
    return literal_column(str(value), BigInteger)


def _upsert_sums(conn: Connection, table: Table, sums: Select[*tuple[Any, ...]]) -> None:
    upsert = build_upsert(conn, table).from_select(list(table.c), sums)
    new = upsert.excluded
    updates: dict[str, ColumnElement[int]] = {
        key: table.c[key] + new[key] for key in ("request_count", "call_count")
    }
    if table is caller_totals:
        updates["last_time"] = case(
            (new.last_time > table.c.last_time, new.last_time), else_=table.c.last_time
        )
    conn.execute(upsert.on_conflict_do_update(index_elements=table.primary_key, set_=updates))
