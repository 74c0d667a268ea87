"""A result whose decoded values would need many times its own memory is withheld."""

import json

import pytest

from authz.common.json_containers import MAX_OBJECT_KEYS
from authz.guard import Policy, Rule, list_filter
from tests.support.middleware import JSON_HEADERS, build_rpc_request

POLICY = Policy([Rule(tools=["*"], prompts=["*"], scopes=["notes:write"])])
MANY_KEYS = dict.fromkeys(map(str, range(MAX_OBJECT_KEYS + 1)), 0)
ITEM = {"name": "read"}


@pytest.fixture
def list_tools(make_guarded_app, stub_issuer, monkeypatch):
    monkeypatch.setattr(list_filter, "MAX_RESULT_ITEMS", 4)
    app, token = make_guarded_app(POLICY), stub_issuer.issue_token(obtainable_scope="notes:write")

    def send_request(result):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}).encode()
        app.app_response = 200, JSON_HEADERS, [body]
        return app.send_request(build_rpc_request("tools/list"), token).json

    return send_request


def test_result_with_too_many_items_or_keys_is_withheld(list_tools):
    for result in (
        {"tools": [ITEM] * 5},
        {"tools": [ITEM] * 3, "prompts": [ITEM] * 2},
        {"tools": [], "events": [{}] * 4 + [ITEM | {"delivery": []}]},
        {"tools": [], **MANY_KEYS},
        {"tools": [ITEM | MANY_KEYS]},
        {"tools": [ITEM | {"_meta": MANY_KEYS}]},
        {"tools": [ITEM | {"securitySchemes": [], "_meta": MANY_KEYS}]},
    ):
        assert "withheld" in list_tools(result)["error"]["message"]


def test_values_that_stay_undecoded_are_not_limited(list_tools):
    tools = list_tools({"tools": [ITEM | {"inputSchema": MANY_KEYS}] * 4})["result"]["tools"]

    assert [tool["inputSchema"] for tool in tools] == [MANY_KEYS] * 4
