"""Decodes one level of an untrusted JSON object or array, with a limit on its number of values.

An undecoded value needs up to 30 times the memory of the shortest text that it can have. The limits
ignore nested values, which stay undecoded.
"""

import itertools
from abc import ABC
from collections.abc import Callable

import msgspec
from msgspec import Raw

MAX_OBJECT_KEYS = 10_000
# A text of this size cannot exceed MAX_OBJECT_KEYS, because the shortest member is `"":0,`.
MAX_UNCOUNTED_BYTES = 5 * MAX_OBJECT_KEYS
# An array with this many commas decodes to at most 56 MB, so it is counted afterwards.
MAX_UNCOUNTED_COMMAS = 1_000_000

_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_array = msgspec.json.Decoder(list[Raw]).decode


class JsonSizeError(msgspec.DecodeError):
    """An object or an array has too many values."""


class CountedKey(ABC):  # noqa: B024
    """A key type that `decode_with_key_limit` counts. The decoded key is a `str`."""


CountedKey.register(str)
_CountedObject = dict[CountedKey, Raw]


def decode_object(object_json: bytes | Raw) -> dict[str, Raw]:
    """Raise `msgspec.DecodeError` unless `object_json` is an object within MAX_OBJECT_KEYS."""
    if len(object_json) <= MAX_UNCOUNTED_BYTES:
        return _decode_object(object_json)
    return decode_with_key_limit(object_json, _CountedObject)  # type: ignore[arg-type]


def decode_with_key_limit[T](text: bytes | Raw, target_type: type[T]) -> T:
    """Raise `JsonSizeError` if `text` has over MAX_OBJECT_KEYS keys of type `CountedKey`."""
    count_key = _create_counter(MAX_OBJECT_KEYS)

    def convert_key(_: type, key: str) -> str:
        count_key()
        return key

    try:
        return msgspec.json.decode(text, type=target_type, dec_hook=convert_key)
    except OverflowError:
        raise JsonSizeError(f"an object exceeds {MAX_OBJECT_KEYS:,} keys") from None


def decode_array(array_json: bytes | Raw, max_items: int) -> list[Raw]:
    """Raise `msgspec.DecodeError` unless `array_json` is an array of at most `max_items` items.

    `array_json` must not start with whitespace, which holds for a decoded `Raw`.
    Only objects can be counted without being decoded. An array with another item therefore raises
    `JsonSizeError` if it has over MAX_UNCOUNTED_COMMAS commas, including nested ones.
    """
    is_large = len(array_json) > MAX_UNCOUNTED_COMMAS and memoryview(array_json)[0] == ord("[")
    if (
        not is_large
        or bytes(array_json).count(b",") <= MAX_UNCOUNTED_COMMAS
        or _is_object_count_within_limit(array_json, max_items)
    ) and len(items := _decode_array(array_json)) <= max_items:
        return items
    raise JsonSizeError(f"the list exceeds {max_items:,} items")


def _is_object_count_within_limit(array_json: bytes | Raw, max_items: int) -> bool:
    count_item = _create_counter(max_items)

    class CountedItem(msgspec.Struct, gc=False):
        def __post_init__(self) -> None:
            count_item()

    try:
        msgspec.json.decode(array_json, type=list[CountedItem])
    except OverflowError, msgspec.ValidationError:
        return False
    return True


def _create_counter(max_count: int) -> Callable[[], None]:
    """Return a function that raises `OverflowError` after `max_count` calls.

    msgspec would convert a `JsonSizeError` from a hook to a `ValidationError`.
    """
    counter = itertools.count(1)

    def increment_count() -> None:
        if next(counter) > max_count:
            raise OverflowError

    return increment_count
