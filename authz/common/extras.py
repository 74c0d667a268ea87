"""Imports of optional dependencies."""

import importlib
from types import ModuleType

from authz.errors import ConfigurationError


def import_extra(module: str, *, extra: str, feature: str) -> ModuleType:
    """Import `module`, which `feature` needs. Raise `ConfigurationError` if `extra` is missing."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigurationError(
            f"{feature} needs the '{extra}' extra. Install authz again with it, "
            f"as in: pip install '.[{extra}]'"
        ) from error
