import gc
import json
import logging
import subprocess
import sys
import threading

from authz.guard import Guard, Policy, Rule
from authz.guard.mcp.errors import PolicyDeniedError
from authz.guard.pipeline.audit import MAX_QUEUED_DECISIONS, DecisionLogger
from authz.guard.pipeline.request import RequestContext
from tests.support.issuer import RESOURCE
from tests.support.middleware import AsgiDriver, build_rpc_request, build_tool_call
from tests.support.tools import REPOSITORY_ROOT

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
TRACEPARENT = f"00-{TRACE_ID}-00f067aa0ba902b7-01"


def read_audit_lines(app, capsys):
    app.guard.flush()
    return capsys.readouterr().err.splitlines()


def test_decision_is_logged_as_one_line_without_token_or_arguments(
    make_guarded_app, stub_issuer, capsys, caplog
):
    caplog.set_level(logging.DEBUG)
    policy = Policy([Rule(tools=["pay"], when="arguments.n < 5"), Rule(tools=["add"])])
    app, token = make_guarded_app(policy, audit=True), stub_issuer.issue_token(client_id="app")
    meta = {"traceparent": TRACEPARENT}

    app.send_request(
        build_rpc_request("tools/call", name="add", arguments={"text": "hunter2"}, _meta=meta),
        token,
    )
    app.send_request(build_tool_call("pay", n="hunter2"), token, {"traceparent": TRACEPARENT})
    app.send_request(build_tool_call("add"), token[:-2], {"traceparent": "hunter2"})

    audit_lines = read_audit_lines(app, capsys)
    allowed_entry, denied_entry, unauthenticated_entry = map(json.loads, audit_lines)
    assert allowed_entry == {
        "time": allowed_entry["time"],
        "resource": RESOURCE,
        "issuer": stub_issuer.url,
        "subject": "u_alice",
        "username": "alice",
        "client_id": "app",
        "method": "tools/call",
        "name": "add",
        "rule": 2,
        "outcome": "allowed",
        "reason": None,
        "trace_id": TRACE_ID,
    }
    assert (denied_entry["rule"], denied_entry["reason"], denied_entry["trace_id"]) == (
        1,
        "condition_error",
        TRACE_ID,
    )
    assert (unauthenticated_entry["subject"], unauthenticated_entry["reason"]) == (
        None,
        "invalid_token",
    )
    for secret in ("hunter2", token.rpartition(".")[2][:20]):
        assert secret not in "".join(audit_lines) + caplog.text


def test_control_characters_in_name_are_escaped_in_audit_line(
    make_guarded_app, stub_issuer, capsys
):
    app, name = make_guarded_app(audit=True), 'a"}\n{\x1b[2J\x7f\x9b\u202e\u2028\U000e0041'

    app.send_request(build_tool_call(name + "x" * 5000), stub_issuer.issue_token())

    [line] = read_audit_lines(app, capsys)
    assert line.isprintable()
    assert json.loads(line)["name"] == name.ljust(256, "x")


def test_blocked_or_failing_sink_does_not_delay_requests(synced_issuer, stub_issuer, caplog):
    unblock_sink, logged_names = threading.Event(), []

    def write_decision(decision):
        unblock_sink.wait(60)
        logged_names.append(decision.name)
        raise OSError("disk full")

    app = AsgiDriver(Guard(synced_issuer, RESOURCE, audit=write_decision))
    assert all(
        app.send_request(build_tool_call(name), stub_issuer.issue_token()).app_request
        for name in "abc"
    )
    assert logged_names == []

    unblock_sink.set()
    app.guard.flush()
    assert logged_names == ["a", "b", "c"]
    assert "disk full" in caplog.text


def test_queue_overflow_drops_lines_and_logs_dropped_count(caplog):
    unblock_sink, audit_lines = threading.Event(), []
    decision_logger = DecisionLogger(
        RESOURCE, lambda decision: unblock_sink.wait(60) and audit_lines.append(None)
    )
    request = RequestContext("POST", "/mcp", {}, Policy())

    for _ in range(MAX_QUEUED_DECISIONS + 1000):
        decision_logger.record_decision(request, "refused", "no_token", None)
    unblock_sink.set()
    decision_logger.flush()

    assert (
        f"{MAX_QUEUED_DECISIONS + 1000 - len(audit_lines)} audit lines were dropped" in caplog.text
    )


def test_queued_lines_are_flushed_at_exit():
    script = """
from authz.guard import Guard
from tests.support.middleware import AsgiDriver
app = AsgiDriver(Guard("https://auth.example.com", "https://example.com/mcp"))
for _ in range(50):
    app.send_request()
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=REPOSITORY_ROOT, capture_output=True
    )

    assert result.stderr.count(b'"reason":"no_token"') == 50


def test_policy_denied_error_is_garbage_collected_in_audit_mode(make_guarded_app, stub_issuer):
    app = make_guarded_app(Policy([Rule(tools=["other"])], mode="audit"))

    assert app.send_request(build_tool_call("leak_sentinel"), stub_issuer.issue_token()).app_request

    gc.collect()
    denial_errors = (
        instance for instance in gc.get_objects() if type(instance) is PolicyDeniedError
    )
    assert not [error for error in denial_errors if "leak_sentinel" in error.message]
