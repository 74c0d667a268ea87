import fnmatch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from authz.errors import ConfigurationError
from authz.guard import Policy, Rule
from authz.guard.policy.patterns import PatternIndex, has_pattern_overlap
from tests.support.middleware import build_tool_call

RULE_TOML = '[[rules]]\ntools = ["a"]\n'

INVALID_POLICIES = [
    ("", "the file is empty"),
    ("scopes = [", "not valid TOML"),
    (RULE_TOML + "scopes = notes:read", "line 3"),
    ('scope = ["a"]', "unknown key 'scope'. Did you mean 'scopes'?"),
    ('[[rule]]\ntools = ["a"]', "Did you mean 'rules'?"),
    ('[rules]\ntools = ["a"]', "double brackets"),
    ('tools = ["a"]', "'tools' belongs under a [[rules]] line"),
    ('mode = "audti"', "Did you mean 'audit'?"),
    ('scopes = ["a b"]', "without spaces"),
    (RULE_TOML + 'mode = "audit"', "rule 1: 'mode' belongs above the first [[rules]]"),
    (
        RULE_TOML + RULE_TOML + 'group = ["x"]',
        "rule 2: unknown key 'group'. Did you mean 'groups'?",
    ),
    (RULE_TOML + 'groups = "editors"', 'Write: groups = ["editors"]'),
    (RULE_TOML + "groups = []", "'groups' is empty"),
    (RULE_TOML + 'groups = ["editors "]', "surrounding whitespace"),
    (RULE_TOML + 'clients = ["https://*"]', "exact name"),
    (RULE_TOML + "clients = [1]", "list of strings"),
    (RULE_TOML + "groups = { editors = true }", "list of strings"),
    (RULE_TOML + 'groups = [""]', "is empty"),
    (RULE_TOML + 'groups = ["edi\\u200btors"]', "unprintable character"),
    ('rules = ["a"]', "double brackets"),
    ('[[rules]]\nresources = ["notes://a/../b"]', "'..' segment"),
    ('[[rules]]\nmethods = ["acme/(a|b)"]', "Use only * as a wildcard"),
    (RULE_TOML + 'deny = "false"', "true or false"),
    (RULE_TOML + 'deny = true\nwhen = "true"', "'when' cannot be combined with 'deny'"),
    (RULE_TOML + 'deny = true\ngroups = ["guests"]', "'groups' cannot be combined with 'deny'"),
    (RULE_TOML + 'rate = "30/minuet"', "Did you mean 'minute'?"),
    (RULE_TOML + 'rate = "0/minute"', "must be a positive count"),
    (RULE_TOML + "rate = 30", "in quotes"),
    (RULE_TOML + 'when = "argument.a < 1"', "Did you mean 'arguments'?"),
    (RULE_TOML + "when = \"'a' in caller.group\"", "Did you mean 'groups'?"),
    (RULE_TOML + 'when = "arguments.a <"', "not valid CEL"),
    (RULE_TOML + 'when = ""', "not valid CEL"),
    (RULE_TOML + 'when = "1 + 1"', "must evaluate to true or false"),
    (RULE_TOML + 'approval = "users"', "Did you mean 'user'?"),
    (RULE_TOML + 'approval = { groups = "x" }', "Did you mean 'group'?"),
    (RULE_TOML + "approval = true", "'approval' must be"),
    ('[[rules]]\nscopes = ["a"]', "matches nothing"),
    ('[[rules]]\ntools = ["delete_(a|b)"]', "Use only * as a wildcard"),
    ('[[rules]]\ntools = ["delete_.*"]\ndeny = true\n[[rules]]\ntools = ["a, b"]', "rule 2"),
    ('[[rules]]\nresources = ["notes://{id}"]', "Write it as 'notes://*'"),
    ('[[rules]]\nmethods = ["tools/call"]', "defined by MCP"),
    ('[[rules]]\nmethods = ["tasks/*"]\ndeny = true', "would not restrict tasks/cancel"),
]


@pytest.mark.parametrize(("text", "expected_message"), INVALID_POLICIES)
def test_invalid_policy_error_names_file_and_cause(tmp_path, text, expected_message):
    (tmp_path / "policy.toml").write_text(text)

    with pytest.raises(ConfigurationError, match=r"policy\.toml") as exc_info:
        Policy.load(tmp_path / "policy.toml")

    assert expected_message in str(exc_info.value)


def test_policy_file_with_bom_and_crlf_loads(make_guarded_app, stub_issuer, tmp_path):
    text = RULE_TOML + 'approval = { group = "finance" }\n[[rules]]\ntools = ["é*"]\n'
    (tmp_path / "policy.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    app = make_guarded_app(str(tmp_path / "policy.toml"))

    assert app.guard.policy.rules[0].approval.group == "finance"
    assert app.send_request(build_tool_call("été"), stub_issuer.issue_token()).app_request
    assert not app.send_request(build_tool_call("b"), stub_issuer.issue_token()).app_request


def test_policy_replaced_at_runtime_applies_to_next_request(make_guarded_app, stub_issuer):
    app, token = make_guarded_app(Policy([Rule(tools=["a"])])), stub_issuer.issue_token()
    assert app.send_request(build_tool_call("a"), token).app_request

    app.guard.policy = Policy(Rule(tools=[name]) for name in "bc")

    assert not app.send_request(build_tool_call("a"), token).app_request


PATTERNS = st.text("ab*", max_size=5)


@given(st.lists(PATTERNS, unique=True), st.text("ab", max_size=6))
def test_pattern_index_matches_same_patterns_as_fnmatch(patterns, name):
    pattern_index = PatternIndex((pattern, None) for pattern in patterns)
    matched_patterns = [pattern for pattern, _ in pattern_index.find_matches(name)]

    assert sorted(matched_patterns) == sorted(
        pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern)
    )
    assert all(
        has_pattern_overlap(first_pattern, second_pattern)
        for first_pattern in matched_patterns
        for second_pattern in matched_patterns
    )
