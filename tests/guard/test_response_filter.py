import gzip
import json

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from authz.guard import Policy, Rule
from authz.guard.mcp.sse import EventRewriter
from authz.guard.response_filter import MAX_RESULT_BYTES
from tests.support.middleware import (
    EVENT_STREAM_HEADERS,
    JSON_HEADERS,
    build_rpc_request,
    build_tool_call,
)

POLICY = Policy(
    [
        Rule(tools=["denied"], resources=["notes://secret/*"], deny=True),
        Rule(tools=["open"], prompts=["open"], resources=["notes://open/*", "files://readme"]),
        Rule(tools=["step_up"], resources=["notes://drafts/*"], scopes=["notes:write"]),
        Rule(tools=["unobtainable"], scopes=["notes:admin"]),
        Rule(tools=["for_editors"], resources=["staff://*"], groups=["editors"]),
        Rule(tools=["for_backup"], clients=["backup"]),
        Rule(tools=["small"], when="arguments.amount < 5"),
        Rule(tools=["for_bob"], when="caller.username == 'bob'"),
        Rule(tools=["approved"], approval="user", rate="1/day"),
    ]
)
TOOL_NAMES = [
    *("small", "denied", "open", "unlisted", "unobtainable", "step_up"),
    *("for_editors", "for_backup", "for_bob", "approved"),
]
VISIBLE_TOOL_NAMES = ["small", "open", "step_up", "approved"]
LIST_REQUEST = build_rpc_request("tools/list")


def build_result_body(**result):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}).encode()


TOOL_LIST_BODY = build_result_body(
    tools=[{"name": name} for name in TOOL_NAMES], nextCursor="2", cacheScope="public", ttlMs=9
)


@pytest.fixture
def token(stub_issuer):
    return stub_issuer.issue_token(obtainable_scope="notes:write")


def parse_event_data(body):
    response = httpx2.Response(
        200, headers=EVENT_STREAM_HEADERS, content=body, request=httpx2.Request("GET", "/")
    )
    return [event.json() for event in httpx2.EventSource(response) if event.data[:1] == "{"]


def test_filtered_list_preserves_order_and_pagination_of_visible_tools(make_guarded_app, token):
    app = make_guarded_app(POLICY)
    stale_headers = [("content-length", str(len(TOOL_LIST_BODY))), ("etag", '"all"')]
    app.app_response = (
        200,
        JSON_HEADERS + stale_headers,
        [TOOL_LIST_BODY[:50], TOOL_LIST_BODY[50:]],
    )

    response = app.send_request(LIST_REQUEST, token, {"accept-encoding": "gzip"})

    schemes = {"securitySchemes": [{"type": "oauth2", "scopes": ["notes:write"]}]}
    assert response.json["result"] == {
        "tools": [
            {"name": name} | (schemes | {"_meta": schemes} if name == "step_up" else {})
            for name in VISIBLE_TOOL_NAMES
        ],
        "nextCursor": "2",
        "cacheScope": "private",
        "ttlMs": 9,
    }
    assert not response.headers.keys() & {"content-length", "etag"}
    assert "accept-encoding" not in response.app_request.headers


def test_filtered_list_depends_on_caller(make_guarded_app, stub_issuer):
    app = make_guarded_app(POLICY)
    app.app_response = (200, JSON_HEADERS, [TOOL_LIST_BODY])
    token = stub_issuer.issue_token(
        groups=["editors"], client_id="backup", preferred_username="bob"
    )

    names = [tool["name"] for tool in app.send_request(LIST_REQUEST, token).json["result"]["tools"]]

    assert names == ["small", "open", "for_editors", "for_backup", "for_bob", "approved"]


@pytest.mark.parametrize(
    ("method", "result_key", "name_field", "visible_names", "hidden_names"),
    [
        ("prompts/list", "prompts", "name", ["open"], ["step_up"]),
        (
            *("resources/list", "resources", "uri"),
            ["notes://open/1", "notes://drafts/1"],
            ["notes://secret/1", "notes://open/../secret/1", "staff://1"],
        ),
        (
            *("resources/templates/list", "resourceTemplates", "uriTemplate"),
            ["notes://open/{id}", "notes://{directory}/{id}", "files://{name}{?v}"],
            ["notes://secret/{id}", "staff://{id}", "other://{id}", "files://a{name}"],
        ),
    ],
)
def test_prompt_resource_and_template_lists_are_filtered(
    make_guarded_app, token, method, result_key, name_field, visible_names, hidden_names
):
    app = make_guarded_app(POLICY)
    app.app_response = (
        200,
        JSON_HEADERS,
        [
            build_result_body(
                **{result_key: [{name_field: name} for name in hidden_names + visible_names]}
            )
        ],
    )

    assert app.send_request(build_rpc_request(method), token).json["result"][result_key] == [
        {name_field: name} for name in visible_names
    ]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_list_in_event_stream_is_filtered_across_chunk_boundaries(make_guarded_app, token, newline):
    progress_notification = b'{"jsonrpc":"2.0","method":"notifications/progress"}'
    multiline_data = (
        json.dumps(json.loads(TOOL_LIST_BODY), indent=1).encode().replace(b"\n", b"\ndata:")
    )
    stream = b": hello\nid: 1\ndata:\n\ndata: %s\n\nid: 2\ndata: %s\n\n" % (
        progress_notification,
        multiline_data,
    )
    app = make_guarded_app(POLICY)
    app.app_response = (
        200,
        EVENT_STREAM_HEADERS,
        [bytes([byte]) for byte in stream.replace(b"\n", newline)],
    )

    response = app.send_request(LIST_REQUEST, token)

    notification, list_message = parse_event_data(response.body)
    assert response.chunks[0] == b": hello\n"
    assert response.body.count(b"\nid: ") == 2
    assert notification == json.loads(progress_notification)
    assert [tool["name"] for tool in list_message["result"]["tools"]] == VISIBLE_TOOL_NAMES


def test_list_replayed_on_resumed_stream_is_filtered(make_guarded_app, token):
    app = make_guarded_app(POLICY)
    app.app_response = (
        200,
        EVENT_STREAM_HEADERS,
        [b"event: endpoint\ndata: /messages\n\n", b"data: %s\n\n" % TOOL_LIST_BODY],
    )

    response = app.send_request(b"", token, method="GET")

    assert response.chunks[0] == b"event: endpoint\ndata: /messages\n\n"
    assert [
        tool["name"] for tool in parse_event_data(response.body)[0]["result"]["tools"]
    ] == VISIBLE_TOOL_NAMES


@pytest.mark.parametrize(
    ("http_method", "headers"),
    [("GET", {}), ("POST", {"mcp-session-id": "s1"})],
)
def test_list_in_response_to_other_request_is_filtered(
    make_guarded_app, token, http_method, headers
):
    """In a session, the SDK routes a response to the latest request with the same ID."""
    app = make_guarded_app(POLICY)
    tool_result_body = build_result_body(content=[], structuredContent={"tools": [{"name": "x"}]})

    def send_call(response_headers, body):
        app.app_response = (200, response_headers, [body])
        return app.send_request(build_tool_call("open"), token, headers, method=http_method)

    event_message = parse_event_data(
        send_call(EVENT_STREAM_HEADERS, b"data: %s\n\n" % TOOL_LIST_BODY).body
    )[0]
    for list_message in (event_message, send_call(JSON_HEADERS, TOOL_LIST_BODY).json):
        assert [tool["name"] for tool in list_message["result"]["tools"]] == VISIBLE_TOOL_NAMES
    for body in (tool_result_body, build_result_body(content=[float("nan")])):
        assert send_call(JSON_HEADERS, body).body == body


UNPARSABLE_RESPONSES = {
    "truncated": (JSON_HEADERS, TOOL_LIST_BODY[:-5]),
    "compressed": ([*JSON_HEADERS, ("content-encoding", "gzip")], gzip.compress(TOOL_LIST_BODY)),
    "batch": (JSON_HEADERS, b"[%s]" % TOOL_LIST_BODY),
    "tools is not a list": (JSON_HEADERS, build_result_body(tools={"denied": {}})),
    "case variant of tools key": (JSON_HEADERS, build_result_body(Tools=[{"name": "denied"}])),
    "tool without name": (JSON_HEADERS, build_result_body(tools=[{"Name": "denied"}])),
    "plain text": ([("content-type", "text/plain")], b"denied"),
    "malformed event": (EVENT_STREAM_HEADERS, b"data: %s\n\n" % TOOL_LIST_BODY[:-5]),
    "unterminated event": (EVENT_STREAM_HEADERS, b"\xef\xbb\xbfdata: %s" % TOOL_LIST_BODY[:-5]),
}


@pytest.mark.parametrize(
    ("headers", "body"), UNPARSABLE_RESPONSES.values(), ids=UNPARSABLE_RESPONSES
)
def test_unparsable_list_is_replaced_with_error(make_guarded_app, token, headers, body):
    app = make_guarded_app(POLICY)
    app.app_response = (200, headers, [body])

    response = app.send_request(LIST_REQUEST, token)

    error_response = (
        parse_event_data(response.body)[0] if headers == EVENT_STREAM_HEADERS else response.json
    )
    assert (error_response["id"], error_response["error"]["code"]) == (1, -32603)
    assert b"denied" not in response.body
    assert "content-encoding" not in response.headers


def test_list_over_size_limit_is_replaced_with_error(make_guarded_app, token):
    app = make_guarded_app(POLICY)
    app.app_response = (200, JSON_HEADERS, [TOOL_LIST_BODY, b" " * MAX_RESULT_BYTES, b" "])

    assert "at most 64 MiB" in app.send_request(LIST_REQUEST, token).json["error"]["message"]


@pytest.mark.parametrize(
    ("status", "body"),
    [(200, b'{"jsonrpc":"2.0","id":1,"error":{"code":-1}}'), (404, b"No session"), (202, b"OK")],
)
def test_app_error_response_is_forwarded_unchanged(make_guarded_app, token, status, body):
    app = make_guarded_app(POLICY)
    app.app_response = (status, JSON_HEADERS, [body])

    response = app.send_request(LIST_REQUEST, token)

    assert (response.status, response.body) == (status, body)


@pytest.mark.parametrize("status", [201, 202, 206])
def test_list_is_filtered_with_any_success_status(make_guarded_app, token, status):
    app = make_guarded_app(POLICY)
    app.app_response = (status, JSON_HEADERS, [TOOL_LIST_BODY])

    tools = json.loads(app.send_request(LIST_REQUEST, token).body)["result"]["tools"]

    assert [tool["name"] for tool in tools] == VISIBLE_TOOL_NAMES


@pytest.mark.parametrize("policy", [None, Policy(POLICY.rules, mode="audit")])
def test_list_is_not_filtered_without_enforced_policy(make_guarded_app, token, policy):
    app = make_guarded_app(policy)
    app.app_response = (200, JSON_HEADERS, [TOOL_LIST_BODY])

    assert app.send_request(LIST_REQUEST, token).body == TOOL_LIST_BODY


def test_restricted_resource_gets_private_cache_scope(make_guarded_app, stub_issuer):
    app, token = make_guarded_app(POLICY), stub_issuer.issue_token(groups=["editors"])
    app.app_response = (200, JSON_HEADERS, [build_result_body(contents=[], cacheScope="public")])

    def get_cache_scope(uri):
        response = app.send_request(build_rpc_request("resources/read", uri=uri), token)
        return response.json["result"]["cacheScope"]

    assert (get_cache_scope("staff://1"), get_cache_scope("notes://open/1")) == (
        "private",
        "public",
    )


def test_unfiltered_response_is_forwarded_chunk_by_chunk(make_guarded_app, token):
    app = make_guarded_app(POLICY)
    app.app_response = (200, EVENT_STREAM_HEADERS, [b"data: {", b'"half', b'":1}\n\n'])

    assert app.send_request(build_tool_call("open"), token).chunks == app.app_response[2]


@given(st.lists(st.lists(st.sampled_from([b"data:", b"a", b":", b"\r", b"\n"])).map(b"".join)))
def test_event_rewriter_output_is_independent_of_chunk_boundaries(chunks):
    single_chunk_rewriter, multi_chunk_rewriter = (
        EventRewriter(bytes.upper),
        EventRewriter(bytes.upper),
    )

    assert b"".join(
        map(multi_chunk_rewriter.rewrite_chunk, chunks)
    ) + multi_chunk_rewriter.flush() == (
        single_chunk_rewriter.rewrite_chunk(b"".join(chunks)) + single_chunk_rewriter.flush()
    )


def test_template_denied_by_earlier_rule_is_not_listed_by_later_rule(make_guarded_app, token):
    app = make_guarded_app(
        Policy([Rule(resources=["notes://secret/*"], deny=True), Rule(resources=["*.md"])])
    )
    hidden_template, visible_template = (
        {"uriTemplate": f"notes://{segment}/{{name}}"} for segment in ("secret", "open")
    )
    app.app_response = (
        200,
        JSON_HEADERS,
        [build_result_body(resourceTemplates=[hidden_template, visible_template])],
    )

    result = app.send_request(build_rpc_request("resources/templates/list"), token).json["result"]

    assert result["resourceTemplates"] == [visible_template]
