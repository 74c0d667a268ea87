"""Reads secrets from environment variables."""

import os
from collections.abc import Mapping
from pathlib import Path

from authz.common.files import read_text
from authz.errors import ConfigurationError


def read_environment_secret(name: str, environ: Mapping[str, str] = os.environ) -> str | None:
    """Return the variable `name`, or the content of the file at the path in `<name>_FILE`.

    Whitespace is stripped, and None is returned for an unset or empty secret. Raise
    `ConfigurationError` if both variables are set or the file is unreadable.
    """
    value, file_path = environ.get(name), environ.get(f"{name}_FILE")
    if value and file_path:
        raise ConfigurationError(f"Set {name} or {name}_FILE, not both.")
    return (read_text(Path(file_path)) if file_path else value or "").strip() or None
