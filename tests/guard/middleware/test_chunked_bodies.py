"""An ASGI server may set `more_body` on a body that has already reached its Content-Length."""

import asyncio
import json

import pytest

from authz.guard import Guard, Policy, Rule
from tests.support.issuer import RESOURCE
from tests.support.middleware import build_tool_call

BODY = json.dumps(build_tool_call("read")).encode()
SECOND_BODY = json.dumps(build_tool_call("drop")).encode()
DISCONNECT_EVENT = {"type": "http.disconnect"}


def build_body_event(body, more_body):
    return {"type": "http.request", "body": body, "more_body": more_body}


@pytest.mark.parametrize(
    "events",
    [
        [build_body_event(BODY, True), build_body_event(b"", False), DISCONNECT_EVENT],
        [build_body_event(BODY, True), DISCONNECT_EVENT],
        [
            build_body_event(BODY, True),
            build_body_event(SECOND_BODY, True),
            build_body_event(SECOND_BODY, False),
            DISCONNECT_EVENT,
        ],
        [
            build_body_event(BODY[:-1], True),
            build_body_event(BODY[-1:], True),
            build_body_event(b"", False),
            DISCONNECT_EVENT,
        ],
    ],
    ids=["empty final chunk", "no final chunk", "exceeds Content-Length", "last byte separate"],
)
def test_app_receives_complete_authorized_body_then_only_disconnect(
    synced_issuer, stub_issuer, events
):
    pending_events, received_events = list(events), []
    headers = {
        "authorization": f"Bearer {stub_issuer.issue_token()}",
        "content-length": str(len(BODY)),
    }
    scope = {"type": "http", "method": "POST", "path": "/mcp"}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]

    async def receive():
        return pending_events.pop(0)

    async def app(scope, receive, send):
        received_events.extend([await receive(), await receive()])

    guard = Guard(synced_issuer, RESOURCE, Policy([Rule(tools=["read"])]), audit=False)
    asyncio.run(guard.asgi(app)(scope, receive, None))

    assert received_events == [build_body_event(BODY, False), DISCONNECT_EVENT]
