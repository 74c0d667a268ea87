"""Filters, and their translation to conditions on segments, callers and operations."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
from sqlalchemy import (
    ColumnElement,
    Connection,
    Text,
    cast,
    false,
    func,
    literal_column,
    or_,
    select,
)

from authz.server.store.activity.encoding import (
    ALL_CLIENTS_KEY,
    DAY_MS,
    MAX_TIME,
    list_matching_results,
)
from authz.server.store.tables.activity import (
    callers,
    calls,
    operation_totals,
    operations,
    segments,
)

# With more IDs, scanning a segment is faster than looking up each ID in it.
_MAX_LOOKUPS_PER_SEGMENT = 2000
_MAX_SEGMENTS_PER_STEP = 256
# Seconds that a step may take for the next one to be larger.
FAST_STEP_DURATION = 0.08
# A search for a name skips these frequent methods, and the list methods.
_NAMELESS_METHODS = ("initialize", "notifications/initialized", "server/discover", "ping", "GET")

_SELECT_FIRST_DAY = select(func.min(operation_totals.c.day))
_SELECT_LAST_DAY = select(func.max(operation_totals.c.day))


class ActivityFilter(msgspec.Struct, frozen=True, kw_only=True):
    """The conditions that a call must satisfy. None matches every value."""

    subjects: tuple[str, ...] | None = None
    client_ids: tuple[str, ...] | None = None
    grant_id: str | None = None
    group: str | None = None
    resource: str | None = None
    tool: str | None = None
    outcome: str | None = None
    status: str | None = None
    # In milliseconds since the Unix epoch. `since` is inclusive, and `until` is exclusive.
    since: int = 0
    until: int = MAX_TIME


@dataclass(frozen=True, slots=True)
class SegmentRange:
    """Consecutive segments, restricted to the times from `since` up to but excluding `until`."""

    ids: list[int]
    since: int
    until: int


class Selection:
    """An `ActivityFilter`, resolved to the IDs of the matching callers and operations."""

    def __init__(self, conn: Connection, filters: ActivityFilter) -> None:
        self._conn = conn
        self.filters = filters
        # Whether the filter depends on a claim other than the client ID.
        self.has_user_filter = (filters.subjects, filters.grant_id, filters.group) != (None,) * 3

    @cached_property
    def caller_ids(self) -> list[int] | None:
        conditions = list(_build_caller_conditions(self.filters))
        if not conditions:
            return None
        # The result is one row, because the SQLite driver reacquires the GIL for every row.
        statement = select(func.aggregate_strings(cast(callers.c.id, Text), ",")).where(*conditions)
        return msgspec.json.decode(f"[{self._conn.scalar(statement) or ''}]", type=list[int])

    @cached_property
    def operation_ids(self) -> list[int] | None:
        if self.filters.tool is None:
            return self._list_operation_ids() if self.filters.resource else None
        return self._list_operation_ids(operations.c.name == self.filters.tool)

    @cached_property
    def _unnamed_operation_ids(self) -> list[int]:
        """The operations whose calls may have the filter's tool name in their own rows."""
        if self.filters.tool is None:
            return []
        method = func.coalesce(operations.c.method, "")
        return self._list_operation_ids(
            operations.c.name.is_(None), ~method.endswith("list"), method.not_in(_NAMELESS_METHODS)
        )

    def build_result_conditions(self, column: ColumnElement[int]) -> list[ColumnElement[bool]]:
        outcome, status = self.filters.outcome, self.filters.status
        if not (outcome or status):
            return []
        return [build_in_condition(column + 0, list_matching_results(outcome, status))]

    def has_matching_totals(self, since: int, until: int) -> bool:
        """Return whether the totals of the days in this period have the filter's result."""
        days = list_stored_days(self._conn)
        days = range(max(days.start, since // DAY_MS), min(days.stop, until // DAY_MS + 1))
        statement = select(operation_totals.c.day).where(
            build_in_condition(operation_totals.c.day, days),
            operation_totals.c.client_key == ALL_CLIENTS_KEY,
            *self.build_result_conditions(operation_totals.c.result),
        )
        if self.operation_ids is not None:
            operation_ids = self.operation_ids + self._unnamed_operation_ids
            statement = statement.where(
                build_in_condition(operation_totals.c.operation_id, operation_ids)
            )
        return self._conn.scalar(statement.limit(1)) is not None

    def build_call_conditions(self, segment_range: SegmentRange) -> list[ColumnElement[bool]]:
        """Return the conditions for the matching calls in `segment_range`."""
        # `+ 0` prevents the query planner from using an index for a column.
        return [
            *self._identity_conditions,
            *self.build_result_conditions(calls.c.result),
            build_in_condition(calls.c.segment_id, segment_range.ids),
            (calls.c.time + 0).between(segment_range.since, segment_range.until - 1),
        ]

    @cached_property
    def _identity_conditions(self) -> list[ColumnElement[bool]]:
        conditions: list[ColumnElement[bool]] = []
        id_lists = []
        if self.has_user_filter or self.filters.client_ids is not None:
            id_lists.append((calls.c.caller_id, self.caller_ids or []))
        if (operation_ids := self.operation_ids) is not None:
            if unnamed_ids := self._unnamed_operation_ids:
                has_interned_name = build_in_condition(calls.c.operation_id + 0, operation_ids)
                conditions.append(has_interned_name | (calls.c.name == self.filters.tool))
            id_lists.append((calls.c.operation_id, operation_ids + unnamed_ids))
        for index, (column, ids) in enumerate(sorted(id_lists, key=lambda entry: len(entry[1]))):
            uses_index = index == 0 and len(ids) <= _MAX_LOOKUPS_PER_SEGMENT
            conditions.append(build_id_condition(column if uses_index else column + 0, ids))
        return conditions

    def _list_operation_ids(self, *conditions: ColumnElement[bool]) -> list[int]:
        statement = select(operations.c.id).where(*conditions)
        if self.filters.resource:
            statement = statement.filter_by(resource=self.filters.resource)
        return list(self._conn.scalars(statement))


def _build_caller_conditions(filters: ActivityFilter) -> Iterator[ColumnElement[bool]]:
    if filters.subjects is not None:
        yield callers.c.subject.in_(filters.subjects)
    if filters.client_ids is not None:
        yield callers.c.client_id.in_(filters.client_ids)
    if filters.grant_id is not None:
        yield callers.c.grant_id == filters.grant_id
    if filters.resource is not None:
        yield callers.c.resource == filters.resource
    if filters.group is not None:
        # LIKE is unsuitable, because it ignores letter case on SQLite.
        element, groups = msgspec.json.encode(filters.group).decode(), callers.c.groups
        yield or_(
            *(func.replace(groups, f"{delimiter}{element}", "") != groups for delimiter in "[,")
        )


def build_in_condition(column: ColumnElement[int], values: Iterable[int]) -> ColumnElement[bool]:
    """Return `column IN (values)` with literals, because the number of parameters is limited."""
    if not (literals := ",".join(map(str, values))):
        return false()
    return column.op("IN", is_comparison=True)(literal_column(f"({literals})"))


def build_id_condition(column: ColumnElement[int], ids: Sequence[int]) -> ColumnElement[bool]:
    """Return an equivalent of `column IN (ids)`, which lists the other IDs if they are fewer."""
    if len(ids) <= _MAX_LOOKUPS_PER_SEGMENT or len(
        id_range := range(min(ids), max(ids) + 1)
    ) > 2 * len(ids):
        return build_in_condition(column, ids)
    is_excluded = build_in_condition(column + 0, set(id_range).difference(ids))
    return (column + 0).between(id_range.start, id_range.stop - 1) & ~is_excluded


def iterate_segments(
    conn: Connection, since: int, until: int, *, newest_first: bool = True, first_step_size: int = 1
) -> Iterator[SegmentRange]:
    """Divide the times from `since` up to `until` into ranges.

    The ranges grow while the caller processes each one within `FAST_STEP_DURATION`.
    """
    start_time, step_size = segments.c.start_time, first_step_size
    while since < until:
        first_start_time = conn.scalar(select(func.max(start_time)).where(start_time <= since))
        statement = select(segments.c.id, start_time).where(
            start_time.between(first_start_time or 0, until - 1)
        )
        statement = statement.order_by(start_time.desc() if newest_first else start_time)
        rows = conn.execute(statement.limit(step_size + 1)).all()
        ids = [row.id for row in rows[:step_size]]
        if len(rows) <= step_size:
            yield SegmentRange(ids, since, until)
            return
        started_at = time.monotonic()
        if newest_first:
            yield SegmentRange(ids, rows[-2].start_time, until)
            until = rows[-2].start_time
        else:
            yield SegmentRange(ids, since, rows[-1].start_time)
            since = rows[-1].start_time
        if time.monotonic() - started_at < FAST_STEP_DURATION:
            step_size = min(2 * step_size, _MAX_SEGMENTS_PER_STEP)


def list_stored_days(conn: Connection) -> range:
    """Return the range of the days that have totals."""
    first_day, last_day = conn.scalar(_SELECT_FIRST_DAY), conn.scalar(_SELECT_LAST_DAY)
    return range(0) if first_day is None or last_day is None else range(first_day, last_day + 1)
