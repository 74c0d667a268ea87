"""Filters the request and response headers that the gateway forwards."""

import re
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import quote

from authz.errors import ConfigurationError
from authz.gateway.errors import (
    build_unknown_session_error,
)
from authz.gateway.sessions import SESSION_HEADER, IdSigner
from authz.guard.identity import Caller
from authz.guard.mcp.errors import Headers

IDENTITY_HEADER_PREFIX = "x-authz-"

_HOP_BY_HOP_HEADERS = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authenticate"}
    | {b"proxy-authorization", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
)
_FRAMING_HEADERS = _HOP_BY_HOP_HEADERS | {
    b"host",
    b"via",
    b"content-length",
    b"content-encoding",
    b"expect",
}
_BLOCKED_REQUEST_HEADERS = _FRAMING_HEADERS | {
    b"authorization",
    b"dpop",
    b"cookie",
    b"accept-encoding",
}

# Request headers use an allowlist. A denylist could not cover every header, in every case and
# separator variant, that some framework interprets as an identity, a method or a path.
_ALLOWED_REQUEST_HEADERS = frozenset(
    {b"accept", b"accept-language", b"content-type", b"user-agent", b"last-event-id"}
    | {b"traceparent", b"tracestate", b"baggage", b"x-request-id"}
    | {b"mcp-protocol-version", b"mcp-method", b"mcp-name"}
)
_MCP_HEADER_PATTERN = re.compile(rb"mcp-[a-z0-9-]+|mcp-param-.+")

# Response headers that would apply to the gateway's origin, or send the client to another
# authorization server or URL.
_BLOCKED_RESPONSE_HEADERS = _HOP_BY_HOP_HEADERS | {
    *(b"date", b"server", b"alt-svc", b"strict-transport-security"),
    *(b"set-cookie", b"www-authenticate", b"location"),
}
_UNESCAPED_CHARACTERS = "".join(char for char in map(chr, range(0x21, 0x7F)) if char != "%")


class HeaderFilter:
    """Filters headers in both directions, and binds session IDs to their caller.

    `pass_headers` extends the request allowlist. `token`, if given, is sent to the upstream in
    `token_header`. The constructor raises `ConfigurationError` if `pass_headers`, `token_header` or
    `token` is invalid.
    """

    def __init__(
        self,
        session_signer: IdSigner,
        pass_headers: Sequence[str],
        token_header: str | None,
        token: str | None,
        *,
        sends_identity: bool = True,
    ) -> None:
        self._sends_identity = sends_identity
        self._session_signer = session_signer
        allowed_headers = _ALLOWED_REQUEST_HEADERS | {
            _parse_header_name("pass_headers", name, _BLOCKED_REQUEST_HEADERS)
            for name in pass_headers
        }
        self._allowed_names = {raw_name: raw_name.decode() for raw_name in allowed_headers}
        # RFC 9110 §7.6.3 and §12.5.3. The guard may need to parse the response body.
        self._static_headers = {"via": "1.1 authz", "accept-encoding": "identity"}
        header_name = _parse_header_name(
            "upstream_token_header",
            "Authorization" if token_header is None else token_header,
            _FRAMING_HEADERS,
        ).decode()
        if token is not None:
            if not (token.isascii() and token.isprintable()):
                raise ConfigurationError("The upstream token must be one line of ASCII text.")
            needs_scheme = header_name == "authorization" and " " not in token
            self._static_headers[header_name] = f"Bearer {token}" if needs_scheme else token

    def filter_request_headers(self, raw_headers: Headers, caller: Caller) -> dict[str, str]:
        """Return the allowed headers, with the identity of `caller` and the upstream token added.

        Raise `GuardError` if the session ID was not issued to `caller`.
        """
        headers: dict[str, str] = {}
        for raw_name, raw_value in raw_headers:
            name = self._allowed_names.get(raw_name)
            if name is None and raw_name[:4] == b"mcp-" and _MCP_HEADER_PATTERN.fullmatch(raw_name):
                name = raw_name.decode()
            if name is not None:
                value = raw_value.decode("utf-8", "replace")
                # Join repeated headers as the guard does, so that the guard and the upstream read
                # the same value.
                headers[name] = f"{headers[name]},{value}" if name in headers else value
        if (signed_id := headers.get("mcp-session-id")) is not None:
            if (session_id := self._session_signer.verify_id(signed_id.encode(), caller)) is None:
                raise build_unknown_session_error()
            headers["mcp-session-id"] = session_id.decode()
        if self._sends_identity:
            actor = actors[0].get("sub") if (actors := caller.actors) else None
            headers |= _build_identity_headers(
                caller.issuer,
                caller.subject,
                caller.client_id,
                caller.username,
                actor,
                caller.scopes,
                caller.groups,
            )
        headers |= self._static_headers
        return headers

    def filter_response_headers(self, upstream_headers: Headers, caller: Caller) -> Headers:
        """Return the headers to send to the client, with the session ID signed for `caller`.

        The names in `upstream_headers` must be in lower case.
        """
        headers: Headers = []
        connection_options: list[bytes] = []
        for name, value in upstream_headers:
            if name in _BLOCKED_RESPONSE_HEADERS:
                if name == b"connection" and value != b"keep-alive":
                    connection_options += value.lower().replace(b",", b" ").split()
            elif name == SESSION_HEADER:
                headers.append((name, self._session_signer.sign_id(value, caller)))
            elif not name.startswith(b"access-control-"):
                headers.append((name, value))
        if connection_options:
            return [header for header in headers if header[0] not in connection_options]
        return headers


@lru_cache(maxsize=4096)
def _build_identity_headers(
    issuer: str,
    subject: str,
    client_id: str,
    username: str | None,
    actor: str | None,
    scopes: tuple[str, ...],
    groups: tuple[str, ...],
) -> dict[str, str]:
    values = {
        "issuer": [issuer],
        "subject": [subject],
        "client-id": [client_id],
        "username": [username] if username else [],
        "actor": [actor] if actor else [],
        "scopes": list(scopes),
        "groups": list(groups),
    }
    return {
        IDENTITY_HEADER_PREFIX + name: " ".join(
            quote(item, safe=_UNESCAPED_CHARACTERS) for item in items
        )
        for name, items in values.items()
        if items
    }


def _parse_header_name(setting_name: str, name: str, reserved_headers: frozenset[bytes]) -> bytes:
    """Return `name` as lowercase bytes.

    Raise `ConfigurationError`, naming `setting_name`, if `name` is invalid or reserved.
    """
    normalized_name = name.lower()
    if not re.fullmatch(r"[a-z0-9-]+", normalized_name):
        raise ConfigurationError(
            f"{setting_name}: {name!r} must be a header name of letters, digits and '-'."
        )
    if normalized_name.encode() in reserved_headers or normalized_name.startswith(
        (IDENTITY_HEADER_PREFIX, "mcp-")
    ):
        raise ConfigurationError(
            f"{setting_name}: {name!r} is reserved by the gateway. Use another header."
        )
    return normalized_name.encode()
