"""The server settings in authz.toml, with one module per group of related sections."""

from authz.server.settings.loading import load_settings
from authz.server.settings.model import Settings

__all__ = ["Settings", "load_settings"]
