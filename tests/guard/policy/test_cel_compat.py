"""The strict operators depend on the serialization format of cel-expr-python.

A failure here after an upgrade means that authz/guard/policy/cel_compat.py must be adapted.
"""

import pytest
from cel_expr_python import cel

from authz.guard.policy.cel_compat import compile_strict_program, declare_strict_functions


@pytest.fixture(scope="module")
def environment():
    return cel.NewEnv(variables={"value": cel.Type.DYN}, functions=declare_strict_functions(cel))


@pytest.mark.parametrize(
    ("source", "standard_result"),
    [
        ("value == 1", False),
        ("value != 1", True),
        ("value in [1]", False),
        ("[value].all(item, item != 1)", True),
        ("type(value) == string && value != 1", True),
        # Expression IDs above 127 need a multi-byte varint.
        pytest.param(f"size({[0] * 200}) > 0 && value != 1", True, id="multi-byte-ids"),
    ],
)
def test_type_mismatch_is_error_only_with_strict_operators(environment, source, standard_result):
    variables = {"value": "1"}
    standard_program = environment.compile(source)
    strict_program = compile_strict_program(environment, source)

    assert standard_program.eval(data=variables).value() is standard_result
    assert strict_program.eval(data=variables).type().name() == "ERROR"


@pytest.mark.parametrize(
    "source",
    [
        "value == 1",
        "value != 2",
        "value in [1]",
        "type(value) == int",
        "type(value) != string",
        "type(value) in [int, double]",
        pytest.param(f"size({[0] * 200}) > 0 && type(value) == int", id="multi-byte-ids"),
    ],
)
def test_comparison_of_matching_types_is_true(environment, source):
    assert compile_strict_program(environment, source).eval(data={"value": 1}).value() is True


@pytest.mark.parametrize("operator_name", ["_==_", "_!=_", "@in"])
def test_operator_name_in_string_literal_is_not_replaced(environment, operator_name):
    assert compile_strict_program(environment, f"'{operator_name}'").eval().value() == operator_name
