"""Lists and counts equal those computed from the reported calls, wherever the calls are stored."""

import math
import random
from collections import Counter, defaultdict
from functools import partial
from itertools import batched

import msgspec
import pytest

from authz.common.clock import DAY, HOUR
from authz.server.admin.activity.filters import ActivityFilter
from authz.server.admin.activity.usage import COUNT_NAMES, DIMENSIONS
from authz.server.store.activity import ingestion, selection, summaries, summary_building, totals
from tests.support.activity import ActivityClient, build_caller
from tests.support.auth_server import FILES_RESOURCE, NOTES_RESOURCE

CALLERS = [
    build_caller("alice", groups=("sales", "editors")),
    build_caller("alice", groups=("sales",), client_id="c_editor", grant_id="g_second"),
    build_caller("bob", groups=("Sales", 'a,"sales')),
    build_caller(None, subject="c_robot", client_id="c_robot", grant_id=None),
]
RESULTS = [
    *[("allowed", "ok")] * 3,
    ("allowed", "tool_error"),
    ("allowed", "cancelled"),
    ("would_refuse", "upstream_error"),
    ("refused", None),
    ("held", None),
]
FILTER_VALUES = [
    {},
    {"subjects": ("u_alice",)},
    {"client_ids": ("c_editor",)},
    {"grant_id": "g_bob", "status": "ok"},
    {"group": "sales"},
    {"resource": FILES_RESOURCE, "outcome": "refused"},
    {"status": "cancelled"},
    {"tool": "search"},
    {"tool": "search", "group": "sales", "resource": NOTES_RESOURCE},
    {"tool": "unknown"},
    {"resource": NOTES_RESOURCE},
    {"client_ids": ("c_editor", "c_robot"), "tool": "read"},
    {"group": "Sales", "resource": FILES_RESOURCE, "status": "ok"},
    {"tool": "write", "resource": FILES_RESOURCE, "outcome": "allowed"},
]


@pytest.fixture
def records(auth_server, monkeypatch):
    """Report calls of 45 days, partly out of order. Return a dict per call, newest first."""
    monkeypatch.setattr(totals, "SEGMENT_SIZE", 30)
    monkeypatch.setattr(selection, "_MAX_LOOKUPS_PER_SEGMENT", 3)
    generator, records = random.Random(1), []
    clients = [ActivityClient(auth_server, url) for url in (NOTES_RESOURCE, FILES_RESOURCE)]
    for index in range(20):
        auth_server.clock.advance_time(2.25 * DAY)
        client, calls = clients[index % 2], []
        for _ in range(15):
            outcome, status = generator.choice(RESULTS)
            name = generator.choice(["search", "read", "write", None])
            call = client.build_call(
                name,
                time=int(auth_server.clock()) - generator.randrange(100) * HOUR,
                caller_index=generator.randrange(len(CALLERS)),
                method="tools/call" if name else "tools/list",
                outcome=outcome,
                status=status,
            )
            calls.append(call)
            record = msgspec.structs.asdict(call) | msgspec.structs.asdict(
                CALLERS[call.caller_index]
            )
            records.append(record | {"id": len(records) + 1, "resource": client.resource})
        client.report_calls(calls, CALLERS)
    return sorted(records, key=lambda record: (record["time"], record["id"]), reverse=True)


def select_records(records, filters):
    return [
        record
        for record in records
        if filters.since <= record["time"] * 1000 < filters.until
        and record["subject"] in (filters.subjects or [record["subject"]])
        and record["client_id"] in (filters.client_ids or [record["client_id"]])
        and filters.group in (None, *record["groups"])
        and filters.tool in (None, record["name"])
        and all(
            getattr(filters, key) in (None, record[key])
            for key in ("grant_id", "resource", "outcome", "status")
        )
    ]


def count_records(records, list_keys):
    counts = defaultdict(Counter)
    for record in records:
        for key in list_keys(record):
            counts[key].update(
                request_count=1,
                call_count=int(record["method"] == "tools/call" and record["status"] is not None),
                refused_count=int(record["outcome"] == "refused"),
                held_count=int(record["outcome"] == "held"),
                error_count=int(record["status"] in ("tool_error", "upstream_error")),
            )
    return {key: dict(values) for key, values in counts.items()}


def assert_breakdown_matches(usage, records, filters, dimension):
    list_keys = {
        "user": lambda record: [(record["subject"], None)],
        "group": lambda record: [(group, None) for group in record["groups"] or [None]],
        "client": lambda record: [(record["client_id"], None)],
        "resource": lambda record: [(record["resource"], None)],
        "tool": lambda record: [(record["name"], record["resource"])] if record["name"] else [],
    }[dimension]
    covered_filters = msgspec.structs.replace(
        filters, since=usage.since * 1000, until=(usage.until or math.inf) * 1000
    )
    counts = {
        (item["id"], item.get("resource")): {name: item[name] for name in COUNT_NAMES}
        for item in usage.items
    }
    expected = count_records(select_records(records, covered_filters), list_keys)
    assert counts == expected, (filters, dimension)


def update_summaries(auth_server):
    list(
        summary_building.update_summaries(auth_server.container.db, int(auth_server.clock()) * 1000)
    )


def list_summaries(auth_server):
    return auth_server.container.db.run_query(summaries.list_summaries)


@pytest.mark.parametrize("has_summaries", [False, True])
def test_counts_and_pages_match_reported_calls(auth_server, records, has_summaries):
    container, now = auth_server.container, int(auth_server.clock())
    if has_summaries:
        update_summaries(auth_server)
        lengths = {item.end_day - item.first_day for item in list_summaries(auth_server)}
        assert lengths == {1, 4, 16}
    periods = [
        {"since": (now - 50 * DAY) * 1000},
        {"since": (now - 20 * DAY - HOUR) * 1000, "until": (now - 7 * HOUR) * 1000},
        {"since": (now - 30 * HOUR) * 1000},
    ]
    for index, values in enumerate(FILTER_VALUES):
        for period in periods if not values else [periods[index % 2]]:
            filters = ActivityFilter(**values, **period)
            for dimension in DIMENSIONS:
                usage = container.usage_queries.get_breakdown(filters, dimension, timeout=math.inf)
                assert not usage.is_period_adjusted
                assert_breakdown_matches(usage, records, filters, dimension)
            assert_series_matches(container, records, filters)
            if not has_summaries:
                assert_pages_match(container, records, filters)


def assert_series_matches(container, records, filters):
    series = container.usage_queries.get_time_series(filters, timeout=math.inf)
    counts = {item.pop("time"): item for item in series.items if item["request_count"]}
    assert counts == count_records(
        select_records(records, filters),
        lambda record: [record["time"] // series.interval * series.interval],
    )


def assert_pages_match(container, records, filters):
    def list_page(**cursor):
        return container.activity_queries.list_calls(filters, limit=70, timeout=math.inf, **cursor)

    pages = [list_page()]
    while cursor := pages[-1].older_cursor:
        pages.append(list_page(before=cursor))
        assert list_page(after=pages[-1].newer_cursor) == pages[-2]
    expected_ids = [record["id"] for record in select_records(records, filters)]
    assert [tuple(item["id"] for item in page.items) for page in pages] == (
        list(batched(expected_ids, 70, strict=False)) or [()]
    )


def report_late_call(client, records, age):
    call = client.build_call("search", time=int(client.auth_server.clock()) - age)
    client.report_calls([call], CALLERS)
    record = msgspec.structs.asdict(call) | msgspec.structs.asdict(CALLERS[0])
    records.append(record | {"resource": client.resource})


def assert_counts_match(container, records, filters, dimensions=DIMENSIONS):
    for dimension in dimensions:
        usage = container.usage_queries.get_breakdown(filters, dimension, timeout=math.inf)
        assert not usage.is_period_adjusted
        assert_breakdown_matches(usage, records, filters, dimension)


def test_late_calls_are_counted_during_and_after_summarizing(auth_server, records):
    container, client = auth_server.container, ActivityClient(auth_server)
    filters = ActivityFilter(group="sales")
    interrupted_update = summary_building.update_summaries(container.db, 0)
    next(interrupted_update)
    [pending_summary] = list_summaries(auth_server)
    age = int(auth_server.clock()) - pending_summary.first_day * DAY

    report_late_call(client, records, age)
    list(interrupted_update)
    assert pending_summary.id not in {item.id for item in list_summaries(auth_server)}
    assert_counts_match(container, records, filters)

    report_late_call(client, records, 5 * DAY)
    assert_counts_match(container, records, filters)

    stale_count = len(list_summaries(auth_server))
    update_summaries(auth_server)
    assert len(list_summaries(auth_server)) > stale_count
    assert_counts_match(container, records, filters)


@pytest.mark.sqlite_only
def test_abandoned_summary_is_rebuilt(auth_server, records):
    db, now = auth_server.container.db, int(auth_server.clock())
    next(summary_building.update_summaries(db, (now - 2 * HOUR) * 1000))
    [abandoned_summary] = list_summaries(auth_server)

    update_summaries(auth_server)

    assert {item.status for item in list_summaries(auth_server)} == {"complete"}
    assert db.run_query(summaries.read_parts, [abandoned_summary.id]) == {abandoned_summary.id: {}}
    assert_counts_match(auth_server.container, records, ActivityFilter())


def test_summaries_are_restored_from_backup(auth_server, records, tmp_path):
    update_summaries(auth_server)
    expected_summaries = set(list_summaries(auth_server))
    auth_server.run_cli("backup", backup_path := tmp_path / "backup")
    report_late_call(ActivityClient(auth_server), [], 5 * DAY)

    auth_server.run_cli("restore", backup_path, "--overwrite", "--yes")

    assert set(list_summaries(auth_server)) == expected_summaries
    assert_counts_match(auth_server.container, records, ActivityFilter(group="sales"))


def test_summaries_are_exact_without_call_retention(auth_server, records):
    container, now = auth_server.container, int(auth_server.clock())
    # The last segment still has calls when the retention changes to zero days.
    client = ActivityClient(auth_server)
    report_late_call(client, records, 0)
    auth_server.clock.advance_time(3 * DAY)
    for age in 0, 5 * DAY:
        call = client.build_call("search", time=now + 3 * DAY - age)
        report = ingestion.ReceivedReport(
            "c", client.build_report([call], CALLERS), [call.time * 1000], 100
        )
        container.db.run_transaction(
            partial(ingestion.store_reports, retains_calls=False, max_bytes_per_hour=1000),
            [report],
            now * 1000,
        )
        record = msgspec.structs.asdict(call) | msgspec.structs.asdict(CALLERS[0])
        records.append(record | {"resource": client.resource})
        update_summaries(auth_server)

        assert {item.source for item in list_summaries(auth_server)} == {"totals"}
        assert_counts_match(container, records, ActivityFilter())


def test_timed_out_query_states_its_period_and_can_continue(auth_server, records):
    container = auth_server.container
    filters = ActivityFilter(group="sales")
    update_summaries(auth_server)

    usage = container.usage_queries.get_breakdown(filters, "tool", timeout=0)
    pages = [container.activity_queries.list_calls(filters, limit=500, timeout=0)]
    while cursor := pages[-1].older_cursor:
        assert pages[-1].searched_to
        pages.append(
            container.activity_queries.list_calls(filters, limit=500, before=cursor, timeout=0)
        )

    assert usage.is_timed_out
    assert usage.is_period_adjusted
    assert_breakdown_matches(usage, records, filters, "tool")
    assert len(pages) > 2
    assert [item["id"] for page in pages for item in page.items] == [
        record["id"] for record in select_records(records, filters)
    ]


def test_retention_deletes_calls_and_later_totals(auth_server, records):
    container, now = auth_server.container, int(auth_server.clock())
    queries, cutoff = container.activity_queries, (now // DAY - 30) * DAY
    filters = ActivityFilter(since=((now // DAY - 40) * DAY + HOUR) * 1000)

    container.periodic_maintenance.purge_activity()

    assert [item["id"] for item in queries.list_calls(ActivityFilter(), limit=500).items] == [
        record["id"] for record in records if record["time"] >= cutoff
    ]
    usage = container.usage_queries.get_breakdown(filters, "user", timeout=math.inf)
    assert (usage.since, usage.is_period_adjusted) == ((now // DAY - 40) * DAY, True)
    assert_breakdown_matches(usage, records, filters, "user")
    oldest_first = records[::-1]
    assert queries.get_last_calls("grant_id", ["g_alice", "g_second", "g_bob", "g_unused"]) == {
        record["grant_id"]: record["time"] for record in oldest_first if record["grant_id"]
    }
    assert queries.get_last_calls_of_user("u_alice") == {
        (record["client_id"], record["resource"]): record["time"]
        for record in oldest_first
        if record["subject"] == "u_alice"
    }

    auth_server.clock.advance_time(100 * DAY)
    container.periodic_maintenance.purge_activity()
    usage = container.usage_queries.get_breakdown(ActivityFilter(), "tool", timeout=math.inf)
    assert not usage.is_period_adjusted
    assert_breakdown_matches(usage, records, ActivityFilter(), "tool")

    auth_server.clock.advance_time(320 * DAY)
    client = ActivityClient(auth_server)
    client.report_calls([client.build_call("search")], CALLERS)
    deleted_counts = container.periodic_maintenance.purge_activity()
    assert deleted_counts["activity_callers"] == 2 * len(CALLERS) - 1
    usage = container.usage_queries.get_breakdown(ActivityFilter(), "tool", timeout=math.inf)
    assert [(item["id"], item["call_count"]) for item in usage.items] == [("search", 1)]
    assert list_summaries(auth_server) == []
