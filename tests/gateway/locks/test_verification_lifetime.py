"""How often calls make the gateway list a locked server."""

import asyncio
import json

import pytest

from authz.gateway.locks.file import write_lock_file
from authz.gateway.locks.lock import ToolLock
from authz.gateway.locks.middleware import LockMiddleware
from authz.gateway.settings import UpstreamSettings
from authz.gateway.subrequests import prepend_event
from authz.guard import Caller, Policy
from authz.guard.mcp.errors import build_json_response
from authz.guard.mcp.message import parse_message
from authz.guard.middleware.asgi_scope import REQUEST_SCOPE_KEY
from authz.guard.middleware.asgi_stream import send_response
from authz.guard.pipeline.request import RequestContext
from tests.support.middleware import build_tool_call

RESOURCE = "https://mcp.example.com/notes"
TOOLS = [{"name": "read"}]


class AuthenticatedRequest(RequestContext):
    caller = Caller(issuer="https://auth.example.com", subject="ada", client_id="c_1")


@pytest.mark.parametrize(
    ("upstream", "expected_list_times"),
    [("https://vendor.example/mcp", [10, 70]), ("http://127.0.0.1:1/mcp", [10, 20, 60, 70])],
)
def test_remote_server_is_listed_once_a_minute(tmp_path, upstream, expected_list_times):
    async def serve_request(scope, receive, send):
        request, result = json.loads((await receive())["body"]), {"content": []}
        if request["method"] == "tools/list":
            list_times.append(now)
            result = {"tools": TOOLS}
        response = {"jsonrpc": "2.0", "id": request["id"], "result": result}
        await send_response(send, build_json_response(200, response, []), "POST")

    async def call_tool():
        body, events = json.dumps(build_tool_call("read")).encode(), asyncio.Queue()
        request = AuthenticatedRequest("POST", "/", {}, Policy(), message=parse_message(body))
        scope = {"headers": [], "query_string": b"", REQUEST_SCOPE_KEY: request}
        await middleware(scope, prepend_event({"body": body}), events.put)

    write_lock_file(tmp_path / "lock.json", TOOLS)
    lock = ToolLock(tmp_path / "lock.json", RESOURCE, clock=lambda: now)
    settings = UpstreamSettings(resource=RESOURCE, upstream=upstream)
    middleware, list_times = LockMiddleware(lock, serve_request, settings), []

    for now in 10, 11, 20, 60, 70:  # noqa: B007
        asyncio.run(call_tool())

    assert list_times == expected_list_times
