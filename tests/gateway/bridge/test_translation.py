"""What a client of one revision receives from a server of another."""

import json

import pytest

from authz.gateway.bridge import exchange
from tests.support.bridge import CAPABILITIES_KEY, BridgeClient, run_async
from tests.support.middleware import PROTOCOL_VERSION_KEY, build_tool_call

STATELESS = "2026-07-28"


@run_async
async def test_call_preserves_unknown_fields_in_plain_json(
    harness, server_revision, client_revision
):
    server = await harness.start(server_revision)
    client = await harness.create_client(client_revision)

    call = client.start_call("id-1", arguments={"n": 2**70}, extra=[1], meta={"example/key": 1})
    request = await server.read_message()
    server.send_result(request, content=[], extra={"n": 2**70})
    [response] = await call.read_all_messages()

    meta = request["params"].pop("_meta")
    assert request["params"] == {"name": "work", "arguments": {"n": 2**70}, "extra": [1]}
    assert meta["example/key"] == 1
    assert (PROTOCOL_VERSION_KEY in meta) == (server_revision == STATELESS)
    assert (response["id"], response["result"]["extra"]) == ("id-1", {"n": 2**70})
    assert ("resultType" in response["result"]) == (client_revision == STATELESS)
    assert call.headers["content-type"] == "application/json"


@run_async
async def test_unknown_earlier_revision_is_rejected_after_initialize(harness):
    await harness.start("2025-11-25")
    client = await harness.create_client("2025-11-25")
    client.session_headers["mcp-protocol-version"] = "2025-01-01"

    call, handshake = client.start_call(), client.start_request("initialize")

    assert ((await call.read_message())["error"]["code"], call.status) == (-32022, 400)
    assert (await handshake.read_message())["result"]["protocolVersion"] == "2025-11-25"


@run_async
async def test_line_breaks_in_a_request_do_not_reach_the_server(harness):
    server = await harness.start("2025-11-25")
    client = await harness.create_client("2025-11-25")
    arguments = {"inner": build_tool_call("purge"), "text": "a\nb\u2028c\u2029d\x85"}

    body = json.dumps(build_tool_call("work", **arguments), indent="\r", ensure_ascii=False)
    client.send_body(body.encode())

    assert (await server.read_message())["params"]["arguments"] == arguments
    assert len(server.sent_lines[-1].decode().splitlines()) == 1


@run_async
async def test_lists_and_discovery_are_private(harness, server_revision):
    server = await harness.start(server_revision)
    client = await harness.create_client()

    discovery = (await client.start_request("server/discover").read_message())["result"]
    listing = client.start_request("tools/list")
    server.send_result(await server.read_message(), tools=[], ttlMs=5, cacheScope="public")

    assert discovery["supportedVersions"] == [STATELESS]
    assert (discovery["ttlMs"], discovery["cacheScope"]) == (0, "private")
    result = (await listing.read_message())["result"]
    assert (result["ttlMs"], result["cacheScope"]) == (5, "private")


@pytest.mark.parametrize(
    ("server_code", "expected_status", "expected_code"),
    [(-32002, 200, -32602), (-32601, 404, -32601), (-32000, 200, -32000)],
)
@run_async
async def test_errors_follow_the_stateless_revision(
    harness, server_code, expected_status, expected_code
):
    server = await harness.start("2025-11-25")
    reading = (await harness.create_client()).start_request("resources/read", uri="note://1")

    server.write(id=(await server.read_message())["id"], error={"code": server_code, "message": ""})

    assert (await reading.read_message())["error"]["code"] == expected_code
    assert reading.status == expected_status


@pytest.mark.parametrize("method", ["initialize", "logging/setLevel", "resources/unsubscribe"])
@run_async
async def test_stateless_client_cannot_change_the_connection_state(harness, method):
    server = await harness.start("2025-11-25", is_shared=True)
    line_count = len(server.sent_lines)

    request = (await harness.create_client()).start_request(method, uri="note://1")

    assert (await request.read_message())["error"]["code"] == -32601
    assert len(server.sent_lines) == line_count


@run_async
async def test_unknown_revision_is_rejected_with_the_supported_one(harness):
    await harness.start(STATELESS)
    meta = {PROTOCOL_VERSION_KEY: "2030-01-01", CAPABILITIES_KEY: {}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": meta}}
    headers = {"mcp-protocol-version": "2030-01-01", "mcp-method": "tools/list"}

    request = (await harness.create_client()).send_body(json.dumps(body).encode(), headers=headers)

    error = (await request.read_message())["error"]
    assert (request.status, error["code"], error["data"]["supported"]) == (400, -32022, [STATELESS])


@run_async
async def test_session_survives_a_restart_and_is_bound_to_its_caller(harness, issuer):
    server = await harness.start(STATELESS)
    client = await harness.create_client("2024-11-05", {"elicitation": {}})
    client.app = harness.create_app()
    other_client = BridgeClient(client.app, issuer.issue_token(sub="u_bob"))
    other_client.session_headers = client.session_headers

    client.start_call()
    other_ping = other_client.start_request("ping")

    assert client.session_headers["mcp-protocol-version"] == "2024-11-05"
    assert (await server.read_message())["params"]["_meta"][CAPABILITIES_KEY] == {"elicitation": {}}
    assert (await client.start_request("ping", 2).read_message())["result"] == {}
    assert (await other_ping.read_message())["error"]["data"]["reason"] == "unknown_session"
    assert other_ping.status == 404


@run_async
async def test_deleted_session_is_not_found(harness):
    await harness.start(STATELESS)
    client = await harness.create_client("2025-11-25")
    await client.send_body(b"", "DELETE").read_all_messages()

    ping = client.start_request("ping")
    await ping.read_all_messages()

    assert ping.status == 404


@run_async
async def test_log_messages_follow_the_client_level(harness, server_revision, client_revision):
    server = await harness.start(server_revision)
    client, meta = await harness.create_client(client_revision), None
    if client_revision == STATELESS:
        meta = {"io.modelcontextprotocol/logLevel": "warning"}
    else:
        await client.start_request("logging/setLevel", level="warning").read_message()

    call = client.start_call(meta=meta)
    request = await server.read_message()
    for level in "info", "error":
        server.write(method="notifications/message", params={"level": level, "data": level})
    server.send_result(request)

    log_message, _ = await call.read_all_messages()
    assert log_message["params"]["level"] == "error"


@run_async
async def test_silent_call_becomes_an_event_stream(harness, monkeypatch):
    monkeypatch.setattr(exchange, "STREAM_DELAY", 0.01)
    server = await harness.start("2025-11-25")
    call = (await harness.create_client()).start_call()

    assert await call.read_message() == "comment"
    server.send_result(await server.read_message(), content=[])

    assert (await call.read_message())["result"]["content"] == []
    assert call.headers["content-type"] == "text/event-stream"


@run_async
async def test_output_that_is_not_an_object_is_withheld_from_a_2025_client(harness):
    server = await harness.start(STATELESS)
    client = await harness.create_client("2025-11-25")
    tools = [{"name": name, "outputSchema": {"type": name}} for name in ("object", "array")]

    listing = client.start_request("tools/list")
    server.send_result(await server.read_message(), tools=[{"name": "text"}, *tools])
    call = client.start_call(2)
    server.send_result(await server.read_message(), content=[], structuredContent=[1])

    assert (await listing.read_message())["result"]["tools"] == [{"name": "text"}, tools[0]]
    assert (await call.read_message())["result"] == {"content": []}


@run_async
async def test_task_result_is_an_error_for_a_2025_client(harness):
    server = await harness.start(STATELESS)
    call = (await harness.create_client("2025-11-25")).start_call()

    server.send_result(await server.read_message(), resultType="task", taskId="t1")

    assert "has the type 'task'" in (await call.read_message())["error"]["message"]
