"""Validation of scope names."""

import re

# RFC 6749 §3.3. These characters are also safe inside a quoted challenge parameter.
_SCOPE_PATTERN = re.compile(r"[\x21\x23-\x5b\x5d-\x7e]{1,128}")


def validate_scope_name(name: str) -> str:
    """Return `name` if it is a valid scope name, or raise `ValueError` with the reason."""
    if not _SCOPE_PATTERN.fullmatch(name):
        raise ValueError("must be 1 to 128 ASCII characters, without spaces, quotes or backslashes")
    return name
