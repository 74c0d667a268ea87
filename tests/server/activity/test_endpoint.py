"""Guards report calls to the activity endpoint."""

import threading
from collections import Counter
from datetime import datetime

import msgspec
import pytest

from authz.common.clock import DAY, HOUR
from authz.common.concurrency import CooperativeThreadPool
from authz.server.activity import writer
from authz.server.admin.activity.filters import ActivityFilter
from authz.server.store.activity import ingestion
from tests.support.activity import ActivityClient, build_caller
from tests.support.auth_server import APP_CLIENT_ID, FILES_RESOURCE, NOTES_RESOURCE
from tests.support.clients import build_basic_auth_headers, create_machine_client
from tests.support.http import run_concurrently


@pytest.fixture
def client(auth_server):
    return ActivityClient(auth_server)


def list_items(auth_server, **filters):
    return auth_server.container.activity_queries.list_calls(ActivityFilter(**filters)).items


def count_calls(auth_server, dimension):
    usage = auth_server.container.usage_queries.get_breakdown(ActivityFilter(), dimension)
    return {item["id"]: item["request_count"] for item in usage.items}


def test_report_is_stored_once_across_concurrent_retries_and_restart(auth_server, client):
    call = client.build_call(
        trace_id="ab" * 16,
        arguments='{"path":"caf\u00e9\\u0000"}',
        connections="github slack",
        age=1,
    )
    report = client.build_report([call], [build_caller(groups=("sales",))], dropped_count=3)

    responses = run_concurrently(4, lambda _: client.post_report(report))
    auth_server.clock.advance_time(DAY)
    auth_server.restart()
    auth_server.container.periodic_maintenance.purge_activity()
    responses.append(client.post_report(report))

    assert {response.status_code for response in responses} == {204}
    (item,) = list_items(auth_server)
    assert datetime.fromisoformat(item.pop("time")).timestamp() == pytest.approx(
        call.time, abs=0.01
    )
    assert item == {
        "id": 1,
        "subject": "u_alice",
        "username": "alice",
        "groups": ["sales"],
        "client_id": APP_CLIENT_ID,
        "grant_id": "g_alice",
        "resource": NOTES_RESOURCE,
        "method": "tools/call",
        "name": "list_notes",
        "outcome": "allowed",
        "reason": None,
        "status": "ok",
        "duration_ms": 12.5,
        "request_bytes": 100,
        "response_bytes": 200,
        "trace_id": "ab" * 16,
        "arguments": {"path": "caf\u00e9\0"},
        "connections": ["github", "slack"],
    }
    assert auth_server.container.activity_queries.list_reporting_states()[0].dropped_count == 3

    other_client = ActivityClient(auth_server, FILES_RESOURCE)
    other_client.report_calls([other_client.build_call()], id=report.id)
    assert len(list_items(auth_server)) == 2


@pytest.mark.sqlite_only
def test_invalid_report_is_rejected_whole(auth_server, client):
    def encode_report(callers=None, **fields):
        calls = [client.build_call(), client.build_call(**fields)]
        return msgspec.json.encode(client.build_report(calls, callers))

    cases = [
        (403, client.build_report([client.build_call()], resource=FILES_RESOURCE)),
        (413, client.build_report([client.build_call()] * 1000)),
        (400, client.build_report([client.build_call()], dropped_count=2**53)),
        (400, b""),
        (400, b'{"extra":' + b"[" * 60_000),
        (400, encode_report(caller_index=1)),
        (400, encode_report(caller_index=-1)),
        (400, encode_report(name="a\\\0")),
        (400, encode_report(name="x" * 257)),
        (400, encode_report(name="NAME").replace(b"NAME", b"\\ud800")),
        (400, encode_report(name="NAME").replace(b"NAME", b"\\udc00")),
        (400, encode_report(name="NAME").replace(b"NAME", b"\xed\xa0\x80")),
        (400, encode_report(outcome="unknown")),
        (400, encode_report(time=-1)),
        (400, encode_report(time=auth_server.clock() * 1000)),
        (400, encode_report(duration_ms=1e300)),
        (400, encode_report([build_caller("\u00e9" * 1500)])),
        (400, encode_report([build_caller(groups=("",) * 17_000)])),
    ]
    assert [client.post_report(body).status_code for _, body in cases] == [
        status for status, _ in cases
    ]
    machine_client = create_machine_client(auth_server)
    for client.headers in (
        {},
        build_basic_auth_headers(machine_client.id, machine_client.secret),
        build_basic_auth_headers(machine_client.id, "incorrect"),
    ):
        assert client.post_report(encode_report()).status_code == 401
    assert list_items(auth_server) == []
    assert auth_server.container.activity_queries.list_reporting_states()[0].reported_at is None


@pytest.mark.sqlite_only
def test_calls_of_skewed_clock_are_stored_at_server_time_in_order(auth_server, client):
    for skew in -400 * DAY, HOUR, 400 * DAY:
        client.report_calls(
            [client.build_call(name, age=age - skew) for name, age in (("b", 0), ("a", 30))]
        )
    auth_server.container.periodic_maintenance.purge_activity()

    now = int(auth_server.clock() * 1000)
    items = list_items(auth_server, since=now - 90_000, until=now + 1)
    assert [item["name"] for item in items] == list("bbbaaa")


def test_invented_names_are_listed_but_share_one_total(auth_server, client, monkeypatch):
    monkeypatch.setattr(ingestion, "MAX_UNCONFIRMED_OPERATIONS", 2)
    refusal = {"outcome": "refused", "status": None}

    client.report_calls([client.build_call("anonymous", caller_index=None, **refusal)])
    client.report_calls([client.build_call(f"invented{index}", **refusal) for index in range(5)])
    client.report_calls([client.build_call("real"), client.build_call("a://b", method="other")])

    assert count_calls(auth_server, "tool") == {"real": 1, "invented0": 1, None: 5}
    assert count_calls(auth_server, "user") == {"u_alice": 7, None: 1}
    for name in "anonymous", "invented4", "a://b":
        assert [item["name"] for item in list_items(auth_server, tool=name)] == [name]


def test_calls_over_the_hourly_quota_of_a_resource_count_as_dropped(auth_server, client, caplog):
    auth_server.update_settings(activity={"max_megabytes_per_hour": 1})
    files_client = ActivityClient(auth_server, FILES_RESOURCE)

    for index in range(18):
        report = msgspec.json.encode(client.build_report([client.build_call(f"tool_{index}")]))
        for _ in range(2):  # A retry is not counted again.
            assert client.post_report(report.ljust(62_000)).status_code == 204
    auth_server.restart()
    client.report_calls([client.build_call("after_restart")], dropped_count=4)
    files_client.report_calls([files_client.build_call("other_resource")])
    auth_server.clock.advance_time(HOUR)
    client.report_calls([client.build_call("next_hour")])

    expected_names = {"other_resource", "next_hour", *(f"tool_{index}" for index in range(16))}
    assert count_calls(auth_server, "tool").keys() == expected_names
    states = auth_server.container.activity_queries.list_reporting_states()
    assert [state.dropped_count for state in states] == [7, 0]
    assert caplog.text.count("activity.quota_exceeded") == 1


def test_zero_retention_days_stores_only_totals(auth_server, client):
    auth_server.update_settings(activity={"retention_days": 0})

    for _ in range(2):
        client.report_calls([client.build_call(), client.build_call(age=2 * DAY)])

    assert list_items(auth_server) == []
    assert count_calls(auth_server, "user") == {"u_alice": 4}
    assert count_calls(auth_server, "tool") == {"list_notes": 4}


@pytest.mark.sqlite_only
def test_heartbeat_updates_reporting_state_and_metrics_under_wsgi(make_auth_server):
    token = "m" * 32
    auth_server = make_auth_server(path="/auth", metrics={"token": token}).start_wsgi()
    client, queries = ActivityClient(auth_server), auth_server.container.activity_queries

    client.report_calls([], dropped_count=7)
    auth_server.clock.advance_time(HOUR)
    assert [state.is_reporting for state in queries.list_reporting_states()] == [False, False]
    client.report_calls([])

    assert [state.is_reporting for state in queries.list_reporting_states()] == [True, False]
    headers = {"Authorization": f"Bearer {token}"}
    metrics = auth_server.http.get(f"{auth_server.issuer}/metrics", headers=headers).text
    assert f'authz_activity_dropped_calls_total{{resource="{NOTES_RESOURCE}"}} 7.0' in metrics
    assert f'_last_report_timestamp_seconds{{resource="{FILES_RESOURCE}"}} 0.0' in metrics


@pytest.mark.sqlite_only
def test_report_is_deferred_while_writer_is_behind(auth_server, client, monkeypatch):
    pool, release = CooperativeThreadPool("the activity log", 1, 1, 0.05), threading.Event()
    report = client.build_report([client.build_call()])
    with monkeypatch.context() as patch:
        patch.setattr(writer, "_REPORT_POOL", pool)
        pool.submit(release.wait, 30)
        response = client.post_report(report)
        release.set()

    assert (response.status_code, response.headers["Retry-After"]) == (503, "2")
    assert client.post_report(report).status_code == 204
    assert len(list_items(auth_server)) == 1


def test_reports_of_several_servers_in_one_batch_keep_their_callers(make_auth_server, monkeypatch):
    monkeypatch.setattr(writer, "DELAY_SUSPENSION", 0)
    monkeypatch.setattr(writer, "MAX_CALLS_PER_TRANSACTION", 7)
    auth_server = make_auth_server().start()
    clients = [ActivityClient(auth_server, url) for url in (NOTES_RESOURCE, FILES_RESOURCE)] * 2
    reports = [
        client.build_report(
            [client.build_call(f"tool{index}", caller_index=value) for value in (1, None, 0)],
            [build_caller(f"first{index}"), build_caller(f"second{index}")],
        )
        for index, client in enumerate(clients)
    ]

    responses = run_concurrently(
        8, lambda index: clients[index % 4].post_report(reports[index % 4])
    )

    assert {response.status_code for response in responses} == {204}
    stored_calls = [
        (item["resource"], item["username"], item["name"]) for item in list_items(auth_server)
    ]
    assert Counter(stored_calls) == Counter(
        (client.resource, username, f"tool{index}")
        for index, client in enumerate(clients)
        for username in (f"first{index}", f"second{index}", None)
    )
