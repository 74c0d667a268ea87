"""Table-driven tests of policy decisions, through both the ASGI and the WSGI middleware."""

import base64
import json

import pytest

from authz.guard import Policy, Rule
from tests.support.middleware import (
    PROTOCOL_VERSION,
    build_rpc_request,
    build_stateless_request,
    build_tool_call,
)

SECRET_RESOURCES = ["notes://secret/*", "https://wiki.example/hr/*", "file:///etc/*"]
POLICY = Policy(
    scopes=["notes:read"],
    rules=[
        Rule(tools=["drop_all"], prompts=["secret"], resources=SECRET_RESOURCES, deny=True),
        Rule(tools=["list_*", "search", "größe"], prompts=["summary"]),
        Rule(tools=["add_note"], prompts=["draft"], scopes=["notes:write"]),
        Rule(tools=["delete_*"], scopes=["notes:write"], groups=["editors"]),
        Rule(tools=["sync"], clients=["backup"]),
        Rule(tools=["refund"], when="arguments.amount <= 100"),
        Rule(tools=["refund"], groups=["finance"]),
        Rule(tools=["pay"], when="arguments.amount <= 100"),
        Rule(tools=["purge"], when="!has(arguments.force) || arguments.force != true"),
        Rule(tools=["mail"], when="arguments.to == caller.username"),
        Rule(tools=["publish"], approval="user"),
        Rule(resources=["notes://drafts/*"], scopes=["notes:write"]),
        Rule(resources=["notes://*", "docs://*.md", "https:*", "file:*"], methods=["acme/status"]),
        Rule(resources=["wiki://*"], when="!name.contains('secret')"),
        Rule(tools=["*"]),
    ],
)
READER_CLAIMS = {"obtainable_scope": "notes:write"}
GUEST_CLAIMS = {}
WRITER_CLAIMS = {"scope": "notes:read notes:write"}
EDITOR_CLAIMS = WRITER_CLAIMS | {"groups": ["editors"]}

ALLOWED, STEP_UP = "allowed", (403, "insufficient_scope")
AMBIGUOUS, HEADER_MISMATCH = (400, "ambiguous"), (400, "header_mismatch")


def build_expected_denial(reason):
    return 200, reason


def build_resource_request(uri, method="resources/read"):
    return build_rpc_request(method, uri=uri)


def build_listen_request(*uris):
    return build_rpc_request("subscriptions/listen", notifications={"resourceSubscriptions": uris})


def build_completion_request(**ref):
    return build_rpc_request("completion/complete", ref=ref, argument={"name": "a", "value": ""})


def build_raw_message(members):
    return '{"jsonrpc":"2.0","id":1,' + members + "}"


def build_raw_call(members):
    return build_raw_message('"method":"tools/call","params":{' + members + "}")


def build_request_with_headers(message, **header_overrides):
    body, headers = build_stateless_request(message)
    return body, headers | {
        name.replace("_", "-"): value for name, value in header_overrides.items()
    }


def encode_header_value(text):
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


SEARCH_CALL = build_tool_call("search")
CASES = {
    # Rules
    "unrestricted tool": (GUEST_CLAIMS, build_tool_call("list_notes"), ALLOWED),
    "denied tool": (EDITOR_CLAIMS, build_tool_call("drop_all"), build_expected_denial("denied")),
    "granted scope": (WRITER_CLAIMS, build_tool_call("add_note"), ALLOWED),
    "obtainable scope": (READER_CLAIMS, build_tool_call("add_note"), STEP_UP),
    "unobtainable scope": (
        GUEST_CLAIMS,
        build_tool_call("add_note"),
        build_expected_denial("scope_unobtainable"),
    ),
    "obtainable base scope": (
        {"scope": "", "obtainable_scope": "notes:read"},
        SEARCH_CALL,
        STEP_UP,
    ),
    "unobtainable base scope": (
        {"scope": ""},
        SEARCH_CALL,
        build_expected_denial("scope_unobtainable"),
    ),
    "group member": (EDITOR_CLAIMS, build_tool_call("delete_note"), ALLOWED),
    "missing group does not fall through": (
        WRITER_CLAIMS,
        build_tool_call("delete_note"),
        build_expected_denial("group"),
    ),
    "no step-up when group is missing too": (
        READER_CLAIMS,
        build_tool_call("delete_note"),
        build_expected_denial("group"),
    ),
    "listed client": ({"client_id": "backup"}, build_tool_call("sync"), ALLOWED),
    "unlisted client": (EDITOR_CLAIMS, build_tool_call("sync"), build_expected_denial("client")),
    "final wildcard rule": (GUEST_CLAIMS, build_tool_call("anything"), ALLOWED),
    "alias under wildcard": (
        GUEST_CLAIMS,
        build_tool_call("__0123456789ab_drop_all"),
        build_expected_denial("no_rule"),
    ),
    "padded name": (GUEST_CLAIMS, build_tool_call("drop_all "), build_expected_denial("no_rule")),
    "name with NUL": (
        GUEST_CLAIMS,
        build_tool_call("drop_all\0"),
        build_expected_denial("no_rule"),
    ),
    "approval unavailable": (
        EDITOR_CLAIMS,
        build_tool_call("publish"),
        build_expected_denial("approval_unavailable"),
    ),
    "prompt": (GUEST_CLAIMS, build_rpc_request("prompts/get", name="summary"), ALLOWED),
    "prompt with no rule": (
        GUEST_CLAIMS,
        build_rpc_request("prompts/get", name="search"),
        build_expected_denial("no_rule"),
    ),
    "listed method": (GUEST_CLAIMS, build_rpc_request("acme/status", name=7, ref="main"), ALLOWED),
    "unlisted method": (
        GUEST_CLAIMS,
        build_rpc_request("acme/reset"),
        build_expected_denial("no_rule"),
    ),
    "method case variant": (
        GUEST_CLAIMS,
        build_rpc_request("Tools/Call", name="drop_all"),
        build_expected_denial("no_rule"),
    ),
    "call without id": (GUEST_CLAIMS, build_tool_call("drop_all") | {"id": None}, (403, "denied")),
    # Conditions
    "true condition": (GUEST_CLAIMS, build_tool_call("refund", amount=99.5), ALLOWED),
    "false condition, next rule allows": (
        {"groups": ["finance"]},
        build_tool_call("refund", amount=101),
        ALLOWED,
    ),
    "false condition, next rule denies": (
        GUEST_CLAIMS,
        build_tool_call("refund", amount=101),
        build_expected_denial("group"),
    ),
    "false condition skips wildcard rule": (
        GUEST_CLAIMS,
        build_tool_call("pay", amount=101),
        build_expected_denial("condition"),
    ),
    "condition error does not fall through": (
        {"groups": ["finance"]},
        build_tool_call("refund", amount="5"),
        build_expected_denial("condition_error"),
    ),
    "missing argument": (
        GUEST_CLAIMS,
        build_tool_call("pay"),
        build_expected_denial("condition_error"),
    ),
    "integer overflow": (
        GUEST_CLAIMS,
        build_tool_call("pay", amount=2**64 + 1),
        build_expected_denial("condition_error"),
    ),
    "omitted flag": (GUEST_CLAIMS, build_tool_call("purge"), ALLOWED),
    "flag as string": (
        GUEST_CLAIMS,
        build_tool_call("purge", force="true"),
        build_expected_denial("condition_error"),
    ),
    "flag as number": (
        GUEST_CLAIMS,
        build_tool_call("purge", force=1),
        build_expected_denial("condition_error"),
    ),
    "flag case variant": (GUEST_CLAIMS, build_tool_call("purge", Force=True), AMBIGUOUS),
    "condition on caller": (GUEST_CLAIMS, build_tool_call("mail", to="alice"), ALLOWED),
    "text after NUL": (
        GUEST_CLAIMS,
        build_tool_call("mail", to="alice\0,bob"),
        build_expected_denial("condition_error"),
    ),
    "repeated argument": (
        GUEST_CLAIMS,
        build_raw_call('"name":"pay","arguments":{"amount":900,"amount":1}'),
        AMBIGUOUS,
    ),
    "non-object arguments": (
        GUEST_CLAIMS,
        build_rpc_request("tools/call", name="purge", arguments=[True]),
        build_expected_denial("condition_error"),
    ),
    # Resource and prompt targets
    "resource": (GUEST_CLAIMS, build_resource_request("notes://my%20notes/1?page=2"), ALLOWED),
    "denied resource": (
        GUEST_CLAIMS,
        build_resource_request("notes://secret/1"),
        build_expected_denial("denied"),
    ),
    "percent-encoding": (
        GUEST_CLAIMS,
        build_resource_request("notes://%73ecret/1"),
        build_expected_denial("denied"),
    ),
    "encoded slash": (
        GUEST_CLAIMS,
        build_resource_request("notes://secret%2F1"),
        build_expected_denial("denied"),
    ),
    "double encoding": (
        GUEST_CLAIMS,
        build_resource_request("notes://%2573ecret/1"),
        build_expected_denial("denied"),
    ),
    "excessive encoding depth": (
        GUEST_CLAIMS,
        build_resource_request("notes://%2525252573ecret/1"),
        build_expected_denial("no_rule"),
    ),
    "fullwidth letters": (
        GUEST_CLAIMS,
        build_resource_request("notes://\uff53ecret/1"),
        build_expected_denial("denied"),
    ),
    "default port": (
        GUEST_CLAIMS,
        build_resource_request("https://wiki.example.:443/hr/1"),
        build_expected_denial("denied"),
    ),
    "user info": (
        GUEST_CLAIMS,
        build_resource_request("https://me@wiki.example/hr/1"),
        build_expected_denial("denied"),
    ),
    "file on localhost": (
        GUEST_CLAIMS,
        build_resource_request("file://localhost/etc/a"),
        build_expected_denial("denied"),
    ),
    "URI case variant": (
        GUEST_CLAIMS,
        build_resource_request("notes://SECRET/1"),
        build_expected_denial("denied"),
    ),
    "doubled slash": (
        GUEST_CLAIMS,
        build_resource_request("notes:///secret//1"),
        build_expected_denial("denied"),
    ),
    "backslash": (
        GUEST_CLAIMS,
        build_resource_request("notes://secret\\1"),
        build_expected_denial("denied"),
    ),
    "dot segments": (
        GUEST_CLAIMS,
        build_resource_request("notes://a/../secret/1"),
        build_expected_denial("no_rule"),
    ),
    "encoded dot segments": (
        GUEST_CLAIMS,
        build_resource_request("notes://a/%2e%2E%2fsecret/1"),
        build_expected_denial("no_rule"),
    ),
    "tab in URI": (
        GUEST_CLAIMS,
        build_resource_request("notes://sec\tret/1"),
        build_expected_denial("no_rule"),
    ),
    "condition on URI": (GUEST_CLAIMS, build_resource_request("wiki://open"), ALLOWED),
    "condition on encoded URI": (
        GUEST_CLAIMS,
        build_resource_request("wiki://%73ecret"),
        build_expected_denial("condition"),
    ),
    "matching suffix": (GUEST_CLAIMS, build_resource_request("docs://guide.md"), ALLOWED),
    "suffix in query": (
        GUEST_CLAIMS,
        build_resource_request("docs://master.key?.md"),
        build_expected_denial("no_rule"),
    ),
    "suffix in fragment": (
        GUEST_CLAIMS,
        build_resource_request("docs://master.key#.md"),
        build_expected_denial("no_rule"),
    ),
    "subscribe": (
        GUEST_CLAIMS,
        build_resource_request("notes://secret/1", "resources/subscribe"),
        build_expected_denial("denied"),
    ),
    "unsubscribe": (
        GUEST_CLAIMS,
        build_resource_request("notes://secret/1", "resources/unsubscribe"),
        build_expected_denial("denied"),
    ),
    "listen": (GUEST_CLAIMS, build_listen_request("notes://1", "notes://2"), ALLOWED),
    "listen without resource subscriptions": (
        GUEST_CLAIMS,
        build_rpc_request("subscriptions/listen", notifications={}),
        ALLOWED,
    ),
    "listen to denied resource": (
        GUEST_CLAIMS,
        build_listen_request("notes://1", "notes://secret/1"),
        build_expected_denial("denied"),
    ),
    "listen requires step-up": (
        READER_CLAIMS,
        build_listen_request("notes://1", "notes://drafts/1"),
        STEP_UP,
    ),
    "complete prompt": (
        GUEST_CLAIMS,
        build_completion_request(type="ref/prompt", name="summary"),
        ALLOWED,
    ),
    "complete denied prompt": (
        GUEST_CLAIMS,
        build_completion_request(type="ref/prompt", name="secret"),
        build_expected_denial("denied"),
    ),
    "complete prompt with template syntax": (
        GUEST_CLAIMS,
        build_completion_request(type="ref/prompt", name="summary{?x}"),
        build_expected_denial("no_rule"),
    ),
    "completion requires step-up": (
        READER_CLAIMS,
        build_completion_request(type="ref/prompt", name="draft"),
        STEP_UP,
    ),
    "complete template": (
        GUEST_CLAIMS,
        build_completion_request(type="ref/resource", uri="docs://{x}.md{?v}"),
        ALLOWED,
    ),
    "complete denied template": (
        GUEST_CLAIMS,
        build_completion_request(type="ref/resource", uri="notes://secret/{id}"),
        build_expected_denial("denied"),
    ),
    "complete with both name and URI": (
        GUEST_CLAIMS,
        build_completion_request(type="ref/prompt", name="summary", uri="notes://secret/{id}"),
        AMBIGUOUS,
    ),
    # Headers
    "matching headers": (GUEST_CLAIMS, build_stateless_request(SEARCH_CALL), ALLOWED),
    "name in base64": (
        GUEST_CLAIMS,
        build_request_with_headers(build_tool_call("größe"), mcp_name=encode_header_value("größe")),
        ALLOWED,
    ),
    "other name in base64": (
        GUEST_CLAIMS,
        build_request_with_headers(SEARCH_CALL, mcp_name=encode_header_value("x")),
        HEADER_MISMATCH,
    ),
    "name in raw UTF-8": (
        GUEST_CLAIMS,
        build_request_with_headers(
            build_tool_call("größe"), mcp_name="größe".encode().decode("latin-1")
        ),
        HEADER_MISMATCH,
    ),
    "invalid base64": (
        GUEST_CLAIMS,
        build_request_with_headers(SEARCH_CALL, mcp_name="=?base64?!?="),
        HEADER_MISMATCH,
    ),
    "mismatched name header": (
        GUEST_CLAIMS,
        build_request_with_headers(build_tool_call("drop_all"), mcp_name="search"),
        HEADER_MISMATCH,
    ),
    "missing name header": (
        GUEST_CLAIMS,
        build_request_with_headers(SEARCH_CALL, mcp_name=None),
        HEADER_MISMATCH,
    ),
    "mismatched method header": (
        GUEST_CLAIMS,
        build_request_with_headers(SEARCH_CALL, mcp_method="tools/list"),
        HEADER_MISMATCH,
    ),
    "missing method header": (
        GUEST_CLAIMS,
        build_request_with_headers(SEARCH_CALL, mcp_method=None),
        HEADER_MISMATCH,
    ),
    "legacy version header": (
        GUEST_CLAIMS,
        build_request_with_headers(SEARCH_CALL, mcp_protocol_version="2025-11-25"),
        HEADER_MISMATCH,
    ),
    "no version header": (
        GUEST_CLAIMS,
        build_request_with_headers(SEARCH_CALL, mcp_protocol_version=None),
        HEADER_MISMATCH,
    ),
    "repeated header": (
        GUEST_CLAIMS,
        (SEARCH_CALL, [("mcp-name", "search"), ("mcp-name", "x")]),
        HEADER_MISMATCH,
    ),
    "legacy client with mismatched header": (
        GUEST_CLAIMS,
        (build_tool_call("drop_all"), {"mcp-method": "tools/list"}),
        HEADER_MISMATCH,
    ),
    # Clients of the 2025 revisions
    "initialize": (
        GUEST_CLAIMS,
        build_rpc_request("initialize", protocolVersion="2025-06-18", capabilities={}),
        ALLOWED,
    ),
    "no params": (GUEST_CLAIMS, build_raw_message('"method":"ping"'), ALLOWED),
    "null params": (GUEST_CLAIMS, build_raw_message('"method":"ping","params":null'), ALLOWED),
    "notification": (
        GUEST_CLAIMS,
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        ALLOWED,
    ),
    "notification without Mcp-Method header": (
        GUEST_CLAIMS,
        (
            {"jsonrpc": "2.0", "method": "notifications/cancelled"},
            {"mcp-protocol-version": PROTOCOL_VERSION},
        ),
        ALLOWED,
    ),
    "response from client": (
        GUEST_CLAIMS,
        build_raw_message('"result":{"action":"accept"}'),
        ALLOWED,
    ),
    "error from client": (
        GUEST_CLAIMS,
        build_raw_message('"error":{"code":-1,"message":"no"}'),
        ALLOWED,
    ),
    "legacy client is authorized by body": (
        GUEST_CLAIMS,
        (build_tool_call("drop_all"), {"mcp-protocol-version": "2025-06-18"}),
        build_expected_denial("denied"),
    ),
    # Bodies that two JSON parsers could interpret differently
    "indented JSON": (GUEST_CLAIMS, json.dumps(SEARCH_CALL, indent=2), ALLOWED),
    "unknown params": (
        GUEST_CLAIMS,
        build_rpc_request("tools/call", name="search", requestState="s", _meta={"a": 1}),
        ALLOWED,
    ),
    "escaped name": (
        GUEST_CLAIMS,
        build_raw_call(r'"name":"drop\u005fall"'),
        build_expected_denial("denied"),
    ),
    "escaped key": (
        GUEST_CLAIMS,
        build_raw_call(r'"n\u0061me":"drop_all"'),
        build_expected_denial("denied"),
    ),
    "repeated name": (GUEST_CLAIMS, build_raw_call('"name":"drop_all","name":"search"'), AMBIGUOUS),
    "repeated, escaped key": (
        GUEST_CLAIMS,
        build_raw_call(r'"n\u0061me":"drop_all","name":"search"'),
        AMBIGUOUS,
    ),
    "name key case variant": (
        GUEST_CLAIMS,
        build_raw_call('"name":"search","Name":"drop_all"'),
        AMBIGUOUS,
    ),
    "key with NUL": (
        GUEST_CLAIMS,
        build_raw_call(r'"name\u0000":"drop_all","name":"search"'),
        AMBIGUOUS,
    ),
    "repeated key in _meta": (
        GUEST_CLAIMS,
        build_raw_call('"name":"search","_meta":{"traceparent":1,"traceparent":2}'),
        AMBIGUOUS,
    ),
    "case variant key with custom key in _meta": (
        GUEST_CLAIMS,
        build_raw_call('"name":"search","_meta":{"acme/id":1,"TraceParent":2}'),
        AMBIGUOUS,
    ),
    "repeated name with custom key in _meta": (
        GUEST_CLAIMS,
        build_raw_call('"name":"drop_all","_meta":{"acme/id":1},"name":"search"'),
        AMBIGUOUS,
    ),
    "repeated _meta": (
        GUEST_CLAIMS,
        build_raw_call('"name":"search","_meta":{},"_meta":null'),
        AMBIGUOUS,
    ),
    "params repeated as null": (
        GUEST_CLAIMS,
        build_raw_message('"method":"ping","params":{},"params":null'),
        AMBIGUOUS,
    ),
    "repeated method": (
        GUEST_CLAIMS,
        build_raw_message('"method":"acme/reset","method":"ping"'),
        AMBIGUOUS,
    ),
    "response with case variant of method": (
        GUEST_CLAIMS,
        build_raw_message('"result":{},"METHOD":"acme/reset"'),
        AMBIGUOUS,
    ),
    "params key with U+017F": (
        GUEST_CLAIMS,
        build_raw_message('"method":"ping","paramſ":{}'),
        AMBIGUOUS,
    ),
    "repeated subscriptions": (
        GUEST_CLAIMS,
        build_raw_message(
            '"method":"subscriptions/listen","params":{"notifications":'
            '{"resourceSubscriptions":["notes://secret/1"],"resourceSubscriptions":[]}}'
        ),
        AMBIGUOUS,
    ),
    "subscriptions in snake case": (
        GUEST_CLAIMS,
        build_rpc_request(
            "subscriptions/listen", notifications={"resource_subscriptions": ["notes://secret/1"]}
        ),
        AMBIGUOUS,
    ),
    "method and result": (
        GUEST_CLAIMS,
        build_raw_message('"method":"ping","result":{}'),
        (400, "not_json_rpc"),
    ),
    "neither method nor result": (
        GUEST_CLAIMS,
        build_raw_message('"params":{}'),
        (400, "not_json_rpc"),
    ),
    "non-string method": (
        GUEST_CLAIMS,
        build_raw_message('"method":["ping"]'),
        (400, "not_json_rpc"),
    ),
    "positional params": (
        GUEST_CLAIMS,
        build_raw_message('"method":"tools/call","params":["x"]'),
        (400, "not_json_rpc"),
    ),
    "missing name": (GUEST_CLAIMS, build_rpc_request("tools/call"), (400, "invalid_params")),
    "name in list": (
        GUEST_CLAIMS,
        build_rpc_request("tools/call", name=["drop_all"]),
        (400, "invalid_params"),
    ),
    "name over length limit": (GUEST_CLAIMS, build_tool_call("x" * 8193), (400, "name_too_long")),
    "name at length limit": (GUEST_CLAIMS, build_tool_call("x" * 8192), ALLOWED),
    "subscription count at limit": (
        GUEST_CLAIMS,
        build_listen_request(*["notes://1"] * 1000),
        ALLOWED,
    ),
    "key count at limit": (
        GUEST_CLAIMS,
        SEARCH_CALL | dict.fromkeys(map(str, range(252))),
        ALLOWED,
    ),
    "subscription count over limit": (
        GUEST_CLAIMS,
        build_listen_request(*["notes://1"] * 1001),
        (400, "too_many_subscriptions"),
    ),
    "key count over limit": (
        GUEST_CLAIMS,
        SEARCH_CALL | dict.fromkeys(map(str, range(253))),
        (400, "too_many_keys"),
    ),
    "batch": (GUEST_CLAIMS, json.dumps([SEARCH_CALL]), (400, "batch")),
    "two messages": (
        GUEST_CLAIMS,
        json.dumps(SEARCH_CALL) + json.dumps(build_tool_call("drop_all")),
        (400, "not_json"),
    ),
    "no body": (GUEST_CLAIMS, b"", (400, "not_json")),
    "not JSON": (GUEST_CLAIMS, b"name=search", (400, "not_json")),
    "UTF-16": (GUEST_CLAIMS, json.dumps(SEARCH_CALL).encode("utf-16"), (400, "not_json")),
    "invalid UTF-8": (
        GUEST_CLAIMS,
        build_raw_call('"name":"search","arguments":{"q":"é"}').encode("latin-1"),
        (400, "not_json"),
    ),
    "body over depth limit": (
        GUEST_CLAIMS,
        build_raw_call('"name":"search","arguments":' + "[" * 200_000 + "]" * 200_000),
        (400, "too_deep"),
    ),
    "body within size limit": (
        GUEST_CLAIMS,
        build_tool_call("search", text="x" * 500_000),
        ALLOWED,
    ),
    "body over size limit": (
        GUEST_CLAIMS,
        build_tool_call("search", text="x" * 2**20),
        (413, "too_large"),
    ),
    "body over size limit without Content-Length": (
        GUEST_CLAIMS,
        (build_tool_call("search", text="x" * 2**20), {"content-length": None}),
        (413, "too_large"),
    ),
    "compressed": (GUEST_CLAIMS, (SEARCH_CALL, {"content-encoding": "gzip"}), (415, "compressed")),
    "explicit UTF-8 charset": (
        GUEST_CLAIMS,
        (SEARCH_CALL, {"content-type": "application/json; charset=UTF-8"}),
        ALLOWED,
    ),
    "other charset": (
        GUEST_CLAIMS,
        (SEARCH_CALL, {"content-type": "application/json; charset=utf-7"}),
        (415, "content_type"),
    ),
}


@pytest.mark.parametrize(("claims", "sent_request", "expected"), CASES.values(), ids=CASES)
def test_request_gets_expected_status_and_decision(
    make_guarded_app, stub_issuer, claims, sent_request, expected
):
    decisions = []
    app = make_guarded_app(POLICY, audit=decisions.append, max_body=2**20)
    body, headers = sent_request if isinstance(sent_request, tuple) else (sent_request, ())

    response = app.send_request(body, stub_issuer.issue_token(**claims), headers)

    app.guard.flush()
    [decision] = decisions
    if expected == ALLOWED:
        assert (response.status, decision.outcome) == (200, "allowed")
        assert json.loads(response.app_request.body) == json.loads(
            body if isinstance(body, str) else json.dumps(body)
        )
    else:
        assert (response.status, decision.reason) == expected
        assert response.app_request is None
        assert ("www-authenticate" in response.headers) == (expected == STEP_UP)
    if expected == HEADER_MISMATCH:
        assert response.json["error"]["code"] == -32020


def test_denied_tool_call_returns_tool_error_result(make_guarded_app, stub_issuer):
    response = make_guarded_app(POLICY).send_request(
        build_tool_call("pay", amount=500) | {"id": "a"}, stub_issuer.issue_token()
    )

    text = "The tool 'pay' is allowed only when `arguments.amount <= 100`."
    assert response.json == {
        "jsonrpc": "2.0",
        "id": "a",
        "result": {
            "resultType": "complete",
            "isError": True,
            "content": [{"type": "text", "text": text}],
        },
    }


def test_denied_prompt_request_returns_json_rpc_error(make_guarded_app, stub_issuer):
    response = make_guarded_app(POLICY).send_request(
        build_rpc_request("prompts/get", 0, name="secret"), stub_issuer.issue_token()
    )

    assert response.json["id"] == 0
    assert response.json["error"]["message"] == "The prompt 'secret' is not allowed on this server."


def test_step_up_challenge_lists_granted_and_required_scopes(make_guarded_app, stub_issuer):
    token = stub_issuer.issue_token(
        scope="calendar", obtainable_scope="notes:read notes:write admin"
    )

    response = make_guarded_app(POLICY).send_request(build_tool_call("add_note"), token)

    assert [value for name, value in response.header_list if name == "www-authenticate"] == [
        'Bearer error="insufficient_scope", '
        'error_description="The access token lacks a scope that the request requires", '
        'resource_metadata="https://notes.example.com/.well-known/oauth-protected-resource/mcp", '
        'scope="calendar notes:read notes:write"'
    ]


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_legacy_session_get_and_delete_reach_app(make_guarded_app, stub_issuer, method):
    response = make_guarded_app(POLICY).send_request(
        b"", stub_issuer.issue_token(), {"mcp-session-id": "s1"}, method=method
    )

    assert response.app_request.headers["mcp-session-id"] == "s1"


@pytest.mark.parametrize(("method", "path"), [("GET", "/mcp"), ("PUT", "/mcp"), ("POST", "/other")])
def test_body_is_authorized_regardless_of_http_method_or_path(
    make_guarded_app, stub_issuer, method, path
):
    response = make_guarded_app(POLICY).send_request(
        build_tool_call("drop_all"), stub_issuer.issue_token(), method=method, path=path
    )

    assert response.json["result"]["isError"]
    assert response.app_request is None


def test_valid_token_without_policy_allows_any_request(make_guarded_app, stub_issuer):
    app = make_guarded_app()

    response = app.send_request(build_tool_call("__hidden"), stub_issuer.issue_token(scope=""))
    assert response.app_request
    assert app.send_request(build_rpc_request("acme/reset"), stub_issuer.issue_token()).app_request


def test_audit_mode_logs_denials_and_still_verifies_tokens(make_guarded_app, stub_issuer):
    decisions = []
    policy = Policy(POLICY.rules, scopes=["notes:read"], mode="audit")
    app = make_guarded_app(policy, audit=decisions.append)

    assert app.send_request(build_tool_call("drop_all"), stub_issuer.issue_token()).app_request
    response = app.send_request(
        build_tool_call("add_note"), stub_issuer.issue_token(**READER_CLAIMS)
    )
    assert response.app_request
    assert app.send_request(build_tool_call("publish"), stub_issuer.issue_token()).app_request
    response = app.send_request(build_tool_call("drop_all"), stub_issuer.issue_token(scope=""))
    assert not response.app_request
    response = app.send_request(SEARCH_CALL, stub_issuer.issue_token(aud="https://other.example"))
    assert not response.app_request

    app.guard.flush()
    assert [(decision.outcome, decision.reason, decision.rule) for decision in decisions] == [
        ("would_refuse", "denied", 1),
        ("would_refuse", "insufficient_scope", 3),
        ("would_refuse", "approval_pending", 11),
        ("refused", "scope_unobtainable", None),
        ("refused", "invalid_token", None),
    ]


def test_later_query_rule_does_not_make_suffix_pattern_match_query_string(
    make_guarded_app, stub_issuer
):
    app = make_guarded_app(
        Policy([Rule(resources=["docs://*.md"]), Rule(resources=["docs://*?*"], deny=True)])
    )

    response = app.send_request(
        build_resource_request("docs://guide.md"), stub_issuer.issue_token()
    )
    assert response.app_request
    response = app.send_request(
        build_resource_request("docs://master.key?.md"), stub_issuer.issue_token()
    )
    assert not response.app_request
