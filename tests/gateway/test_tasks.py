"""The gateway binds each task ID to its caller, because the upstream cannot identify callers."""

import json

import pytest

from authz.common.json_depth import MAX_JSON_DEPTH
from authz.guard.mcp.message import MAX_SUBSCRIPTIONS
from authz.guard.middleware.asgi_stream import THREAD_OFFLOAD_BYTES
from tests.support.middleware import build_rpc_request, build_stateless_request, build_tool_call
from tests.support.nesting import build_nested_list

RELATED_TASK_KEY = "io.modelcontextprotocol/related-task"


@pytest.fixture
def task_id(gateway, upstream):
    """Return the signed ID that alice receives for the upstream's task `t.1`."""
    body, headers = build_stateless_request(build_tool_call("export"))
    extensions = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
    body["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"] = extensions
    upstream.responder = lambda handler: handler.send_result(
        {"resultType": "task", "taskId": "t.1"}
    )
    signed_id = gateway.send_request(body=body, headers=headers).json()["result"]["taskId"]
    upstream.requests.clear()
    return signed_id


def build_task_requests(task_id):
    return [
        *(
            build_rpc_request(f"tasks/{verb}", taskId=task_id)
            for verb in ("get", "result", "update", "cancel")
        ),
        build_rpc_request("subscriptions/listen", notifications={"taskIds": [task_id]}),
        build_rpc_request("tools/call", name="add", _meta={RELATED_TASK_KEY: {"taskId": task_id}}),
    ]


def test_task_id_is_valid_only_for_original_caller(gateway, upstream, task_id):
    for presented_id, path, claims in (
        (task_id, "/open", {"sub": "u_bob"}),
        (task_id, "/open", {"client_id": "c_other"}),
        (task_id, "/upstream-token", {}),
        (task_id.replace("t.1", "t.2"), "/open", {}),
        ("t.1", "/open", {}),
        (1, "/open", {}),
    ):
        for body in build_task_requests(presented_id):
            response = gateway.send_request(path, body, token=gateway.issue_token(path, **claims))
            assert response.json()["error"]["code"] == -32602
    response = gateway.send_request(body=build_rpc_request("tasks/list"))
    assert response.json()["error"]["code"] == -32601
    assert upstream.requests == []

    returned_ids = [
        gateway.send_request(body=body).json()["result"]["taskId"]
        for body in build_task_requests(task_id)
    ]

    assert [json.loads(request.body) for request in upstream.requests] == build_task_requests("t.1")
    assert set(returned_ids) == {task_id}


def test_escaped_duplicate_or_variant_task_id_keys_are_rejected(gateway, upstream, task_id):
    for method, params in (
        ("t\\u0061sks/get", '"t\\u0061skId":"t.1"'),
        ("tasks/get", f'"taskId":"t.1","taskId":"{task_id}"'),
        ("tasks/get", f'"taskId":"{task_id}","task_id":"t.1"'),
        ("subscriptions/listen", '"notifications":{"TA_SKIDS":["t.1"]}'),
        ("subscriptions/listen", '"notifications":{"ta\N{LATIN SMALL LETTER LONG S}kIds":["t.1"]}'),
    ):
        body = f'{{"jsonrpc":"2.0","id":1,"method":"{method}","params":{{{params}}}}}'
        assert "error" in gateway.send_request(body=body.encode()).json()
    assert upstream.requests == []


def test_unsigned_task_id_is_forwarded_only_in_response_or_notification(gateway, upstream):
    for message in (
        *build_task_requests("t.1"),
        build_rpc_request("Tasks/Get", taskId="t.1"),
        build_rpc_request("tasks/get", taskId=None),
    ):
        for body in (
            message,
            message | {"id": None},
            {key: message[key] for key in message if key != "id"},
        ):
            gateway.send_request(
                body=body, headers={"mcp-name": "t.1"} if "name" not in str(message) else {}
            )
    gateway.send_request(body=build_rpc_request("tasks/search"))
    assert upstream.requests == []

    related_task = {"_meta": {RELATED_TASK_KEY: {"taskId": "client-task"}}}
    client_messages = [
        {"jsonrpc": "2.0", "id": 1, "result": related_task},
        {"jsonrpc": "2.0", "method": "notifications/progress", "params": related_task},
    ]
    for body in client_messages:
        gateway.send_request(body=body)
    assert [json.loads(request.body) for request in upstream.requests] == client_messages


def test_task_id_count_is_limited_before_verification(gateway, upstream, task_id):
    def get_error_reason(task_id_count):
        body = build_rpc_request(
            "subscriptions/listen", notifications={"taskIds": [task_id] * task_id_count}
        )
        return gateway.send_request(body=body).json().get("error", {}).get("data", {}).get("reason")

    assert get_error_reason(MAX_SUBSCRIPTIONS) is None
    assert get_error_reason(MAX_SUBSCRIPTIONS + 1) == "too_many_subscriptions"
    assert len(upstream.requests) == 1


@pytest.mark.parametrize(
    "padding_size", [0, THREAD_OFFLOAD_BYTES], ids=["event_loop", "worker_thread"]
)
def test_request_is_forwarded_up_to_nesting_limit(gateway, upstream, padding_size):
    def send_request(depth):
        message = build_tool_call("task", pad="x" * padding_size, deep=build_nested_list(depth - 3))
        return gateway.send_request(body=message)

    assert send_request(MAX_JSON_DEPTH).status_code == 200
    assert send_request(MAX_JSON_DEPTH + 1).json()["error"]["data"] == {"reason": "too_deep"}
    assert len(upstream.requests) == 1


def test_task_result_is_rewritten_up_to_nesting_limit(gateway, upstream, task_id):
    def get_task(depth):
        result = {"taskId": "t.1", "deep": build_nested_list(depth - 2)}
        upstream.responder = lambda handler: handler.send_result(result)
        return gateway.send_request(body=build_rpc_request("tasks/get", taskId=task_id)).json()

    assert get_task(MAX_JSON_DEPTH)["result"]["taskId"] == task_id
    assert "128 levels" in get_task(MAX_JSON_DEPTH + 1)["error"]["message"]


def test_mcp_name_header_must_match_task_id_and_is_rewritten(gateway, upstream, task_id):
    body, headers = build_stateless_request(build_rpc_request("tasks/get", taskId=task_id))

    assert gateway.send_request(body=body, headers=headers | {"mcp-name": "t.2"}).status_code == 400
    assert (
        gateway.send_request(body=body, headers=headers | {"mcp-name": task_id}).status_code == 200
    )

    assert [request.headers["mcp-name"] for request in upstream.requests] == ["t.1"]


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_upstream_task_ids_in_stream_are_rewritten_to_signed_ids(
    gateway, upstream, task_id, method
):
    def build_messages(task_id):
        related_task = {RELATED_TASK_KEY: {"taskId": task_id}}
        return [
            {"method": "notifications/tasks", "params": {"taskId": task_id}},
            {"method": "notifications/any", "params": {"notifications": {"taskIds": [task_id]}}},
            {"id": 5, "method": "elicitation/create", "params": {"_meta": related_task}},
            {"id": 6, "method": "tasks/get", "params": {"taskId": "client-task"}},
            {
                "id": 1,
                "result": {"task": {"taskId": task_id}, "structuredContent": {"taskId": "7"}},
            },
        ]

    def send_events(handler):
        handler.start_stream()
        for message in build_messages("t.1"):
            handler.write_chunk(b"data: %s\n\n" % json.dumps(message).encode())
        handler.write_chunk(b"")

    upstream.responder = send_events
    body = build_rpc_request("tools/call", name="export", task={}) if method == "POST" else None

    events = gateway.send_request(body=body, method=method).text.split("data: ")[1:]

    assert [json.loads(event) for event in events] == build_messages(task_id)
