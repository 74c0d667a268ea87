"""Checks of SCIM JSON, and repair of the deviations that scim2-models rejects."""

from collections.abc import Callable
from typing import Any, TypeGuard
from unicodedata import normalize

from scim2_models import (
    InvalidFilterException,
    InvalidPathException,
    InvalidSyntaxException,
    Path,
    PayloadTooLargeException,
    SCIMException,
    ScimFilter,
)

# The longest value of an indexed attribute. OpenID Connect sets the same limit for `sub`.
MAX_KEY_LENGTH = 255
# The longest filter or PATCH path.
MAX_EXPRESSION_LENGTH = 4096
# The keys of one object, the names that select attributes, and the operations of one PATCH request
# other than those on members. The library's time for each grows with the size of the resources.
MAX_ITEM_COUNT = 100
# A decoded value takes up to 200 bytes, although its text can have only two.
MAX_JSON_VALUE_COUNT = 600_000


def is_valid_key(value: object) -> TypeGuard[str]:
    """Return whether `value` can be stored in an indexed column of both databases."""
    return (
        isinstance(value, str)
        and 0 < len(value) <= MAX_KEY_LENGTH
        and not any(char < " " or "\ud800" <= char <= "\udfff" for char in value)
    )


def normalize_key(value: str) -> str:
    """Return the form in which scim2-models compares a case-insensitive `value`."""
    return normalize("NFC", normalize("NFC", value).lower())


def find_key(payload: object, name: str) -> str | None:
    """Return the key of `payload` for the lower-case `name`, or None (RFC 7643 §2.1)."""
    keys = payload if isinstance(payload, dict) else ()
    return next((key for key in keys if key.lower() == name), None)


def get_value(payload: Any, name: str) -> Any:
    key = find_key(payload, name)
    return None if key is None else payload[key]


def check_value_count(body: bytes) -> None:
    """Reject `body` before it is decoded. The count includes the punctuation in strings."""
    if sum(map(body.count, b"{[,")) > MAX_JSON_VALUE_COUNT:
        raise PayloadTooLargeException(
            detail=f"The request body has more than {MAX_JSON_VALUE_COUNT} JSON values."
        )


def check_item_count(count: int, description: str) -> None:
    if count > MAX_ITEM_COUNT:
        raise PayloadTooLargeException(
            detail=f"The request has {count} {description}, but the limit is {MAX_ITEM_COUNT}."
        )


def check_keys(value: object) -> None:
    """Check the keys of each object in `value`. The library parses some of them as paths."""
    if isinstance(value, dict):
        check_item_count(len(value), "keys in one object")
        names = set()
        for key in value:
            if len(key) > MAX_EXPRESSION_LENGTH:
                raise InvalidPathException(
                    detail=f"The key {key[:100]!r} exceeds {MAX_EXPRESSION_LENGTH} characters."
                )
            # `find_key` would read the first value, and the library the last.
            if key.lower() in names:
                raise InvalidSyntaxException(
                    detail=f"The key {key[:100]!r} differs from another key only in case."
                )
            names.add(key.lower())
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        check_keys(item)


def check_expressions(payload: object) -> None:
    """Check the filter, attribute names and paths of `payload`. The library names no field."""
    _check_expression("filter", get_value(payload, "filter"), ScimFilter, InvalidFilterException)
    for key in "attributes", "excludedAttributes":
        check_item_count(str(get_value(payload, key.lower())).count(",") + 1, f"names in {key}")
    operations = get_value(payload, "operations")
    for index, operation in enumerate(operations if isinstance(operations, list) else ()):
        path = get_value(operation, "path")
        _check_expression(f"Operations[{index}].path", path, Path, InvalidPathException)


def _check_expression(
    name: str, text: object, parse: Callable[[str], object], error_type: type[SCIMException]
) -> None:
    if not isinstance(text, str):
        return
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise error_type(detail=f"{name} exceeds {MAX_EXPRESSION_LENGTH} characters.")
    try:
        parse(text)
    except SCIMException as error:
        raise error_type(detail=f"{name} is {text[:200]!r}: {error}.") from None


def expand_manager(payload: object) -> None:
    """Convert each `manager` that is only an ID, as Entra sends it, to a complex attribute."""
    if isinstance(payload, dict):
        is_manager_operation = _is_manager(get_value(payload, "path"))
        for key, value in payload.items():
            is_manager = _is_manager(key) or (is_manager_operation and key.lower() == "value")
            if is_manager and isinstance(value, str):
                payload[key] = {"value": value}
            else:
                expand_manager(value)
    elif isinstance(payload, list):
        for item in payload:
            expand_manager(item)


def _is_manager(path: object) -> bool:
    return isinstance(path, str) and path.rpartition(":")[2].lower() == "manager"
