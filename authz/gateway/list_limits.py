"""The limits on a list that the gateway decodes, such as a server's tools."""

from contextlib import suppress

import msgspec
from msgspec import Raw

from authz.common.json_containers import JsonSizeError, decode_array

MAX_LIST_PAGES = 1000
MAX_LIST_BYTES = 32 << 20
MAX_LIST_ITEMS = 100_000
# A decoded value needs up to 30 times the memory of its text. Commas approximate their number.
MAX_LIST_COMMAS = 1_000_000


class ListDecoder:
    """Decodes the pages of one list, which together have at most `max_bytes`."""

    def __init__(self, max_bytes: int = MAX_LIST_BYTES) -> None:
        self._max_bytes = max_bytes
        self._byte_count = self._comma_count = self._item_count = 0

    def decode_page(self, items_json: bytes | Raw) -> list[Raw]:
        """Raise `msgspec.DecodeError` if `items_json` is not an array, or exceeds a limit."""
        self._byte_count += len(items_json)
        self._comma_count += bytes(items_json).count(b",")
        if self._byte_count <= self._max_bytes and self._comma_count <= MAX_LIST_COMMAS:
            with suppress(JsonSizeError):
                items = decode_array(items_json, MAX_LIST_ITEMS - self._item_count)
                self._item_count += len(items)
                return items
        raise msgspec.DecodeError(
            f"the list exceeds {self._max_bytes >> 20} MiB, {MAX_LIST_ITEMS:,} items or "
            f"{MAX_LIST_COMMAS:,} values"
        )
