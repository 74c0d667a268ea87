"""Listing and exporting calls, and the reporting state of each MCP server."""

import math
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import batched
from typing import Any

import msgspec

from authz.common.clock import Clock
from authz.common.csv_format import format_csv
from authz.common.json_depth import decode_json
from authz.common.logging import format_json_line
from authz.errors import InvalidInputError
from authz.protocol.activity import HEARTBEAT_INTERVAL
from authz.server.settings import Settings
from authz.server.store import counts
from authz.server.store.activity import listing, state
from authz.server.store.activity.encoding import decode_result
from authz.server.store.activity.listing import CallerColumn, GrantOwner, Position, StoredCall
from authz.server.store.activity.selection import ActivityFilter
from authz.server.store.database import Database

__all__ = ["QUERY_TIMEOUT", "ActivityPage", "ActivityQueries", "GrantOwner", "start_timer"]

# Seconds after which a query returns a partial result.
QUERY_TIMEOUT = 0.7
# Seconds without a report after which a resource counts as not reporting.
REPORTING_TIMEOUT = 3 * HEARTBEAT_INTERVAL

ITEM_FIELDS = tuple(
    "id time subject username groups client_id grant_id resource method name outcome reason status "  # noqa: SIM905
    "duration_ms request_bytes response_bytes trace_id arguments connections".split()
)

_EXPORT_BATCH_SIZE = 2000
# SQLite and PostgreSQL limit the number of parameters in a statement.
_ID_BATCH_SIZE = 5000
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True, slots=True)
class ActivityPage:
    # Dicts with the keys in ITEM_FIELDS, newest first.
    items: list[dict[str, Any]]
    # The values of `before` and `after` for the adjacent pages. None at an end of the log.
    older_cursor: str | None
    newer_cursor: str | None
    # If the search timed out, the timestamp that it reached. `items` is complete up to that time,
    # and the cursor in the search's direction continues from it.
    searched_to: float | None


@dataclass(frozen=True, slots=True)
class ReportingState:
    resource: str
    name: str | None
    is_reporting: bool
    # The resource's `expect_activity` setting.
    is_expected: bool
    # Timestamps, or None if the event never occurred.
    reported_at: float | None
    dropped_at: float | None
    # The total number of calls that the resource's guards discarded, or that exceeded its quota.
    dropped_count: int


class ActivityQueries:
    def __init__(self, settings: Settings, db: Database, clock: Clock) -> None:
        self._settings = settings
        self._db = db
        self._clock = clock

    def list_calls(
        self,
        filters: ActivityFilter,
        *,
        limit: int = 50,
        before: str | None = None,
        after: str | None = None,
        timeout: float = QUERY_TIMEOUT,
    ) -> ActivityPage:
        """Return the newest matching calls, or the calls next to the cursor `before` or `after`.

        Raise `InvalidInputError` if a cursor is malformed.
        """
        cursor = after or before or None
        calls, resume_position = self._db.run_query(
            listing.list_calls,
            filters,
            limit=limit + 1,
            start=_parse_cursor(cursor) if cursor else None,
            newest_first=not after,
            is_timed_out=start_timer(timeout),
        )
        positions = [(call.time, call.id) for call in calls[:limit]]
        next_position = positions[-1] if len(calls) > limit else resume_position
        next_cursor = _format_cursor(next_position) if next_position else None
        previous_cursor = _format_cursor(positions[0]) if cursor and positions else cursor
        items = [_serialize_call(call) for call in calls[:limit]]
        searched_to = resume_position[0] / 1000 if resume_position else None
        if after:
            return ActivityPage(items[::-1], previous_cursor, next_cursor, searched_to)
        return ActivityPage(items, next_cursor, previous_cursor, searched_to)

    def _iterate_calls(self, filters: ActivityFilter) -> Iterator[list[dict[str, Any]]]:
        """Yield the items of all matching calls, oldest first, in batches of bounded size."""
        # The end is fixed, so that an export finishes while calls keep arriving.
        until = min(filters.until, math.ceil(self._clock() * 1000) + 1)
        filters = msgspec.structs.replace(filters, until=until)
        position: Position | None = None
        while True:
            calls, position = self._db.run_query(
                listing.list_calls,
                filters,
                limit=_EXPORT_BATCH_SIZE,
                start=position,
                newest_first=False,
                is_timed_out=start_timer(QUERY_TIMEOUT),
            )
            if calls:
                yield [_serialize_call(call) for call in calls]
            if len(calls) == _EXPORT_BATCH_SIZE:
                position = calls[-1].time, calls[-1].id
            elif position is None:
                return

    def export_json_lines(self, filters: ActivityFilter) -> Iterator[str]:
        """Yield all matching calls as batches of JSON Lines, oldest first."""
        for items in self._iterate_calls(filters):
            yield "".join(f"{format_json_line(item)}\n" for item in items)

    def export_csv(self, filters: ActivityFilter) -> Iterator[str]:
        """Yield a header line, and then all matching calls as batches of CSV, oldest first."""
        yield format_csv([ITEM_FIELDS])
        for items in self._iterate_calls(filters):
            yield format_csv(item.values() for item in items)

    def find_existing_ids(self, items: list[dict[str, Any]]) -> set[str]:
        """Return the subjects and client IDs in `items` that have not been removed."""
        ids = {item[key] for item in items for key in ("subject", "client_id") if item[key]}
        return self._db.run_query(counts.list_existing_ids, ids)

    def find_grant_owner(self, grant_id: str) -> GrantOwner | None:
        """Return the claims of the grant's first reported call, even if the grant has ended."""
        if not grant_id.isprintable():
            return None
        return self._db.run_query(listing.find_grant_owner, grant_id)

    def get_last_calls(self, column: CallerColumn, ids: Collection[str]) -> dict[str, float]:
        """Return the timestamp of the last request for each of `ids` that has one in `column`."""
        return {
            key[0]: time_ms / 1000
            for batch in batched(ids, _ID_BATCH_SIZE, strict=False)
            for key, time_ms in self._db.run_query(
                listing.get_last_call_times, {column: batch}
            ).items()
        }

    def get_last_calls_of_user(self, user_id: str) -> dict[tuple[str, str], float]:
        """Return the timestamp of the user's last request by client ID and resource URL."""
        times = self._db.run_query(
            listing.get_last_call_times, {"subject": [user_id]}, "client_id", "resource"
        )
        return {(key[1], key[2]): time_ms / 1000 for key, time_ms in times.items()}

    def list_reporting_states(self) -> list[ReportingState]:
        """Return the state of each configured resource."""
        rows = {row.url: row for row in self._db.run_query(state.list_resource_states)}
        min_reported_at = (self._clock() - REPORTING_TIMEOUT) * 1000
        states = []
        for resource in self._settings.resources:
            row = rows.get(resource.url) or state.ResourceState(resource.url, reported_at=0)
            states.append(
                ReportingState(
                    resource.url,
                    resource.name,
                    is_reporting=row.reported_at >= min_reported_at,
                    is_expected=resource.expect_activity,
                    reported_at=row.reported_at / 1000 or None,
                    dropped_at=row.dropped_at / 1000 if row.dropped_at else None,
                    dropped_count=row.dropped_count,
                )
            )
        return states


def start_timer(timeout: float) -> Callable[[], bool]:
    """Return a function that tells whether `timeout` seconds have elapsed."""
    deadline = time.monotonic() + timeout
    return lambda: time.monotonic() >= deadline


def _format_cursor(position: Position) -> str:
    return f"{position[0]}.{position[1]}"


def _parse_cursor(cursor: str) -> Position:
    if not (match := re.fullmatch(r"([0-9]{1,15})\.([0-9]{1,18})", cursor)):
        raise InvalidInputError(
            f"The cursor '{cursor[:50]}' is malformed. Start again from the first page.",
            parameter="cursor",
        )
    return int(match[1]), int(match[2])


def _serialize_call(call: StoredCall) -> dict[str, Any]:
    outcome, status = decode_result(call.result)
    call_time = _EPOCH + timedelta(milliseconds=call.time)
    values = msgspec.structs.asdict(call) | {
        "time": call_time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "outcome": outcome,
        "status": status,
        "duration_ms": call.duration_us / 1000,
        "arguments": call.arguments and _decode_arguments(call.arguments),
        "connections": (call.connections or "").split(),
    }
    return {name: values[name] for name in ITEM_FIELDS}


def _decode_arguments(text: str) -> object:
    """Return the JSON value of `text`, or `text` itself if it cannot be decoded."""
    with suppress(msgspec.DecodeError):
        return decode_json(text, object)
    return text
