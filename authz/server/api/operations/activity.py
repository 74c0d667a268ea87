"""The operations that list and count the calls that guards reported."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, UnsetType

from authz.common.clock import format_timestamp
from authz.protocol.activity import CallStatus, DecisionOutcome
from authz.server.admin.activity.filters import OUTCOMES, STATUSES, ActivityFilter
from authz.server.admin.activity.usage import Dimension, Usage, format_usage_period
from authz.server.api.fields import (
    ClientFilter,
    Order,
    ResourceFilter,
    TimeFilter,
    Timestamp,
    UserFilter,
    describe_matches,
)
from authz.server.api.operation import Context, declare_operation
from authz.server.api.paging import ItemList, ListRequest
from authz.server.settings.admin_resources import AUDIT_READ

# Each page of usage counts all calls again, so one page can hold a large installation's users.
MAX_USAGE_PAGE_SIZE = 100_000

_Milliseconds = Annotated[int, Meta(ge=0, le=2**62)]


class CallItem(msgspec.Struct):
    id: int
    time: Timestamp
    subject: str | None
    username: str | None
    groups: list[str]
    client_id: str | None
    grant_id: str | None
    resource: str
    method: str
    name: str | None
    outcome: DecisionOutcome
    reason: str | None
    status: CallStatus | None
    duration_ms: float
    request_bytes: int
    response_bytes: int
    trace_id: str | None
    arguments: Any
    connections: list[str]


class CallList(ItemList[CallItem]):
    client_names: Annotated[dict[str, str], Meta(description="The current names, by client ID.")]
    retention_days: Annotated[int, Meta(description="The number of days for which calls are kept.")]


class UsageItem(msgspec.Struct, kw_only=True):
    """The counts for one value. Only a tool has a `resource`."""

    id: str | None
    name: str | None
    resource: str | UnsetType = UNSET
    request_count: int
    call_count: int
    refused_count: int
    held_count: int
    error_count: int


class UsageList(ItemList[UsageItem]):
    """Counts for a period, which is shorter than requested if `notices` says so."""

    period_start: Timestamp
    period_end: Timestamp


class CallFilters(ListRequest):
    user: UserFilter = None
    client: ClientFilter = None
    grant: Annotated[str | None, Meta(description="A grant's ID.")] = None
    group: Annotated[str | None, Meta(description="A group at the time of the call.")] = None
    resource: ResourceFilter = None
    tool: str | None = None
    outcome: Annotated[str | None, Meta(description=", ".join(OUTCOMES))] = None
    status: Annotated[str | None, Meta(description=", ".join(STATUSES))] = None
    since: TimeFilter = None
    until: TimeFilter = None


class ListCalls(CallFilters):
    order: Order = "newest"


class CountCalls(CallFilters, kw_only=True):
    by: Annotated[Dimension, Meta(description="What each item counts.")]
    since: TimeFilter = "30d"
    limit: Annotated[
        int, Meta(ge=1, le=MAX_USAGE_PAGE_SIZE, description="The maximum number of items.")
    ] = 1000


@declare_operation("GET", "/activity", AUDIT_READ)
def list_calls(context: Context, request: ListCalls) -> CallList:
    """List the calls that guards reported."""
    container = context.container
    filters, notices = _parse_filters(context, request)
    # The end is fixed by the first page, so that a listing ends while calls keep arriving.
    position, until = request.decode_cursor(tuple[str, _Milliseconds]) or (None, filters.until)
    if request.order == "oldest":
        until = min(until, math.ceil(container.clock() * 1000) + 1)
    filters = msgspec.structs.replace(filters, until=until)
    list_page = container.activity_queries.list_calls
    if request.order == "oldest":
        page = list_page(filters, limit=request.limit, after=position or "0.0")
        calls, position = page.items[::-1], page.newer_cursor
    else:
        page = list_page(filters, limit=request.limit, before=position)
        calls, position = page.items, page.older_cursor
    items = msgspec.convert(calls, list[CallItem])
    return CallList(
        items,
        request.encode_cursor(position and (position, until)),
        notices + _describe_missing_calls(context, filters.resource, filters.since / 1000),
        client_names=container.client_queries.get_client_names(item.client_id for item in items),
        retention_days=container.settings.activity.retention_days,
    )


@declare_operation("GET", "/usage", AUDIT_READ)
def count_calls(context: Context, request: CountCalls) -> UsageList:
    """Count the calls by user, group, client, resource or tool, highest count first."""
    filters, notices = _parse_filters(context, request)
    usage = context.container.usage_queries.get_breakdown(
        filters, request.by, timeout=context.query_timeout
    )
    now = context.container.clock()
    if usage.is_period_adjusted:
        notices.append(_describe_period(usage, now))
    page = request.slice_items(usage.items)
    return UsageList(
        msgspec.convert(page.items, list[UsageItem]),
        page.next_cursor,
        notices + _describe_missing_calls(context, filters.resource, usage.since),
        *format_usage_period(usage, now),
    )


def _parse_filters(context: Context, request: CallFilters) -> tuple[ActivityFilter, list[str]]:
    names = {*CallFilters.__struct_fields__} - {*ListRequest.__struct_fields__}
    values = {name: getattr(request, name) for name in names}
    filters, name_filters = context.container.activity_filter_parser.parse_filter(**values)
    return filters, describe_matches(*name_filters)


def _describe_period(usage: Usage, now: float) -> str:
    cause = "the records that the requested period needs are no longer stored"
    if usage.is_timed_out:
        cause = "the count timed out. Request the earlier period separately"
    start, end = format_usage_period(usage, now)
    return f"These counts are from {start} to {end if usage.until else 'now'}, because {cause}."


def _describe_missing_calls(context: Context, resource: str | None, since: float) -> list[str]:
    """Return a notice for each MCP server whose calls may be missing."""
    notices = []
    for state in context.container.activity_queries.list_reporting_states():
        if resource not in (None, state.resource):
            continue
        if state.reported_at is None and state.is_expected:
            notices.append(
                f"{state.resource} has never reported calls. Give its guard or gateway the "
                "credentials from `authz clients create --for-resource`."
            )
        elif state.dropped_at is not None and state.dropped_at >= since:
            notices.append(
                f"{state.resource} has dropped {state.dropped_count} calls, "
                f"most recently before {format_timestamp(state.dropped_at)}."
            )
    return notices
