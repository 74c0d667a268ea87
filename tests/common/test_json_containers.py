"""The limits on the keys and items of one level of JSON."""

import json

import msgspec
import pytest

from authz.common import json_containers
from authz.common.json_containers import (
    MAX_OBJECT_KEYS,
    JsonSizeError,
    decode_array,
    decode_object,
)


def build_object(key_count):
    return json.dumps(dict.fromkeys(range(key_count), 0)).encode()


def test_object_is_limited_by_its_own_keys():
    members = decode_object(build_object(MAX_OBJECT_KEYS))

    assert msgspec.json.encode(members) == build_object(MAX_OBJECT_KEYS).replace(b" ", b"")
    assert decode_object(b'{"a":%b}' % build_object(MAX_OBJECT_KEYS + 1)).keys() == {"a"}
    with pytest.raises(JsonSizeError):
        decode_object(build_object(MAX_OBJECT_KEYS + 1))


@pytest.mark.parametrize("item", [b"0", b"{}", b'{"text":",,,,,","values":[1,2,3,4,5]}'])
@pytest.mark.parametrize("max_items", [0, 1, 4])
def test_array_is_limited_by_its_own_items(item, max_items):
    assert len(decode_array(b"[%b]" % b",".join([item] * max_items), max_items)) == max_items
    with pytest.raises(JsonSizeError):
        decode_array(b"[%b]" % b",".join([item] * (max_items + 1)), max_items)


def test_array_with_many_commas_is_counted_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(json_containers, "MAX_UNCOUNTED_COMMAS", 2)
    array_json = b'[{"text":",,,,,"},{},{},{}]'
    assert len(decode_array(array_json, 4)) == 4
    monkeypatch.setattr(json_containers, "_decode_array", pytest.fail)

    for text in array_json, b"[0,0,0,0]":
        with pytest.raises(JsonSizeError):
            decode_array(text, 3)


def test_large_value_of_another_type_is_not_a_size_error(monkeypatch):
    monkeypatch.setattr(json_containers, "MAX_UNCOUNTED_COMMAS", 2)

    with pytest.raises(msgspec.ValidationError):
        decode_array(b'",,,,,,,,,,,,"', 2)
