"""Strict parsing of requests to the OAuth endpoints."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote_plus
from wsgiref.types import WSGIEnvironment

from authlib.oauth2.rfc6749 import OAuth2Payload, OAuth2Request

from authz.protocol.dpop import DpopProof
from authz.server.audit import Actor
from authz.server.clients.client import Client
from authz.server.oauth.authlib_shortcuts import INITIAL_REQUEST_ATTRIBUTES
from authz.server.oauth.parameter_names import SINGLE_VALUED_PARAMETERS
from authz.server.store.tables.users import User
from authz.server.wsgi.errors import build_invalid_request_error

MAX_PARAMETERS = 100

# The decoded values of these parameters are cached: they are not secret, rarely vary between
# requests, and contain percent-encoding, which is slow to decode.
_CACHED_PARAMETERS = frozenset({"client_id", "grant_type", "redirect_uri", "resource", "scope"})


class RequestParameters(OAuth2Payload):
    """Query string or form parameters. An empty value counts as omitted (RFC 6749 §3.1)."""

    # A slot replaces Authlib's property, which would be called dozens of times per request.
    __slots__ = ("data",)
    data: dict[str, str]

    def __init__(self, encoded_parameters: str) -> None:
        data: dict[str, str] = {}
        self.data = data
        self._repeated_values: dict[str, list[str]] = {}
        pairs = encoded_parameters.split("&", MAX_PARAMETERS)
        if len(pairs) > MAX_PARAMETERS:
            raise build_invalid_request_error(
                "too_many_parameters", f"The request has more than {MAX_PARAMETERS} parameters."
            )
        is_plain_ascii = encoded_parameters.isascii() and "\0" not in encoded_parameters
        for pair in pairs:
            name, _, value = pair.partition("=")
            if not value:
                continue
            if name in _CACHED_PARAMETERS and len(value) < 512:
                value = _decode_component_cached(value)
            elif "%" in pair or "+" in pair or not is_plain_ascii:
                name, value = _decode_component(name), _decode_component(value)
            if name in data:
                self._repeated_values.setdefault(name, [data[name]]).append(value)
            data[name] = value

    def get_values(self, name: str) -> list[str]:
        return self._repeated_values.get(name) or ([self.data[name]] if name in self.data else [])

    @property
    def duplicate_names(self) -> set[str]:
        return self._repeated_values.keys() & SINGLE_VALUED_PARAMETERS

    @property
    def datalist(self) -> Mapping[str, list[str]]:
        return {name: self.get_values(name) for name in self.data}

    def reject_duplicates(self, *names: str) -> None:
        """Raise `OAuthRequestError` if one of `names` (default: any known name) is repeated."""
        for name in self.duplicate_names if self._repeated_values else ():
            if name in names or not names:
                error_description = f"'{name[:40]}' was sent more than once."
                raise build_invalid_request_error("repeated_parameter", error_description)


def _decode_component(text: str) -> str:
    try:
        # WSGI decodes the raw bytes as Latin-1.
        decoded_text = text if text.isascii() else text.encode("latin-1").decode()
        # Most URLs have only these escapes, and `unquote_plus` is slow.
        decoded_text = decoded_text.replace("%3A", ":").replace("%2F", "/")
        if "%" in decoded_text or "+" in decoded_text:
            decoded_text = unquote_plus(decoded_text, errors="strict")
    except UnicodeError:
        raise build_invalid_request_error("bad_encoding", "A parameter is not UTF-8.") from None
    if "\0" in decoded_text:
        raise build_invalid_request_error("bad_encoding", "A parameter has a NUL character.")
    return decoded_text


_decode_component_cached = lru_cache(maxsize=1024)(_decode_component)


class OAuthRequest(OAuth2Request[Client, User]):
    __slots__ = ("args", "form")
    args: Mapping[str, str]
    form: Mapping[str, str]
    payload: RequestParameters
    client: Client
    # Set by DpopService.verify_request_proof if the request has a valid DPoP header.
    dpop_proof: DpopProof | None = None

    def __init__(
        self,
        uri: str,
        parameters: RequestParameters,
        *,
        method: str = "POST",
        headers: dict[str, Any] | None = None,
        ip_address: str | None = None,
    ) -> None:
        """Create a request for the endpoint `uri`, which must come from the settings."""
        self.__dict__.update(INITIAL_REQUEST_ATTRIBUTES)
        self.method, self.uri, self.headers = method, uri, headers or {}
        self.payload = parameters
        self.form = self.args = parameters.data
        self.ip_address = ip_address

    @classmethod
    def from_form(cls, uri: str, environ: WSGIEnvironment, body: bytes) -> OAuthRequest:
        """Parse a form-encoded `body`. Ignore the query string, which may be written to logs."""
        media_type = environ.get("CONTENT_TYPE", "").partition(";")[0].strip().lower()
        if media_type != "application/x-www-form-urlencoded":
            raise build_invalid_request_error(
                "not_a_form", "Send the parameters as application/x-www-form-urlencoded."
            )
        parameters = RequestParameters(body.decode("latin-1"))
        parameters.reject_duplicates()
        headers = {
            "Authorization": environ.get("HTTP_AUTHORIZATION"),
            "DPoP": environ.get("HTTP_DPOP"),
            "User-Agent": environ.get("HTTP_USER_AGENT"),
            "X-Forwarded-For": environ.get("HTTP_X_FORWARDED_FOR"),
        }
        return cls(uri, parameters, headers=headers, ip_address=environ.get("REMOTE_ADDR"))

    @property
    def actor(self) -> Actor:
        return Actor(f"client:{self.client.id}", self.ip_address)

    @property
    def dpop_jkt(self) -> str | None:
        """The JWK thumbprint of the key that signed the request's DPoP proof, if any."""
        return self.dpop_proof.dpop_jkt if self.dpop_proof else None

    @property
    def has_client_credentials(self) -> bool:
        has_basic_credentials = (
            (self.headers.get("Authorization") or "").lower().startswith("basic ")
        )
        return (
            has_basic_credentials or "client_secret" in self.form or "client_assertion" in self.form
        )

    def require_parameter(self, name: str) -> str:
        if (value := self.form.get(name)) is None:
            raise build_invalid_request_error("missing_parameter", f"'{name}' is missing.")
        return value
