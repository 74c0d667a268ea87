"""The settings of an HTTP egress proxy, for networks that block direct outbound connections."""

import base64
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit


@dataclass(frozen=True, slots=True)
class EgressProxy:
    host: str
    port: int
    # The value of the Proxy-Authorization header.
    authorization: str | None = field(default=None, repr=False)

    @classmethod
    def from_url(cls, url: str) -> EgressProxy:
        """Parse `http://[user:password@]host[:port]`. Raise `ValueError` if `url` is invalid."""
        try:
            url_parts = urlsplit(url.strip())
            port = url_parts.port or 80
        except ValueError:
            url_parts = None
        if (
            not url_parts
            or url_parts.scheme != "http"
            or not url_parts.hostname
            or url_parts.path.strip("/")
        ):
            raise ValueError(
                "must have the form http://host:port or http://user:password@host:port"
            )
        if url_parts.username is None:
            return cls(url_parts.hostname, port)
        credentials = unquote(f"{url_parts.username}:{url_parts.password or ''}").encode()
        return cls(url_parts.hostname, port, f"Basic {base64.b64encode(credentials).decode()}")
