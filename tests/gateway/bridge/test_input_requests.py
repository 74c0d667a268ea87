"""Elicitation and sampling across revisions."""

import secrets

import pytest

from authz.gateway.bridge import stateless_exchange
from tests.support.bridge import run_async

ELICITATION = {"method": "elicitation/create", "params": {"message": "Name?"}}
ANSWER = {"action": "accept", "content": {"name": "Ada"}}
CAPABILITIES = {"elicitation": {}}


async def suspend_call(server, client, **params):
    """Make a call that elicits, and return the server's request and the client's result."""
    call, request = client.start_call(**params), await server.read_message()
    server.write(id=0, **ELICITATION)
    return request, (await call.read_message())["result"]


@run_async
async def test_server_request_becomes_input_required(harness):
    server = await harness.start("2025-11-25")
    client = await harness.create_client(capabilities=CAPABILITIES)
    request, result = await suspend_call(server, client)
    [(key, input_request)] = result["inputRequests"].items()
    retry_params = {"requestState": result["requestState"], "inputResponses": {key: ANSWER}}

    other_tool_response = await client.start_call(name="other", **retry_params).read_message()
    retry = client.start_call(2, **retry_params)

    assert (result["resultType"], input_request) == ("input_required", ELICITATION)
    assert await server.read_message() == {"jsonrpc": "2.0", "id": 0, "result": ANSWER}
    server.send_result(request, content=[])
    assert (await retry.read_message())["result"] == {"content": [], "resultType": "complete"}
    for response in other_tool_response, await client.start_call(**retry_params).read_message():
        assert response["error"]["data"]["reason"] == "unknown_request_state"


@pytest.mark.parametrize(
    ("mode", "action", "is_asked"),
    [
        ("url", None, True),
        ("url", "accept", True),
        ("url", "decline", False),
        ("form", None, False),
    ],
)
@run_async
async def test_url_elicitation_error_is_translated(harness, mode, action, is_asked):
    server = await harness.start("2025-11-25")
    client = await harness.create_client(capabilities={"elicitation": {mode: {}}})
    params = {"mode": "url", "url": "https://pay.example/", "message": "Pay.", "elicitationId": "1"}
    error = {"code": -32042, "message": "Payment is required.", "data": {"elicitations": [params]}}

    call = client.start_call(**{"inputResponses": {"url-0": {"action": action}}} if action else {})
    server.write(id=(await server.read_message())["id"], error=error)
    response = await call.read_message()

    if is_asked:
        assert response["result"] == {
            "resultType": "input_required",
            "inputRequests": {"url-0": {"method": "elicitation/create", "params": params}},
        }
    else:
        assert response["error"] == error | {"code": -32603}


@run_async
async def test_retry_without_a_response_is_asked_again(harness):
    server = await harness.start("2025-11-25")
    client = await harness.create_client(capabilities=CAPABILITIES)
    _, result = await suspend_call(server, client)

    response = await client.start_call(requestState=result["requestState"]).read_message()

    assert response["result"]["inputRequests"] == result["inputRequests"]


@run_async
async def test_suspended_call_expires(harness):
    server = await harness.start("2025-11-25", timeout=0.2)
    client = await harness.create_client(capabilities=CAPABILITIES)

    request, _ = await suspend_call(server, client)

    assert (await server.read_message())["error"]["message"] == "The client's call has ended."
    assert (await server.read_message())["params"] == {"requestId": request["id"]}
    assert harness.connection.suspended_calls == {}


@run_async
async def test_revocation_cancels_a_suspended_call(harness, issuer):
    server, grant_id = await harness.start("2025-11-25", timeout=300), secrets.token_hex(8)
    client = await harness.create_client(capabilities=CAPABILITIES, grant_id=grant_id)
    request, _ = await suspend_call(server, client)

    issuer.publish_revocation("grant", grant_id)

    assert "error" in await server.read_message()
    assert (await server.read_message())["params"] == {"requestId": request["id"]}
    assert harness.connection.suspended_calls == {}


@run_async
async def test_oldest_suspended_call_is_cancelled_at_the_limit(harness, monkeypatch):
    monkeypatch.setattr(stateless_exchange, "MAX_SUSPENDED_CALLS", 1)
    server = await harness.start("2025-11-25", timeout=300)
    client = await harness.create_client(capabilities=CAPABILITIES)
    request, _ = await suspend_call(server, client)

    await suspend_call(server, client)

    assert "error" in await server.read_message()
    assert (await server.read_message())["params"] == {"requestId": request["id"]}
    assert len(harness.connection.suspended_calls) == 1


@pytest.mark.parametrize(
    ("invalid_params", "expected_reason"),
    [
        ({"inputResponses": ["accept"]}, "invalid_params"),
        ({"inputResponses": {"input": "accept"}}, "invalid_params"),
        ({"inputResponses": {"input": None}}, "invalid_params"),
        ({"arguments": {"path": "/public", "force": True}}, "unknown_request_state"),
    ],
)
@run_async
async def test_invalid_retry_is_rejected_and_can_be_corrected(
    harness, invalid_params, expected_reason
):
    server = await harness.start("2025-11-25")
    client = await harness.create_client(capabilities=CAPABILITIES)
    _, result = await suspend_call(server, client, arguments={"force": True, "path": "/private"})
    params = {
        "arguments": {"path": "/private", "force": True},
        "requestState": result["requestState"],
        "inputResponses": {"input": ANSWER},
    }

    error = (await client.start_call(**params | invalid_params).read_message())["error"]
    client.start_call(**params)

    assert (error["code"], error["data"]["reason"]) == (-32602, expected_reason)
    assert (await server.read_message())["result"] == ANSWER


@pytest.mark.parametrize(
    ("server_request", "expected_text"),
    [
        ({"method": "sampling/createMessage"}, "capability sampling"),
        ({"method": "elicitation/create", "params": {"mode": "url"}}, "capability elicitation.url"),
        ({"method": "roots/list"}, "only elicitation and sampling"),
    ],
)
@run_async
async def test_unsupported_server_request_is_rejected_at_once(
    harness, client_revision, server_request, expected_text
):
    server = await harness.start("2025-11-25")
    (await harness.create_client(client_revision, CAPABILITIES)).start_call()
    await server.read_message()

    server.write(id=0, **server_request)

    assert expected_text in (await server.read_message())["error"]["message"]


@run_async
async def test_server_request_is_rejected_while_two_clients_have_calls(harness):
    server = await harness.start("2025-11-25")
    for client_id in "editor", "assistant":
        (await harness.create_client(capabilities=CAPABILITIES, client_id=client_id)).start_call()
        await server.read_message()

    server.write(id=0, **ELICITATION)

    assert "cannot attribute" in (await server.read_message())["error"]["message"]


@run_async
async def test_server_request_outlasts_a_concurrent_call_of_its_session(harness):
    server = await harness.start("2025-11-25")
    client = await harness.create_client("2025-11-25", CAPABILITIES)
    client.start_call(1)
    await server.read_message()
    second_call, second_request = client.start_call(2), await server.read_message()
    server.write(id=0, **ELICITATION)
    server.send_result(second_request)
    elicitation, _ = await second_call.read_all_messages()

    client.send_message(id=elicitation["id"], result=ANSWER)

    assert await server.read_message() == {"jsonrpc": "2.0", "id": 0, "result": ANSWER}


@run_async
async def test_input_required_becomes_a_server_request(harness):
    server = await harness.start("2026-07-28", is_shared=True)
    client = await harness.create_client("2025-11-25", CAPABILITIES)
    other_client = await harness.create_client("2025-11-25", CAPABILITIES, sub="u_bob")
    call = client.start_call()
    result = {"inputRequests": {"name": ELICITATION}, "requestState": "s"}
    server.send_result(await server.read_message(), resultType="input_required", **result)
    elicitation = await call.read_message()

    forged_response = other_client.send_message(id=elicitation["id"], result={"action": "decline"})
    await forged_response.read_all_messages()
    client.send_message(id=elicitation["id"], result=ANSWER)
    retry = await server.read_message()
    server.send_result(retry, content=[])

    assert forged_response.status == 400
    assert retry["params"]["inputResponses"] == {"name": ANSWER}
    assert retry["params"]["requestState"] == "s"
    assert (await call.read_message())["result"] == {"content": []}


@run_async
async def test_input_required_fails_a_client_without_the_capability(harness):
    server = await harness.start("2026-07-28")
    call = (await harness.create_client("2025-03-26")).start_call()

    result = {"resultType": "input_required", "inputRequests": {"name": ELICITATION}}
    server.send_result(await server.read_message(), **result)

    assert "capability elicitation" in (await call.read_message())["error"]["message"]
