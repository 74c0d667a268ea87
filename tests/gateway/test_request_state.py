"""The gateway signs `requestState` in any encoding of a result, and verifies it in any request."""

import json
import threading

import pytest

from authz.gateway.messages import INSPECTED_PREFIX_BYTES
from tests.support.middleware import build_rpc_request, build_stateless_request, build_tool_call

INPUT_REQUIRED_RESULT = {"resultType": "input_required", "requestState": 'état "1".a'}
ROUND_TRIP_REQUESTS = (
    build_tool_call("export"),
    build_rpc_request("prompts/get", name="summary"),
    build_rpc_request("resources/read", uri="notes://1"),
)


def send_call(gateway, message=ROUND_TRIP_REQUESTS[0], path="/open", params=(), **options):
    body, headers = build_stateless_request(message)
    body["params"] |= params
    return gateway.send_request(path, body, headers=headers, **options)


def encode_response(result, **options):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}, **options).encode()


def respond_with_chunks(upstream, chunks):
    def send_stream(handler):
        handler.start_stream()
        for chunk in *chunks, b"":
            handler.write_chunk(chunk)

    upstream.responder = send_stream


def assert_state_is_restored(gateway, upstream, state):
    upstream.reset()
    send_call(gateway, params={"requestState": state})
    (request,) = upstream.requests
    assert json.loads(request.body)["params"]["requestState"] == 'état "1".a'


@pytest.mark.parametrize("message", ROUND_TRIP_REQUESTS, ids=lambda message: message["method"])
def test_state_is_valid_only_for_original_user_client_and_resource(gateway, upstream, message):
    upstream.responder = lambda handler: handler.send_result(INPUT_REQUIRED_RESULT)
    state = send_call(gateway, message).json()["result"]["requestState"]
    upstream.reset()

    for presented_state, path, claims in (
        (state, "/open", {"sub": "u_bob"}),
        (state, "/open", {"client_id": "c_other"}),
        (state, "/upstream-token", {}),
        (state.replace("1", "2", 1), "/open", {}),
        (INPUT_REQUIRED_RESULT["requestState"], "/open", {}),
        ("", "/open", {}),
        ([state], "/open", {}),
    ):
        token = gateway.issue_token(path, **claims)
        response = send_call(gateway, message, path, {"requestState": presented_state}, token=token)
        assert response.json()["error"]["code"] == -32602

    assert upstream.requests == []
    assert_state_is_restored(gateway, upstream, state)


@pytest.mark.parametrize(
    "members",
    [
        '"requestState":"raw"',
        '"r\\u0065questState":"raw"',
        '"request_state":"raw"',
        '"REQUESTSTATE":"raw"',
        '"reque\N{LATIN SMALL LIGATURE ST}State":"raw"',
        '"arguments":{"text":"Müsli\\n"},"requestState":"raw"',
        '"requestState":"raw","requestState":null',
        '"requestState":"\\ud800"',
    ],
)
def test_unsigned_state_is_rejected_in_any_spelling_and_revision(gateway, upstream, members):
    body = f'{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"a",{members}}}}}'

    response = gateway.send_request(body=body.encode())

    assert ("error" in response.json(), upstream.requests) == (True, [])


def test_rejected_notification_gets_error_status(gateway, upstream):
    notification = {"jsonrpc": "2.0", "method": "example/resume", "params": {"requestState": "raw"}}

    response = gateway.send_request(body=notification)

    assert (response.status_code, upstream.requests) == (403, [])


def test_state_key_in_arguments_or_content_is_unchanged(gateway, upstream):
    result = {"content": [], "structuredContent": {"requestState": "data"}}
    upstream.responder = lambda handler: handler.send_result(result)

    response = send_call(gateway, build_tool_call("echo", requestState="data"))

    assert response.json()["result"] == result
    assert json.loads(upstream.requests[0].body)["params"]["arguments"] == {"requestState": "data"}


def test_state_is_signed_for_client_that_supports_tasks(gateway, upstream):
    upstream.responder = lambda handler: handler.send_result(INPUT_REQUIRED_RESULT)

    response = send_call(gateway, params={"task": {}})

    assert_state_is_restored(gateway, upstream, response.json()["result"]["requestState"])


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_state_is_signed_in_multi_line_event_after_other_events(gateway, upstream, newline):
    notification = b'data: {"jsonrpc":"2.0","method":"notifications/progress"}\n\n'
    data = encode_response(INPUT_REQUIRED_RESULT, indent=1).replace(b"\n", b"\ndata: ")
    stream = (b": comment\n%sdata: %s\n\n" % (notification, data)).replace(b"\n", newline)
    respond_with_chunks(upstream, [bytes([byte]) for byte in stream])

    lines = send_call(gateway).content.splitlines()

    assert lines[:3] == [b": comment", *notification.splitlines()]
    result = json.loads(b"".join(line.removeprefix(b"data:") for line in lines[3:]))["result"]
    assert_state_is_restored(gateway, upstream, result["requestState"])


@pytest.mark.parametrize("is_event_stream", [False, True])
def test_state_after_large_input_request_is_signed(gateway, upstream, is_event_stream):
    result = {"inputRequests": {"image": "x" * 20 * INSPECTED_PREFIX_BYTES}} | INPUT_REQUIRED_RESULT
    upstream.responder = lambda handler: handler.send_result(result)
    if is_event_stream:
        respond_with_chunks(upstream, [b"data: %s\n\n" % encode_response(result)])

    signed_result = json.loads(send_call(gateway).content.removeprefix(b"data: "))["result"]

    assert signed_result["inputRequests"] == result["inputRequests"]
    assert_state_is_restored(gateway, upstream, signed_result["requestState"])


@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
def test_large_complete_result_is_streamed_unchanged(gateway, upstream, content_type):
    body = encode_response(
        {"content": [{"type": "text", "text": "x" * 4 * INSPECTED_PREFIX_BYTES}]}
    )
    body = b"data: %s\n\n" % body if content_type == "text/event-stream" else body
    first_chunk_received, wait_results = threading.Event(), []

    def send_in_two_parts(handler):
        handler.send_response(200)
        handler.send_header("Content-Type", content_type)
        handler.send_header("Content-Length", str(len(body)))
        handler.end_headers()
        handler.wfile.write(body[:-10])
        wait_results.append(first_chunk_received.wait(20))
        handler.wfile.write(body[-10:])

    upstream.responder = send_in_two_parts

    chunks = send_call(gateway, stream=True).iter_bytes()
    first_chunk = next(chunks)
    first_chunk_received.set()

    assert (first_chunk + b"".join(chunks), wait_results) == (body, [True])
