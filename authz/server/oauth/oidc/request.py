"""The login requirements of an authorization request (OpenID Connect Core §3.1.2.1)."""

import re

import msgspec
from authlib.oidc.core.grants.util import get_prompt_values

from authz.protocol import jwt
from authz.server.keys.ring import KeyRing
from authz.server.oauth.endpoints.authorization import (
    AuthorizationRequest,
    AuthorizationRequestError,
    AuthorizationRequestParser,
)
from authz.server.oauth.oidc.id_tokens import ID_TOKEN_TYPE, OIDC_SCOPES
from authz.server.settings import Settings
from authz.server.wsgi.errors import OAuthRequestError, build_invalid_request_error

MAX_NONCE_LENGTH = 1024


class OidcRequest(msgspec.Struct, frozen=True):
    """An authorization request with its OpenID Connect parameters.

    `prompt` and `max_age` apply even without the `openid` scope, because RFC 9470 uses them in
    plain OAuth.
    """

    authorization_request: AuthorizationRequest
    # The requested scopes among openid, profile and email. Empty unless openid was requested.
    oidc_scopes: tuple[str, ...]
    nonce: str | None
    prompts: frozenset[str]
    # The maximum age of the login, in seconds.
    max_age: int | None
    # The subject of id_token_hint.
    expected_subject: str | None

    @property
    def is_silent(self) -> bool:
        return "none" in self.prompts

    def build_login_required_error(self) -> AuthorizationRequestError:
        error_description = (
            "The expected user is not signed in, or did not sign in recently enough."
        )
        return self.authorization_request.redirect_target.build_error(
            OAuthRequestError("login_required", "login_required", error_description)
        )

    def build_consent_required_error(self) -> AuthorizationRequestError:
        error_description = "The user's consent is required, but the application sent prompt=none."
        error = OAuthRequestError("consent_required", "consent_required", error_description)
        return self.authorization_request.redirect_target.build_error(error)


class OidcRequestParser:
    def __init__(
        self,
        settings: Settings,
        key_ring: KeyRing,
        authorization_parser: AuthorizationRequestParser,
    ) -> None:
        self._settings = settings
        self._key_ring = key_ring
        self._authorization_parser = authorization_parser

    def parse_request(self, query: str, ip_address: str | None) -> OidcRequest:
        """Run all checks that are independent of the user, or raise `AuthorizationRequestError`."""
        authorization = self._authorization_parser.parse_request(query, ip_address)
        form = authorization.request.form
        prompts = get_prompt_values(authorization.request)
        oidc_scopes = self._resolve_oidc_scopes(authorization)
        max_age_parameter = form.get("max_age")
        nonce = form.get("nonce") if oidc_scopes else None
        try:
            if "none" in prompts and len(prompts) > 1:
                raise build_invalid_request_error(
                    "bad_prompt", "prompt=none cannot be combined with another value."
                )
            if max_age_parameter is not None and not re.fullmatch(
                r"[0-9]{1,15}", max_age_parameter
            ):
                raise build_invalid_request_error(
                    "bad_max_age", "max_age must be an integer number of seconds."
                )
            if nonce and len(nonce) > MAX_NONCE_LENGTH:
                raise build_invalid_request_error(
                    "too_long", f"'nonce' exceeds {MAX_NONCE_LENGTH} characters."
                )
            expected_subject = self._get_hinted_subject(authorization) if oidc_scopes else None
        except OAuthRequestError as error:
            raise authorization.redirect_target.build_error(error) from None
        # A browser has only one session, so selecting an account means logging in again.
        force_reauth = "login" in prompts or "select_account" in prompts
        max_age = (
            0 if force_reauth else None if max_age_parameter is None else int(max_age_parameter)
        )
        return OidcRequest(
            authorization, oidc_scopes, nonce, frozenset(prompts), max_age, expected_subject
        )

    def _resolve_oidc_scopes(self, authorization: AuthorizationRequest) -> tuple[str, ...]:
        requested_scopes = (authorization.request.payload.scope or "").split()
        # If client_id is a resource's URL, the ID token would have that MCP server's audience,
        # and a lenient verifier could accept it as an access token.
        if "openid" not in requested_scopes or self._settings.find_resource(
            authorization.client.id
        ):
            return ()
        return tuple(name for name in OIDC_SCOPES if name in requested_scopes)

    def _get_hinted_subject(self, authorization: AuthorizationRequest) -> str | None:
        """Return the subject of `id_token_hint`.

        An expired ID token is accepted, because the hint can only restrict which user is allowed.
        """
        if (id_token_hint := authorization.request.form.get("id_token_hint")) is None:
            return None
        issuer = self._settings.issuer
        try:
            token = jwt.parse_jwt(id_token_hint)
            # Without the signature check, a client could identify the logged-in user without
            # consent, by trying subjects with prompt=none.
            self._key_ring.get_snapshot(force_refresh=True).public_keys.verify_signature(token)
            jwt.require_single_audience(token.claims, [authorization.client.id])
            if token.typ != ID_TOKEN_TYPE.lower() or token.claims.get("iss") != issuer:
                raise jwt.InvalidJwtError("the token is not an ID token from this issuer")
        except jwt.InvalidJwtError as error:
            raise build_invalid_request_error(
                "bad_id_token_hint", f"id_token_hint is invalid: {error}."
            ) from None
        return str(token.claims.get("sub"))
