"""The exact nesting limit of request bodies, tokens and filtered results."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic_core
import pytest
from mcp.types import jsonrpc_message_adapter

from authz.common.json_depth import MAX_JSON_DEPTH
from authz.guard import Policy, Rule
from authz.guard.mcp.errors import GuardError
from authz.guard.mcp.message import parse_untrusted_message
from authz.guard.middleware.asgi_stream import THREAD_OFFLOAD_BYTES
from tests.support.middleware import JSON_HEADERS, build_rpc_request, build_tool_call
from tests.support.nesting import build_nested_list


def build_nested_call_body(depth, padding_size=0):
    # The message, `params` and `arguments` add three nesting levels. The key "unknown" makes the
    # guard parse the body a second time.
    message = build_tool_call("read", pad="[" * padding_size, deep=build_nested_list(depth - 3))
    return json.dumps(message | {"unknown": 0}).encode()


@pytest.mark.parametrize("padding_size", [0, THREAD_OFFLOAD_BYTES])
def test_request_reaches_app_up_to_depth_limit(make_guarded_app, stub_issuer, padding_size):
    app = make_guarded_app()

    response = app.send_request(
        build_nested_call_body(MAX_JSON_DEPTH, padding_size), stub_issuer.issue_token()
    )
    assert response.app_request
    error_response = app.send_request(
        build_nested_call_body(MAX_JSON_DEPTH + 1, padding_size), stub_issuer.issue_token()
    )
    assert (error_response.status, error_response.app_request) == (400, None)
    assert error_response.json["error"] == {
        "code": -32700,
        "message": "The body is nested too deeply: the limit is 128 levels.",
        "data": {"reason": "too_deep"},
    }


@pytest.mark.parametrize("stack_size", [256 << 10, 64 << 20])
def test_depth_limit_is_independent_of_stack_size(stack_size):
    bodies = (
        build_nested_call_body(MAX_JSON_DEPTH + 1),
        b'{"a":%s}' % (b"[" * 200_000 + b"]" * 200_000),
    )
    previous_stack_size = threading.stack_size(stack_size)
    try:
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(
                parse_untrusted_message, build_nested_call_body(MAX_JSON_DEPTH)
            ).result()
            for body in bodies:
                with pytest.raises(GuardError, match="nested too deeply"):
                    executor.submit(parse_untrusted_message, body).result()
    finally:
        threading.stack_size(previous_stack_size)


def test_mcp_sdk_parses_request_at_depth_limit():
    body = build_nested_call_body(MAX_JSON_DEPTH)

    assert pydantic_core.from_json(body) == json.loads(body)
    assert jsonrpc_message_adapter.validate_json(body).model_dump_json()


def test_condition_reports_argument_depth_limit_for_request_at_depth_limit(
    make_guarded_app, stub_issuer
):
    app = make_guarded_app(Policy([Rule(tools=["read"], when="has(arguments.deep)")]))

    response = app.send_request(build_nested_call_body(MAX_JSON_DEPTH), stub_issuer.issue_token())
    assert b"more than 64 levels deep" in response.body


def test_condition_reads_claims_up_to_depth_limit(make_guarded_app, stub_issuer):
    app = make_guarded_app(Policy([Rule(tools=["read"], when="size(caller.claims.deep) == 1")]))

    response = app.send_request(
        build_tool_call("read"), stub_issuer.issue_token(deep=build_nested_list(MAX_JSON_DEPTH - 1))
    )
    assert response.app_request
    response = app.send_request(
        build_tool_call("read"), stub_issuer.issue_token(deep=build_nested_list(MAX_JSON_DEPTH))
    )
    assert response.status == 401


def test_list_result_is_filtered_up_to_depth_limit(make_guarded_app, stub_issuer):
    app = make_guarded_app(Policy([Rule(tools=["read"])]))

    def list_tools(depth):
        tools = [{"name": "read", "inputSchema": build_nested_list(depth - 4)}, {"name": "write"}]
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"tools": tools}})
        app.app_response = (200, JSON_HEADERS, [body.encode()])
        return app.send_request(build_rpc_request("tools/list"), stub_issuer.issue_token()).json

    assert [tool["name"] for tool in list_tools(MAX_JSON_DEPTH)["result"]["tools"]] == ["read"]
    assert "128 levels" in list_tools(MAX_JSON_DEPTH + 1)["error"]["message"]
