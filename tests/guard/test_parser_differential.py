"""Property tests: the guard and the app interpret a body identically with any JSON parser."""

import fnmatch
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from authz.guard import Guard, Policy, Rule
from tests.support.issuer import RESOURCE


def parse_with_last_duplicate(pairs):
    return dict(pairs)


def parse_with_first_duplicate(pairs):
    return dict(reversed(pairs))


def parse_case_insensitively(pairs):
    return {key.casefold(): value for key, value in pairs}


def parse_with_nul_truncation(pairs):
    return {key.partition("\0")[0]: value for key, value in reversed(pairs)}


def generate_key_variants(key):
    escaped_key = f"\\u{ord(key[0]):04x}{key[1:]}"
    return st.sampled_from([key, escaped_key, key.title(), key.replace("s", "ſ"), f"{key}\\u0000"])


@st.composite
def generate_json_object(draw, **members):
    """Draw a JSON object with `members`, in which one key or a variant of that key may repeat."""
    pairs = [(key, draw(values)) for key, values in members.items()]
    for key in draw(st.lists(st.sampled_from([None, None, *members]), max_size=1)):
        if key:
            pairs.append((draw(generate_key_variants(key)), draw(members[key])))
    comma, colon = draw(st.sampled_from([(",", ":"), (", ", ": "), (",\n", ":\t")]))
    member_texts = [f'"{key}"{colon}{value}' for key, value in draw(st.permutations(pairs))]
    return "{" + comma.join(member_texts) + "}"


TOOL_NAMES = st.sampled_from(['"read"', '"pay"', '"drop"', '"dr\\u006fp"', '"pay_all"'])
ARGUMENTS = generate_json_object(amount=st.sampled_from(["1", "100", "101", "1e3", '"1"']))
BODIES = generate_json_object(
    jsonrpc=st.just('"2.0"'),
    id=st.just("1"),
    method=st.sampled_from(['"tools/call"', '"tools\\/call"', '"ping"']),
    params=generate_json_object(name=TOOL_NAMES, arguments=ARGUMENTS),
)
RULE_OPTIONS = st.sampled_from(
    [
        *({}, {"deny": True}, {"when": "arguments.amount <= 100"}),
        *({"scopes": ["granted"]}, {"scopes": ["missing"]}, {"groups": ["missing"]}),
    ]
)
RULES = st.lists(
    st.tuples(st.sampled_from(["*", "pay", "pay*", "drop", "*d"]), RULE_OPTIONS), min_size=1
)
HEADERS = st.sampled_from(
    [{}, {"mcp-protocol-version": "2025-06-18"}, {"mcp-method": "ping"}, {"mcp-name": "read"}]
)


def is_call_allowed(rules, name, arguments):
    """Evaluate `rules` with a reference implementation that is independent of the guard."""
    matched_pattern = None
    for pattern, rule_options in rules:
        if fnmatch.fnmatchcase(name, pattern) and matched_pattern in (None, pattern):
            if "when" not in rule_options:
                return rule_options in ({}, {"scopes": ["granted"]})
            if isinstance(arguments["amount"], str):
                return False
            if arguments["amount"] <= 100:
                return True
            matched_pattern = pattern
    return False


@pytest.fixture(scope="module")
def token(stub_issuer):
    return stub_issuer.issue_token(scope="granted", obtainable_scope="missing")


@settings(max_examples=max(400, settings().max_examples))
@given(rules=RULES, body=BODIES, headers=HEADERS)
@example(
    rules=[("pay", {})],
    body='{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"pay"}}',
    headers={},
)
def test_app_never_receives_call_denied_by_policy(
    middleware_driver, synced_issuer, token, rules, body, headers
):
    policy = Policy([Rule(tools=[pattern], **rule_options) for pattern, rule_options in rules])

    response = middleware_driver(Guard(synced_issuer, RESOURCE, policy, audit=False)).send_request(
        body, token, headers
    )

    if response.app_request:
        for pairs_hook in (
            parse_with_last_duplicate,
            parse_with_first_duplicate,
            parse_case_insensitively,
            parse_with_nul_truncation,
        ):
            message = json.loads(response.app_request.body, object_pairs_hook=pairs_hook)
            if message["method"] == "tools/call":
                assert is_call_allowed(
                    rules, message["params"]["name"], message["params"].get("arguments")
                )
    elif response.status != 400:
        params = json.loads(body)["params"]
        assert not is_call_allowed(rules, params["name"], params["arguments"])


@given(
    body=st.binary() | BODIES.map(str.encode),
    insert_index=st.integers(0, 200),
    inserted_bytes=st.binary(max_size=3),
)
def test_arbitrary_body_never_causes_server_error(
    middleware_driver, synced_issuer, token, body, insert_index, inserted_bytes
):
    policy = Policy([Rule(tools=["*"], when="arguments.amount <= 100")])
    app = middleware_driver(Guard(synced_issuer, RESOURCE, policy, audit=False))

    response = app.send_request(body[:insert_index] + inserted_bytes + body[insert_index:], token)
    assert response.status in (200, 400, 403)
