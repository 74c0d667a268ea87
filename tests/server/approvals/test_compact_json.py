import json

from hypothesis import given
from hypothesis import strategies as st

from authz.protocol.approval import minify_json

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3)
    ),
    max_leaves=8,
)


@given(JSON_VALUES)
def test_minify_json_normalizes_formatting_and_preserves_value(value):
    default_json = json.dumps(value, ensure_ascii=False).encode()
    reformatted_json = json.dumps(value, indent=1, sort_keys=True).encode()

    assert json.dumps(json.loads(minify_json(default_json))) == json.dumps(value)
    assert minify_json(default_json, sort_keys=True) == minify_json(reformatted_json)
