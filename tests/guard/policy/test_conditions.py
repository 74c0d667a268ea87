"""A comparison raises an error if the app could coerce one operand to the other's type."""

import json

import pytest

from authz.guard import Caller
from authz.guard.policy.conditions import (
    MAX_ARGUMENT_VALUES,
    Condition,
    ConditionEvaluationError,
    parse_arguments,
)

CALLER = Caller(issuer="i", subject="u", client_id="c", groups=("staff",), claims={"root": 0})

# Each case has a condition and three lists of values for `arguments.a`: values that satisfy the
# condition, values that do not, and values that raise `ConditionEvaluationError`.
CASES = [
    ("arguments.a != true", [False, None], [True], ["true", 1, [True]]),
    ("(arguments.a) != (0)", [1, 0.5], [0, 0.0], ["0", False]),
    ("arguments.a != caller.claims.root", [1], [0], ["0"]),
    ("arguments.a.all(x, x.on != true)", [[{"on": False}]], [[{"on": True}]], [[{"on": "yes"}]]),
    ("!(arguments.a in [0, 1])", [2], [1.0], ["1", True]),
    ("arguments.a in [1, 'all']", [1, "all"], [None], ["1"]),
    ("!('root' in arguments.a)", [["x"], {"x": 1}], [["root"], {"root": 1}], ['["root"]', [1]]),
    ("arguments.a != [0]", [[1], []], [[0]], [["0"], "[0]"]),
    ("arguments.a != {'n': 0}", [{"n": 1}, {}], [{"n": 0}], [{"n": "0"}]),
    ("arguments.a != null", [1, "x"], [None], ["null"]),
    ("!has(arguments.a.force)", [{}], [{"force": 1}], ['{"force": 1}']),
    ("arguments.a.all(key, key == 'x')", [{"x": 1}], [{"y": 1}], [{"x\0y": 1}]),
    ("type(arguments.a) == string", ["x"], [1], []),
    ("type(arguments.a) in [int, double] && arguments.a != 0", [1], ["0", 0], []),
    ("arguments.a in caller.groups && arguments.a != '_==_'", ["staff"], ["x"], []),
]


@pytest.mark.parametrize(("source", "true_values", "false_values", "error_values"), CASES)
def test_condition_is_satisfied_only_by_value_of_compared_type(
    source, true_values, false_values, error_values
):
    def is_satisfied(value):
        return Condition(source).is_satisfied(CALLER, "tool", {"a": value})

    assert all(map(is_satisfied, true_values))
    assert not any(map(is_satisfied, false_values))
    for value in error_values:
        with pytest.raises(ConditionEvaluationError):
            is_satisfied(value)


@pytest.mark.parametrize("item", [0, [], {}, "", "\\", '",[{\\"'])
def test_argument_value_count_is_exact_regardless_of_string_content(item):
    arguments_at_limit = {"list": [item] * (MAX_ARGUMENT_VALUES - 3), "one": {"more": item}}

    assert (
        parse_arguments(json.dumps(arguments_at_limit).replace("[]", "[ ]").encode())
        == arguments_at_limit
    )
    with pytest.raises(ConditionEvaluationError, match="more than 100,000 values"):
        parse_arguments(json.dumps(arguments_at_limit | {"extra": item}).encode())
