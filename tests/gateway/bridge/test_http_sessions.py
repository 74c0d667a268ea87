"""The upstream sessions that the gateway holds for an HTTP server."""

import asyncio
import itertools
import json
import queue
import sys
from contextlib import asynccontextmanager
from functools import partial
from unittest.mock import AsyncMock

import pytest

from authz.gateway.approvals import release_unsent_approvals
from authz.gateway.bridge import http_backend, http_request
from authz.guard.approvals.client import RELEASE_SCOPE_KEY
from tests.support.bridge import SERVER_CAPABILITIES, WAIT_TIMEOUT, create_http_bridge, run_async
from tests.support.gateway import StubUpstream


class SessionServer(StubUpstream):
    """A server of revision 2025-06-18. `call_responder` responds to `tools/call`."""

    def __init__(self):
        super().__init__()
        self.session_ids, self._numbers = set(), itertools.count(1)
        self.responder, self.call_responder = self._respond, self._send_session_id
        self.stream_responder = lambda handler: send_json(handler, 405, {})
        self.expiry_response = 404, {}

    def list_requests(self, rpc_method):
        return [item for item in self.requests if f'"{rpc_method}"'.encode() in item.body]

    def _send_session_id(self, handler, request_id):
        send_json(
            handler, 200, {"id": request_id, "result": {"id": handler.headers["mcp-session-id"]}}
        )

    def _respond(self, handler):
        message = json.loads(handler.request_body or b"{}")
        session_id = handler.headers["mcp-session-id"]
        if message.get("method") == "initialize":
            self.session_ids.add(session_id := f"s{next(self._numbers)}")
            result = {"protocolVersion": "2025-06-18", "capabilities": SERVER_CAPABILITIES}
            response = {"id": message["id"], "result": result}
            send_json(handler, 200, response, {"Mcp-Session-Id": session_id})
        elif session_id not in self.session_ids:
            send_json(handler, *(self.expiry_response if session_id else (400, {})))
        elif handler.command == "DELETE":
            self.session_ids.remove(session_id)
            send_json(handler, 200, {})
        elif message.get("method") == "tools/call":
            self.call_responder(handler, message["id"])
        elif handler.command == "GET":
            self.stream_responder(handler)
        else:
            send_json(handler, 202, {})


def send_json(handler, status, document, headers=None):
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    handler.send_response(status)
    default_headers = {"Content-Type": "application/json", "Content-Length": len(body)}
    for name, value in (default_headers | (headers or {})).items():
        handler.send_header(name, value)
    handler.end_headers()
    handler.wfile.write(body)


@pytest.fixture
def server():
    with SessionServer() as session_server:
        yield session_server


@asynccontextmanager
async def run_bridge(harness, server, wrap_app=lambda app: app):
    bridge, proxy = create_http_bridge(f"{server.url}/mcp")
    harness.app = harness.guard.asgi(wrap_app(bridge))
    try:
        yield
    finally:
        await bridge.close()
        await proxy.close()


def approve_calls(release_approval, bridge):
    app = release_unsent_approvals(bridge)
    return lambda scope, *rest: app(scope | {RELEASE_SCOPE_KEY: release_approval}, *rest)


async def call_for_session_id(client):
    return (await client.start_call().read_all_messages())[-1]["result"]["id"]


async def wait_until(predicate):
    while not predicate():
        await asyncio.sleep(0.005)


@run_async
async def test_idle_session_does_not_keep_the_last_request_body(harness, server):
    server.stream_responder = lambda handler: (
        handler.start_stream(),
        handler.wait_for_disconnect(),
    )
    params = {"name": "work", "arguments": {"text": "large"}}
    body = json.dumps(
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    ).encode()
    initial_reference_count = sys.getrefcount(body)

    async with run_bridge(harness, server):
        client = await harness.create_client()
        assert "result" in (await client.send_body(body).read_all_messages())[-1]

        await wait_until(lambda: sys.getrefcount(body) == initial_reference_count)


@run_async
async def test_each_caller_has_one_session_with_its_identity(harness, server, client_revision):
    async with run_bridge(harness, server):
        alice = await harness.create_client(client_revision)
        alice_ids = await asyncio.gather(*(call_for_session_id(alice) for _ in range(3)))
        bob_id = await call_for_session_id(
            await harness.create_client(client_revision, sub="u_bob")
        )

    assert (alice_ids, bob_id) == (["s1"] * 3, "s2")
    assert server.session_ids == set()
    assert {request.headers["authorization"] for request in server.requests} == {
        "Bearer upstream-token"
    }
    assert {
        (headers["x-authz-subject"], headers["mcp-session-id"], headers["mcp-protocol-version"])
        for request in server.requests
        if "mcp-session-id" in (headers := request.headers)
    } == {("u_alice", "s1", "2025-06-18"), ("u_bob", "s2", "2025-06-18")}


@pytest.mark.parametrize(
    "expiry_response", [(404, {}), (400, {"error": {"message": "No valid session ID"}})]
)
@run_async
async def test_expired_session_is_replaced_once(harness, server, expiry_response):
    server.expiry_response = expiry_response
    async with run_bridge(harness, server):
        client = await harness.create_client()
        await call_for_session_id(client)
        server.session_ids.clear()

        assert await asyncio.gather(*(call_for_session_id(client) for _ in range(3))) == ["s2"] * 3


@run_async
async def test_server_without_a_get_route_keeps_its_session(harness, server):
    server.stream_responder = lambda handler: send_json(handler, 404, b"Cannot GET /mcp")
    async with run_bridge(harness, server):
        client = await harness.create_client()

        assert [await call_for_session_id(client) for _ in range(2)] == ["s1", "s1"]


@run_async
async def test_subscription_resumes_after_a_server_restart(harness, server):
    events = queue.SimpleQueue()

    def send_events(handler):
        handler.start_stream()
        while event := events.get(timeout=WAIT_TIMEOUT):
            handler.write_chunk(event)
        handler.write_chunk(b"")

    async def start_listening(client):
        notifications = {"toolsListChanged": True}
        stream = client.start_request("subscriptions/listen", notifications=notifications)
        assert (await stream.read_message())["params"]["notifications"] == notifications
        return stream

    server.stream_responder = send_events
    async with run_bridge(harness, server):
        client = await harness.create_client()
        stream = await start_listening(client)
        server.session_ids.clear()
        events.put(None)
        await stream.read_all_messages()

        stream = await start_listening(client)
        events.put(b'data: {"method":"notifications/tools/list_changed"}\n\n')
        events.put(None)

        assert (await stream.read_message())["method"] == "notifications/tools/list_changed"
        assert await call_for_session_id(client) == "s2"


@run_async
async def test_idle_session_is_deleted(harness, server, monkeypatch):
    monkeypatch.setattr(http_backend, "IDLE_TIMEOUT", 0.01)
    async with run_bridge(harness, server):
        client = await harness.create_client()
        await call_for_session_id(client)

        await wait_until(lambda: not server.session_ids)

        assert await call_for_session_id(client) == "s2"


@run_async
async def test_full_pool_evicts_only_an_idle_session(harness, server, monkeypatch):
    monkeypatch.setattr(http_backend, "MAX_SESSIONS", 1)
    async with run_bridge(harness, server):
        alice, bob = await harness.create_client(), await harness.create_client(sub="u_bob")
        await call_for_session_id(alice)
        server.call_responder = lambda handler, _: handler.wait_for_disconnect()
        bob_call = bob.start_call()
        await wait_until(lambda: len(server.list_requests("tools/call")) == 2)

        alice_call = alice.start_call()
        await alice_call.read_all_messages()
        bob_call.disconnect()

        assert alice_call.status == 503
        await wait_until(lambda: server.list_requests("notifications/cancelled"))
        await wait_until(lambda: server.session_ids == {"s2"} and not server.disconnects.empty())


@pytest.mark.parametrize(
    ("status", "body", "expected_text"),
    [
        (200, b"<html>", "not valid JSON-RPC"),
        (200, b'{"id":1,"result":{}}', "has no result"),
        (200, b" " * 2000, "exceeds"),
        (202, b"", "has no result"),
        (401, b"", "unavailable"),
        (500, b"internal detail", "returned HTTP 500."),
    ],
    ids=["html", "other-id", "oversize", "accepted", "unauthorized", "server-error"],
)
@run_async
async def test_invalid_response_gives_an_error(
    harness, server, monkeypatch, status, body, expected_text
):
    monkeypatch.setattr(http_request, "MAX_RESULT_BYTES", 1000)
    server.call_responder = lambda handler, _: send_json(handler, status, body)
    async with run_bridge(harness, server):
        call = (await harness.create_client()).start_call()
        [response] = await call.read_all_messages()

    assert (call.status, response["id"]) == (502, 1)
    assert expected_text in response["error"]["message"]


@pytest.mark.parametrize(("status", "expected_count"), [(200, 0), (401, 1)])
@run_async
async def test_approval_is_released_only_if_the_call_is_not_sent(
    harness, server, status, expected_count
):
    release_approval = AsyncMock()
    if status != 200:
        server.responder = lambda handler: send_json(handler, status, {})

    async with run_bridge(harness, server, partial(approve_calls, release_approval)):
        await (await harness.create_client()).start_call().read_all_messages()

    assert release_approval.await_count == expected_count


@pytest.mark.parametrize("status", [400, 404])
@run_async
async def test_approved_call_is_not_repeated_in_a_new_session(harness, server, status):
    server.call_responder = lambda handler, _: send_json(handler, status, b"no such session")
    async with run_bridge(harness, server, partial(approve_calls, AsyncMock())):
        [response] = await (await harness.create_client()).start_call().read_all_messages()

    assert len(server.list_requests("tools/call")) == 1
    assert "Call again" in response["error"]["message"]


@run_async
async def test_approved_call_is_sent_once_after_its_session_has_expired(harness, server):
    async with run_bridge(harness, server, partial(approve_calls, AsyncMock())):
        client = await harness.create_client()
        await call_for_session_id(client)
        server.session_ids.clear()

        assert await call_for_session_id(client) == "s2"
        assert len(server.list_requests("tools/call")) == 2


@run_async
async def test_approved_call_is_sent_once_with_its_parameter_headers(harness, server):
    schema = {"properties": {"region": {"x-mcp-header": "Region"}}}
    result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
    result["tools"] = [{"name": "work", "inputSchema": schema}]
    server.responder = lambda handler: send_json(
        handler, 200, {"id": json.loads(handler.request_body)["id"], "result": result}
    )
    async with run_bridge(harness, server, partial(approve_calls, AsyncMock())):
        client = await harness.create_client("2025-11-25")
        await client.start_call(arguments={"region": "eu"}).read_all_messages()

    [request] = server.list_requests("tools/call")
    assert request.headers["mcp-param-region"] == "eu"


@run_async
async def test_concurrent_calls_have_the_scopes_of_their_own_tokens(harness, server):
    async with run_bridge(harness, server):
        calls = [
            (await harness.create_client(scope=scope)).start_call(name=scope)
            for scope in ("read", "admin")
        ]
        for call in calls:
            await call.read_all_messages()

    assert {
        json.loads(request.body)["params"]["name"]: request.headers["x-authz-scopes"]
        for request in server.list_requests("tools/call")
    } == {"read": "read", "admin": "admin"}


@run_async
async def test_stateless_request_to_a_stateless_server_is_only_proxied(harness, server):
    def respond(handler):
        request_id = json.loads(handler.request_body)["id"]
        send_json(handler, 200, {"id": request_id, "result": {"supportedVersions": ["2026-07-28"]}})

    server.responder = respond
    async with run_bridge(harness, server):
        for user in "u_alice", "u_bob":
            await (await harness.create_client(sub=user)).start_call("own-id").read_all_messages()

    assert len(server.list_requests("server/discover")) == 1
    assert len(server.list_requests("own-id")) == 2
