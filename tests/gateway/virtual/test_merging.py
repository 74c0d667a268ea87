"""The lists, names and routes of a virtual server, in a gateway without client credentials."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from msgspec.structs import replace

from authz.errors import ConfigurationError
from authz.gateway.app import Gateway
from authz.gateway.virtual import list_cache, listing
from authz.guard.policy.policy import parse_policy
from tests.support.mcp_servers import serve_asgi_app
from tests.support.middleware import build_rpc_request
from tests.support.processes import allocate_port, wait_until
from tests.support.virtual_server import (
    VirtualGateway,
    acknowledge_subscription,
    build_tool,
    parse_message,
)

DOCS_POLICY = """
[[rules]]
tools = ["write"]
groups = ["editors"]
[[rules]]
tools = ["*"]
[[rules]]
prompts = ["public"]
[[rules]]
resources = ["file:///public/*"]
"""
ALL_TOOLS = ["docs_read", "my_wiki_read", "my_wiki_write"]


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    gateway = VirtualGateway(
        tmp_path_factory.mktemp("virtual"),
        {"docs": {}, "my_wiki": {}},
        policies={"docs": DOCS_POLICY},
        has_client=False,
    )
    with gateway.cleanup, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            list_cache, "LIST_TIMEOUT", 30
        )  # A loaded machine must not make a member late.
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    shared_gateway.scripted.reset()
    yield shared_gateway
    shared_gateway.set_servers(shared_gateway.settings.servers)


@pytest.fixture
def token(gateway):
    return gateway.sign_in()


def set_result(gateway, name, method, **result):
    gateway.scripted.handlers[name][method] = lambda *_: result


def get_error_reason(gateway, token, method, **params):
    return parse_message(gateway.send_request(token, method, **params))["error"]["data"]["reason"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a", "a_b"], "could belong to either"),
        (["A_b", "a"], "could belong to either"),
        (["files", "Files"], "could belong to either"),
        (["docs", "docs"], "twice"),
        (["my.docs"], "letters, digits"),
    ],
)
def test_member_names_that_could_shadow_a_tool_are_rejected(gateway, names, message):
    with pytest.raises(ConfigurationError, match=message):
        gateway.set_servers([gateway.build_server(name) for name in names])


def test_member_on_another_origin_requires_client_credentials(gateway):
    server = replace(gateway.settings.servers[0], resource="https://docs.example/mcp")

    with pytest.raises(ConfigurationError, match=r"docs\.example/mcp is on another origin"):
        gateway.set_servers([server])


def test_each_public_name_is_portable_and_calls_its_own_tool(gateway, token):
    names = ["read", "Read", "docs_read", "a.b", "a/b", "a_b", "größe", "x" * 80, "x" * 81]
    names.append("a_b--2e7336dc")  # The alias of "a.b".
    invalid_tools = [{"name": 1}, "text", {}]
    set_result(gateway, "my_wiki", "tools/list", tools=[*map(build_tool, names), *invalid_tools])
    gateway.scripted.handlers["docs"]["tools/call"] = lambda *_: {"content": [{"text": "docs"}]}

    public_names = gateway.list_tool_names(token)

    assert public_names[:4] == ["docs_read", "my_wiki_read", "my_wiki_Read", "my_wiki_docs_read"]
    assert "my_wiki_a_b--2e7336dc" in public_names
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,60}", name) for name in public_names)
    assert [gateway.call_tool(token, name) for name in public_names] == ["docs", *names]
    assert gateway.call_tool(gateway.sign_in(), public_names[4]) == "a.b"
    for name in "read", "Docs_read", "my_wiki_a--00000000":
        assert "is unknown" in gateway.call_tool(token, name)


def test_lists_are_cached_for_one_caller_with_the_shortest_ttl(gateway, token):
    listed_usernames = []

    def list_own_tool(_, handler):
        listed_usernames.append(handler.headers["x-authz-username"])
        tools = [build_tool(listed_usernames[-1])]
        return {"tools": tools, "ttlMs": 60_000, "cacheScope": "public"}

    gateway.scripted.handlers["my_wiki"]["tools/list"] = list_own_tool
    set_result(gateway, "docs", "tools/list", tools=[build_tool("write")], ttlMs=900_000)
    editor = gateway.create_user(["editors"])

    result = gateway.get_result(token, "tools/list")
    editor_names = [gateway.list_tool_names(gateway.sign_in(editor)) for _ in range(2)]

    assert (len(result["tools"]), result["cacheScope"]) == (1, "private")
    assert 30_000 < result["ttlMs"] <= 60_000
    assert editor_names == 2 * [["docs_write", f"my_wiki_{editor}"]]
    assert listed_usernames.count(editor) == 1


def test_pages_cover_every_item_on_any_replica(gateway, token, monkeypatch):
    def list_page(params, _):
        index = int(params.get("cursor", 0))
        tools = [build_tool(f"tool{number}") for number in (index, index + 1)]
        return {"tools": tools} | ({"nextCursor": str(index + 2)} if index < 4 else {})

    gateway.scripted.handlers["docs"]["tools/list"] = list_page
    monkeypatch.setattr(listing, "MAX_PAGE_ITEMS", 5)
    first_page = gateway.get_result(token, "tools/list")
    with serve_asgi_app(Gateway(gateway.settings, gateway.directory), allocate_port()) as url:
        replica_url = url.replace("/mcp", "/all")
        last_page = gateway.get_result(
            token, "tools/list", replica_url, cursor=first_page["nextCursor"]
        )

    names = [tool["name"] for tool in first_page["tools"] + last_page["tools"]]
    assert names == [*(f"docs_tool{number}" for number in range(6)), *ALL_TOOLS[1:]]
    assert "nextCursor" not in last_page
    assert get_error_reason(gateway, token, "tools/list", cursor="docs:-1") == "invalid_cursor"


def test_member_that_is_down_or_invalid_does_not_hide_the_others(gateway, token):
    docs = gateway.settings.servers[0]
    down = gateway.build_server("my_wiki", upstream=f"http://127.0.0.1:{allocate_port()}/mcp")
    set_result(gateway, "docs", "tools/list", tools=[build_tool("read")], ttlMs=60_000)
    set_result(gateway, "my_wiki", "tools/list", tools=[build_tool("loop")], nextCursor="same")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("authz.gateway.virtual.member_lists.MAX_LIST_PAGES", 3)
        assert gateway.list_tool_names(token) == ["docs_read"]

    gateway.set_servers([down, docs])

    result = gateway.get_result(token, "tools/list")
    assert ([tool["name"] for tool in result["tools"]], result["ttlMs"]) == (["docs_read"], 0)
    assert gateway.send_request(token, "tools/call", name="my_wiki_read").status_code == 502


def test_unknown_earlier_revision_is_rejected(gateway, token):
    headers = {"Authorization": f"Bearer {token}", "MCP-Protocol-Version": "2025-01-01"}

    response = gateway.http.post(gateway.url, json=build_rpc_request("tools/list"), headers=headers)

    assert (response.status_code, response.json()["error"]["code"]) == (400, -32022)


def test_member_with_too_many_items_is_omitted(gateway, token, monkeypatch):
    monkeypatch.setattr("authz.gateway.list_limits.MAX_LIST_ITEMS", 2)
    set_result(gateway, "docs", "tools/list", tools=[build_tool(name) for name in "abc"])

    assert gateway.list_tool_names(token) == ALL_TOOLS[1:]


def test_pages_of_a_list_count_against_the_memory_budget(gateway, token, monkeypatch):
    def list_page(params, _):
        tools = [build_tool("read", description="x" * 50_000)]
        return {"tools": tools} | ({} if "cursor" in params else {"nextCursor": "last"})

    gateway.scripted.handlers["docs"]["tools/list"] = list_page
    monkeypatch.setattr("authz.gateway.message_budget.MAX_BYTES_PER_USER", 90_000)

    assert gateway.list_tool_names(token) == ALL_TOOLS[1:]


def test_open_list_requests_to_a_member_are_limited_for_each_user(gateway, token, monkeypatch):
    may_respond = threading.Event()

    def list_slowly(*_):
        may_respond.wait(30)
        return {"prompts": []}

    gateway.scripted.handlers["docs"]["prompts/list"] = list_slowly
    monkeypatch.setattr(list_cache, "MAX_FETCHES_PER_USER", 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(list_cache, "LIST_TIMEOUT", 0.01)
        gateway.get_result(token, "prompts/list")

    assert "docs_read" not in gateway.list_tool_names(token)
    assert gateway.list_tool_names(gateway.sign_in()) == ALL_TOOLS
    may_respond.set()
    wait_until(lambda: gateway.list_tool_names(token) == ALL_TOOLS)


def test_slow_member_is_omitted_and_then_announced(gateway, token, monkeypatch):
    may_respond = threading.Event()

    def list_slowly(*_):
        may_respond.wait(30)
        return {"tools": [build_tool("late")], "ttlMs": 60_000}

    gateway.scripted.handlers["docs"]["tools/list"] = list_slowly
    monkeypatch.setattr(list_cache, "LIST_TIMEOUT", 0.1)
    with gateway.open_subscription(token, toolsListChanged=True) as (_, events):
        wait_until(lambda: gateway.list_tool_names(token) == ALL_TOOLS[1:])
        may_respond.set()

        assert next(events)["method"] == "notifications/tools/list_changed"
    wait_until(lambda: "docs_late" in gateway.list_tool_names(token))
    assert len(gateway.scripted.list_messages("docs", "tools/list")) == 1


def test_list_after_a_policy_change_ignores_a_request_in_progress(gateway, token, monkeypatch):
    has_arrived, may_respond = threading.Event(), threading.Event()

    def list_slowly_once(*_):
        if not has_arrived.is_set():
            has_arrived.set()
            may_respond.wait(30)
        return {"tools": [build_tool("read"), build_tool("search")]}

    gateway.scripted.handlers["docs"]["tools/list"] = list_slowly_once
    guard = gateway.gateway.guarded_upstreams[0].guard
    policy = parse_policy({"rules": [{"tools": ["search"]}]}, "policy.toml")
    set_result(gateway, "my_wiki", "tools/list", tools=[])
    with ThreadPoolExecutor() as pool:
        pool.submit(gateway.list_tool_names, token)
        assert has_arrived.wait(30)
        monkeypatch.setattr(guard, "policy", policy)
        later_list = pool.submit(gateway.list_tool_names, token)
        # Only a request that waits for the first one reaches this timeout.
        wait([later_list], timeout=10)
        may_respond.set()

    assert later_list.result() == ["docs_search"]


def test_new_member_is_announced_and_needs_no_new_token(gateway, token):
    with (
        gateway.open_subscription(token, toolsListChanged=True) as (_, events),
        gateway.override_resource("mail"),
    ):
        gateway.set_servers([*gateway.settings.servers, gateway.build_server("mail")])

        assert next(events)["method"] == "notifications/tools/list_changed"
        assert gateway.list_tool_names(token) == [*ALL_TOOLS, "mail_read", "mail_write"]


def test_call_outlasts_the_removal_of_every_member(gateway, token):
    def remove_members(*_):
        gateway.set_servers([])
        # A member without open requests would be closed before this request completes.
        return {"content": [{"text": f"{len(gateway.list_tool_names(token))} tools"}]}

    gateway.scripted.handlers["docs"]["tools/call"] = remove_members

    assert gateway.call_tool(token, "docs_read") == "0 tools"


def test_truncated_result_is_a_gateway_error(gateway, token):
    def send_partial_result(_, handler):
        handler.start_stream("application/json")
        handler.write_chunk(b'{"result":{"content":[{"text":"' + 100_000 * b"x")
        handler.close_connection = True

    gateway.scripted.handlers["docs"]["tools/call"] = send_partial_result

    assert get_error_reason(gateway, token, "tools/call", name="docs_read") == "upstream_failed"


def test_streams_of_one_user_are_limited(gateway, token, monkeypatch):
    monkeypatch.setattr("authz.gateway.virtual.app.MAX_STREAMS_PER_USER", 1)

    with gateway.open_subscription(token), gateway.open_subscription(gateway.sign_in()):
        assert get_error_reason(gateway, token, "subscriptions/listen") == "too_many_streams"


def test_prompts_resources_and_their_side_routes_keep_the_policy(gateway, token):
    uris = "file:///public/a", "file:///secret/a"
    templates = [{"uriTemplate": uri.replace("/a", "/{name}")} for uri in uris]
    set_result(gateway, "docs", "prompts/list", prompts=[{"name": "public"}, {"name": "secret"}])
    set_result(gateway, "docs", "resources/list", resources=[{"uri": uri} for uri in uris])
    set_result(gateway, "docs", "resources/templates/list", resourceTemplates=templates)
    secret_uri, argument = "file://docs//secret/a", {"name": "name", "value": ""}

    assert gateway.get_result(token, "prompts/list")["prompts"] == [{"name": "docs_public"}]
    assert gateway.get_result(token, "resources/list")["resources"] == [
        {"uri": "file://docs//public/a"}
    ]
    assert gateway.get_result(token, "resources/templates/list")["resourceTemplates"] == [
        {"uriTemplate": "file://docs//public/{name}"}
    ]
    for method, params in (
        ("prompts/get", {"name": "docs_secret"}),
        ("resources/read", {"uri": secret_uri}),
        ("resources/read", {"uri": "file://DOCS//public/../secret/a"}),
        ("completion/complete", {"ref": {"type": "ref/prompt", "name": "docs_secret"}}),
        ("completion/complete", {"ref": {"type": "ref/resource", "uri": secret_uri}}),
        ("subscriptions/listen", {"notifications": {"resourceSubscriptions": [secret_uri]}}),
    ):
        assert get_error_reason(gateway, token, method, argument=argument, **params) == "no_rule"
        assert gateway.scripted.list_messages("docs", method) == []
    for method in "skills/get", "resources/directory/read", "custom/read":
        assert get_error_reason(gateway, token, method, uri=secret_uri) == "unknown_method"


@pytest.mark.parametrize("uri", ["file:///a", "urn:example:a", "wiki://docs/a?b#c", "plain"])
def test_resource_link_leads_to_the_member_that_sent_it(gateway, token, uri):
    web_link = {"type": "resource_link", "uri": "https://example.com/a"}
    content = [{"type": "resource_link", "uri": uri}, web_link]
    set_result(gateway, "my_wiki", "tools/call", content=content, structuredContent={"uri": uri})
    gateway.scripted.handlers["my_wiki"]["resources/read"] = lambda params, _: {
        "contents": [{"uri": params["uri"], "text": params["uri"]}],
        "cacheScope": "public",
    }

    result = gateway.get_result(token, "tools/call", name="my_wiki_read")

    public_uri = result["content"][0]["uri"]
    assert (result["content"][1], result["structuredContent"]) == (web_link, {"uri": uri})
    resource = gateway.get_result(token, "resources/read", uri=public_uri)
    assert resource["contents"] == [{"uri": public_uri, "text": uri}]
    assert resource["cacheScope"] == "private"


def test_subscription_merges_the_notifications_of_its_members(gateway, token):
    uri = "file://docs//public/a"
    gateway.scripted.handlers["docs"]["subscriptions/listen"] = lambda *arguments: (
        acknowledge_subscription(*arguments, ("resources/updated", {"uri": "file:///public/a"}))
    )
    gateway.scripted.handlers["my_wiki"]["subscriptions/listen"] = lambda *arguments: (
        acknowledge_subscription(*arguments, ("tools/list_changed", {}))
    )
    requested = {"toolsListChanged": True, "resourceSubscriptions": [uri]}

    with gateway.open_subscription(token, **requested) as (accepted, events):
        params = {event["method"]: event["params"] for event in (next(events), next(events))}

    meta = {"_meta": {"io.modelcontextprotocol/subscriptionId": 1}}
    assert accepted == requested
    assert params == {
        "notifications/resources/updated": {"uri": uri} | meta,
        "notifications/tools/list_changed": meta,
    }
    for _ in range(2):
        assert gateway.scripted.disconnects.get(timeout=30)


def test_task_belongs_to_one_member_and_one_caller(gateway, token):
    set_result(gateway, "my_wiki", "tools/call", resultType="task", taskId="t1")
    gateway.scripted.handlers["my_wiki"]["tasks/get"] = lambda params, _: {
        "taskId": params["taskId"],
        "result": {"content": [{"type": "resource_link", "uri": f"file:///{params['taskId']}"}]},
    }

    task_id = gateway.get_result(token, "tools/call", name="my_wiki_read", task={})["taskId"]

    task = gateway.get_result(token, "tasks/get", taskId=task_id)
    assert (task["taskId"], task["result"]["content"][0]["uri"]) == (task_id, "file://my_wiki//t1")
    assert (
        get_error_reason(gateway, gateway.sign_in(), "tasks/get", taskId=task_id) == "unknown_task"
    )
    moved_id = task_id.replace("my_wiki", "docs")
    assert get_error_reason(gateway, token, "tasks/get", taskId=moved_id) == "unknown_task"


def test_request_state_is_valid_only_at_its_member(gateway, token):
    gateway.scripted.handlers["docs"]["tools/call"] = lambda params, _: (
        {"state": params["requestState"]} if "requestState" in params else {"requestState": "s1"}
    )

    state = gateway.get_result(token, "tools/call", name="docs_read")["requestState"]

    result = gateway.get_result(token, "tools/call", name="docs_read", requestState=state)
    assert result["state"] == "s1"
    params = {"name": "my_wiki_read", "requestState": state}
    assert get_error_reason(gateway, token, "tools/call", **params) == "unknown_request_state"
