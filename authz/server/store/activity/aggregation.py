"""Counts of calls by time or by another dimension.

Whole days are read from the summaries, or else from the totals, if these have the filter's columns.
Everything else is counted from the calls. A query proceeds from the newest time in steps of bounded
size, so it can stop at a deadline with exact counts for a shorter period.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import add
from typing import Any, Literal

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Select,
    Table,
    Text,
    cast,
    func,
    select,
    type_coerce,
)

from authz.server.store.activity import encoding, state, summaries, totals
from authz.server.store.activity.encoding import DAY_MS, MAX_TIME
from authz.server.store.activity.selection import (
    FAST_STEP_DURATION,
    ActivityFilter,
    Selection,
    build_id_condition,
    build_in_condition,
    iterate_segments,
    list_stored_days,
)
from authz.server.store.activity.summary_building import DAY_COUNTS
from authz.server.store.activity.summary_reading import SummaryReader
from authz.server.store.activity.totals import build_constant
from authz.server.store.tables.activity import (
    caller_totals,
    callers,
    calls,
    operation_totals,
    operations,
)

Dimension = Literal["user", "group", "client", "resource", "tool"]
type _Query = Select[*tuple[Any, ...]]

COUNT_NAMES = ("request_count", "call_count", "refused_count", "held_count", "error_count")

# A timeout does not stop a query before this many summaries, because reading them is fast.
_MIN_SUMMARY_COUNT = 32

_KEY_COLUMNS: dict[Dimension, tuple[ColumnElement[Any], ...]] = {
    "user": (callers.c.subject,),
    "group": (type_coerce(callers.c.groups, Text),),
    "client": (callers.c.client_id,),
    "resource": (operations.c.resource,),
    "tool": (operations.c.name, operations.c.resource),
}


@dataclass(frozen=True, slots=True)
class Aggregate:
    # The values of COUNT_NAMES by key. For a time series, the key has the interval's index.
    counts: dict[tuple[Any, ...], tuple[int, ...]]
    # The period that `counts` covers, which differs from the filter's if data or time is lacking.
    since: int
    until: int
    is_timed_out: bool


def count_calls(
    conn: Connection,
    filters: ActivityFilter,
    group_by: Dimension | int,
    is_timed_out: Callable[[], bool],
) -> Aggregate:
    """Count the matching calls by a dimension, or by intervals of `group_by` milliseconds.

    `conn` must come from `Database.open_snapshot`.
    """
    counter = _CallCounter(conn, Selection(conn, filters), group_by)
    counts: dict[tuple[Any, ...], tuple[int, ...]] = {}
    key_length = len(_KEY_COLUMNS[group_by]) if isinstance(group_by, str) else 1

    def add_rows(rows: Iterable[Sequence[Any]]) -> None:
        for row in rows:
            key, values = tuple(row[:key_length]), tuple(row[key_length:])
            if key in counts:
                values = tuple(map(add, counts[key], values, strict=True))
            counts[key] = values

    since = counter.since
    for queries, step_since in counter.iterate_steps():
        for query in queries:
            add_rows(conn.execute(query).all())
        if counter.can_stop_at(step_since) and is_timed_out():
            since = step_since
            break
    if counter.summary_reader:
        add_rows(counter.summary_reader.iterate_rows())
    return Aggregate(counts, since, counter.until, is_timed_out=since > counter.since)


class _CallCounter:
    def __init__(self, conn: Connection, selection: Selection, group_by: Dimension | int) -> None:
        self._conn = conn
        self._selection = selection
        self._group_by = group_by
        self._totals_table = self._select_totals_table()
        self._last_segment_since = totals.get_last_segment(conn)[1]
        self.summary_reader = SummaryReader.from_selection(conn, selection, group_by)
        log_state = state.get_state(conn)
        self._calls_since = log_state.calls_since
        since, until = selection.filters.since, selection.filters.until
        if self._totals_table is None:
            since = max(since, log_state.calls_since)
        else:
            # A part of a day cannot be counted after its calls were deleted.
            if since < log_state.calls_since:
                since = max(_floor_to_day(since), log_state.totals_since)
            if _floor_to_day(until) < log_state.calls_since:
                until = _ceil_to_day(until)
        self.since, self.until = min(since, until), until
        self._summaries = self._select_summaries()

    def can_stop_at(self, since: int) -> bool:
        """Return False at the period's start, and before a summary that is always read."""
        end_times = (summary.end_day * DAY_MS for summary in self._summaries[:_MIN_SUMMARY_COUNT])
        return since > self.since and since not in end_times

    def _select_totals_table(self) -> Table | None:
        selection, group_by = self._selection, self._group_by
        has_tool_filter = selection.filters.tool is not None
        if isinstance(group_by, int) and group_by % DAY_MS:
            return None
        if selection.has_user_filter or group_by in ("user", "group", "client"):
            return None if has_tool_filter or group_by == "tool" else caller_totals
        return None if has_tool_filter and not selection.operation_ids else operation_totals

    def iterate_steps(self) -> Iterator[tuple[list[_Query], int]]:
        """Yield each step's queries, and the time back to which the counts are then complete."""
        until = self.until
        if reader := self.summary_reader:
            for summary, parts in reader.iterate_parts(self._summaries):
                since, end_time = summary.first_day * DAY_MS, summary.end_day * DAY_MS
                yield from self._iterate_query_steps(end_time, until)
                reader.add_parts(summary, parts)
                is_from_totals = reader.source == "totals"
                yield self._query_last_segment(since, end_time) if is_from_totals else [], since
                until = since
        yield from self._iterate_query_steps(self.since, until)

    def _select_summaries(self) -> list[summaries.Summary]:
        if not (reader := self.summary_reader):
            return []
        since = max(self.since, self._calls_since) if reader.source == "calls" else self.since
        days = range(_ceil_to_day(since) // DAY_MS, self.until // DAY_MS)
        max_day_count = 1 if isinstance(self._group_by, int) else max(DAY_COUNTS)
        return summaries.select_summaries(self._conn, reader.source, days, max_day_count)

    def _iterate_query_steps(self, since: int, until: int) -> Iterator[tuple[list[_Query], int]]:
        days_since, days_until = _ceil_to_day(since), _floor_to_day(until)
        if self._totals_table is None or days_since >= days_until:
            yield from self._iterate_call_steps(since, until)
            return
        if until != MAX_TIME:
            yield from self._iterate_call_steps(days_until, until)
        stored_days = list_stored_days(self._conn)
        first_day = max(days_since // DAY_MS, stored_days.start)
        end_day = min(days_until // DAY_MS, stored_days.stop)
        # The last segment follows every day in the totals but the last, so it is in the first step.
        queries, day_count = self._query_last_segment(days_since, days_until), 2
        while (step_start := end_day - day_count) > first_day:
            started_at = time.monotonic()
            yield [*queries, self._query_totals(range(step_start, end_day))], step_start * DAY_MS
            queries, end_day = [], step_start
            if time.monotonic() - started_at < FAST_STEP_DURATION:
                day_count *= 2
        yield [*queries, self._query_totals(range(first_day, end_day))], days_since
        yield from self._iterate_call_steps(since, days_since)

    def _query_last_segment(self, since: int, until: int) -> list[_Query]:
        """Return the queries for the calls of this period that are not in the totals."""
        steps = self._iterate_call_steps(max(since, self._last_segment_since), until)
        return [query for queries, _ in steps for query in queries]

    def _iterate_call_steps(self, since: int, until: int) -> Iterator[tuple[list[_Query], int]]:
        # Without `+ 0`, the query planner would prefer the key's index to the filter's.
        key = self._get_key_column(calls, calls.c.time) + build_constant(0)
        sums = _build_sums(calls)
        for segment_range in iterate_segments(self._conn, since, until, first_step_size=8):
            conditions = self._selection.build_call_conditions(segment_range)
            rows = select(key.label("key"), *sums).where(*conditions).group_by(key)
            yield [self._group_by_dimension(calls, rows)], segment_range.since

    def _query_totals(self, days: range) -> _Query:
        table, selection = self._totals_table, self._selection
        assert table is not None
        key = self._get_key_column(table, cast(table.c.day, BigInteger) * build_constant(DAY_MS))
        conditions = selection.build_result_conditions(table.c.result)
        conditions.append(build_in_condition(table.c.day, days))
        if table is caller_totals:
            id_column, ids = table.c.caller_id, selection.caller_ids
        else:
            id_column, ids = table.c.operation_id, selection.operation_ids
            client_ids = selection.filters.client_ids
            client_keys = (
                [encoding.ALL_CLIENTS_KEY]
                if client_ids is None
                else map(encoding.compute_client_key, client_ids)
            )
            conditions.append(build_in_condition(table.c.client_key, client_keys))
        if ids is not None:
            conditions.append(build_id_condition(id_column, ids))
        rows = select(key.label("key"), *_build_sums(table)).where(*conditions)
        rows = rows.group_by(table.c.day if isinstance(self._group_by, int) else key)
        return self._group_by_dimension(table, rows)

    def _get_key_column(self, source: Table, time_ms: ColumnElement[int]) -> ColumnElement[int]:
        if isinstance(self._group_by, int):
            return time_ms // build_constant(self._group_by)
        return source.c.caller_id if self._is_grouped_by_caller(source) else source.c.operation_id

    def _is_grouped_by_caller(self, source: Table) -> bool:
        return source is caller_totals or self._group_by in ("user", "group", "client")

    def _group_by_dimension(self, source: Table, rows: _Query) -> _Query:
        """Sum `rows`, which have a key and the counts from `source`, by the dimension."""
        if isinstance(self._group_by, int):
            return rows
        grouped = rows.subquery()
        key, sums = grouped.c.key, [_build_sum(grouped.c[name], name) for name in COUNT_NAMES]
        table = callers if self._is_grouped_by_caller(source) else operations
        columns = _KEY_COLUMNS[self._group_by]
        if self._group_by == "resource":
            columns = (table.c.resource,)
        query = select(*columns, *sums).where(table.c.id == key + 0).group_by(*columns)
        if self._group_by == "tool":
            return query.where(table.c.method == encoding.TOOL_CALL_METHOD)
        return query


@cache
def _build_sums(source: Table) -> Sequence[ColumnElement[int]]:
    """Return the aggregate columns for COUNT_NAMES. `source` is `calls` or a table of totals."""
    result = source.c.result
    request_count, call_count = (
        (build_constant(1), result % 2)
        if source is calls
        else (source.c.request_count, source.c.call_count)
    )
    conditions = {
        "refused_count": encoding.build_outcome_condition(result, "refused"),
        "held_count": encoding.build_outcome_condition(result, "held"),
        "error_count": encoding.build_error_condition(result),
    }
    return [
        _build_sum(request_count, "request_count"),
        _build_sum(call_count, "call_count"),
        *(_build_sum(request_count, name, condition) for name, condition in conditions.items()),
    ]


def _build_sum(
    value: ColumnElement[int], name: str, *conditions: ColumnElement[bool]
) -> ColumnElement[int]:
    total = func.sum(value).filter(*conditions)
    return cast(func.coalesce(total, 0), BigInteger).label(name)


def _floor_to_day(time_ms: int) -> int:
    return time_ms // DAY_MS * DAY_MS


def _ceil_to_day(time_ms: int) -> int:
    return -_floor_to_day(-time_ms)
