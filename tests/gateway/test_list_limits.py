"""The limits on the lists that the gateway decodes."""

import msgspec
import pytest

from authz.gateway.list_limits import MAX_LIST_COMMAS, MAX_LIST_ITEMS, ListDecoder


def build_array(item_count):
    return b"[%b]" % b",".join([b"0"] * item_count)


@pytest.mark.parametrize(
    ("page", "max_bytes"),
    [
        (build_array(MAX_LIST_ITEMS // 2), 1 << 30),
        (b"[%b]" % build_array(MAX_LIST_COMMAS // 2), 1 << 30),
        (b'["text"]', 16),
    ],
    ids=["items", "nested-values", "bytes"],
)
def test_limit_applies_to_the_sum_of_the_pages(page, max_bytes):
    decoder = ListDecoder(max_bytes)
    assert decoder.decode_page(page)
    assert decoder.decode_page(page)

    with pytest.raises(msgspec.DecodeError, match="the list exceeds"):
        decoder.decode_page(page)
