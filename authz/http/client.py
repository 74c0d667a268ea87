"""TLS contexts and HTTP clients for URLs that the operator configured.

Untrusted URLs must be fetched with `authz.http.ssrf` instead.
"""

import ssl
from pathlib import Path
from typing import TYPE_CHECKING

from authz.errors import ConfigurationError

if TYPE_CHECKING:
    import httpx2

USER_AGENT = "authz-mcp"


def create_tls_context(ca_file: Path | str | None) -> ssl.SSLContext:
    """Create a context that trusts the system's root certificates and those in `ca_file`.

    Raise `ConfigurationError` if `ca_file` cannot be loaded.
    """
    context = ssl.create_default_context()
    if ca_file is not None:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise ConfigurationError(
                f"ca_file: cannot load PEM certificates from {ca_file}."
            ) from error
    return context


def create_http_client(ca_file: Path | str | None = None, *, timeout: float = 5) -> httpx2.Client:
    """Create a client that does not follow redirects and ignores proxy environment variables."""
    import httpx2  # httpx2 is slow to import, and most guards never call this function.

    return httpx2.Client(
        verify=create_tls_context(ca_file),
        timeout=timeout,
        trust_env=False,
        headers={"User-Agent": USER_AGENT},
    )
