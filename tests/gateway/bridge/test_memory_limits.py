"""The limits on a message's keys and values, and the memory budget of a client's subscriptions."""

import asyncio
from contextlib import closing

import pytest

from authz.common.json_containers import MAX_OBJECT_KEYS
from authz.common.memory_budget import MemoryBudget
from authz.gateway import message_budget
from authz.gateway.bridge.connection import Connection
from authz.gateway.bridge.http_headers import build_routing_headers
from authz.gateway.bridge.messages import (
    MAX_DECODED_COMMAS,
    Envelope,
    encode_message,
    parse_envelope,
    read_member,
)
from authz.gateway.bridge.subscriptions import Listener
from authz.guard.mcp.headers import STATELESS_REVISION

NOTIFICATION = Envelope(method="notifications/resources/updated")
NOTIFICATION_BYTES = 100_000


class AcknowledgingConnection(Connection):
    def send_message(self, message):
        pass

    def _transmit_request(self, call, message):
        call.deliver_message(Envelope(method="notifications/subscriptions/acknowledged"), 0)


@pytest.mark.parametrize("member", ["params", "result", "error"])
def test_message_with_too_many_keys_is_invalid(member):
    keys = dict.fromkeys(map(str, range(MAX_OBJECT_KEYS)), 0)
    message = parse_envelope(encode_message(method="example", **{member: keys}))

    assert getattr(message, member).keys() == keys.keys()
    with pytest.raises(ValueError, match="keys"):
        parse_envelope(encode_message(method="example", **{member: keys | {"last": 0}}))


def test_member_with_too_many_values_is_not_decoded():
    values = {
        "at_limit": [[]] * (MAX_DECODED_COMMAS + 1),
        "over_limit": [[]] * (MAX_DECODED_COMMAS + 2),
        "text": "," * 2 * MAX_DECODED_COMMAS,
    }
    params = parse_envelope(encode_message(method="example", params=values)).params

    decoded_values = {key: read_member(params, key, object) for key in values}

    assert decoded_values == values | {"over_limit": None}


def test_parameter_headers_do_not_depend_on_the_size_of_other_arguments():
    arguments = {"rows": [0] * 2 * MAX_DECODED_COMMAS, "target": {"region": "eu", "dry": True}}
    message = encode_message(method="tools/call", params={"name": "work", "arguments": arguments})
    paths = {"region": ("target", "region"), "dry": ("target", "dry"), "missing": ("rows", "0")}

    headers = build_routing_headers(message, {"work": paths})

    assert headers[2:] == [(b"mcp-param-region", b"eu"), (b"mcp-param-dry", b"true")]


def test_subscriptions_reserve_their_shared_queue_once(monkeypatch):
    monkeypatch.setattr(message_budget, "_budget", budget := MemoryBudget())

    async def run_test():
        connection = AcknowledgingConnection(is_shared=False, timeout=30)
        connection.revision = STATELESS_REVISION
        with closing(Listener(connection)) as listener:
            for index in range(11):
                await listener.subscribe_resource(f"notes://{index}")
            listener.unsubscribe_resource("notes://0")
            for call in connection.calls.values():
                assert call.deliver_message(NOTIFICATION, NOTIFICATION_BYTES)
            assert budget.total_bytes == 10 * NOTIFICATION_BYTES

    asyncio.run(run_test())

    assert budget.total_bytes == 0
