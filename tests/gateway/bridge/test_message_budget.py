"""The memory budget of the messages that the bridge buffers."""

import asyncio
import os
from contextlib import closing

import pytest

from authz.gateway import message_budget
from authz.gateway.bridge.transport import MessageDroppedError
from authz.gateway.stdio.pipes import PipeReader, PipeWriter
from authz.gateway.subrequests import ResponseParser
from authz.guard.mcp.errors import GuardError
from tests.support.bridge import run_async

# The budget has room for one such text.
TEXT = "x" * 600_000
ELICITATION = {"method": "elicitation/create", "params": {"message": "Name?"}}


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(message_budget, "MAX_BYTES_PER_USER", 1 << 20)


async def start_large_call(server, client, *, is_reading=True):
    call = client.start_call()
    if not is_reading:
        call.is_reading.clear()
    server.send_result(await server.read_message(), text=TEXT)
    return call


async def read_status(call):
    await call.task
    return call.status


@run_async
async def test_unread_result_limits_only_its_own_user(harness, client_revision):
    server = await harness.start("2025-11-25")
    client = await harness.create_client(client_revision)
    other_client = await harness.create_client(client_revision, sub="u_bob")
    unread_call = await start_large_call(server, client, is_reading=False)
    assert await read_status(await start_large_call(server, other_client)) == 200

    refused_call = await start_large_call(server, client)

    assert await read_status(refused_call) == 503
    assert refused_call.headers["retry-after"]
    unread_call.is_reading.set()
    assert await read_status(unread_call) == 200
    assert await read_status(await start_large_call(server, client)) == 200


@pytest.mark.parametrize("source", ["client", "server"])
@run_async
async def test_suspended_call_counts_until_it_ends(harness, source):
    server = await harness.start("2025-11-25")
    client = await harness.create_client(capabilities={"elicitation": {}})
    arguments = {"text": TEXT[:300_000]} if source == "client" else {}
    elicitation = ELICITATION | ({"params": {"message": TEXT}} if source == "server" else {})
    call = client.start_call(arguments=arguments)
    await server.read_message()
    server.write(id=0, **elicitation)
    await call.task

    assert len(harness.connection.suspended_calls) == 1
    assert await read_status(await start_large_call(server, client)) == 503
    for suspended_call in harness.connection.suspended_calls.values():
        harness.connection.end_call(suspended_call.call)
    assert not message_budget._budget.total_bytes


@run_async
async def test_line_beyond_the_budget_is_dropped_and_the_next_one_is_read():
    read_descriptor, write_descriptor = os.pipe()
    reader, writer = PipeReader(read_descriptor), PipeWriter(write_descriptor)
    with closing(reader), closing(writer):
        for line in f"start{TEXT * 2}end", TEXT, TEXT:
            writer.write_line(line.encode())

        with pytest.raises(MessageDroppedError) as error_info:
            await reader.read_line()

        assert error_info.value.excerpt.replace(b"x", b"") == b"start\0end"
        assert [await reader.read_line(), await reader.read_line()] == [TEXT.encode()] * 2


@run_async
async def test_dropped_line_fails_only_its_call(harness, monkeypatch):
    server = await harness.start("2025-11-25")
    client, receive_message = await harness.create_client(), server.receive_message

    async def drop_marked_line():
        if b"dropped" in (line := await receive_message()):
            raise MessageDroppedError(line)
        return line

    monkeypatch.setattr(server, "receive_message", drop_marked_line)
    calls = [client.start_call(name=name) for name in ("first", "dropped", "last")]
    requests = [await server.read_message() for _ in calls]
    for request in sorted(requests, key=lambda request: request["params"]["name"] != "first"):
        server.send_result(request, name=request["params"]["name"])

    assert await asyncio.gather(*map(read_status, calls)) == [200, 503, 200]


def test_incomplete_http_responses_share_the_budget():
    event = {"type": "http.response.body", "body": TEXT.encode(), "more_body": True}
    with closing(ResponseParser()) as first_parser, closing(ResponseParser()) as second_parser:
        first_parser.parse_event(event)

        with pytest.raises(GuardError, match="Concurrent large messages"):
            second_parser.parse_event(event)
    assert not message_budget._budget.total_bytes
