"""ID tokens, and the user claims that they share with the userinfo endpoint."""

from collections.abc import Sequence
from typing import Any

from authlib.oidc.core import UserInfo
from authlib.oidc.core.util import create_half_hash

from authz.common.clock import Clock
from authz.server.keys.ring import KeyRing
from authz.server.keys.signer import JwtSigner
from authz.server.settings import Settings
from authz.server.store.tables.grants import Grant
from authz.server.store.tables.users import User
from authz.server.users.service import UserService

# Neither the server nor the guard accepts a token of this type as a credential.
ID_TOKEN_TYPE = "JWT"

OIDC_SCOPES = ("openid", "profile", "email")
SUPPORTED_CLAIMS = (
    *("iss", "sub", "aud", "exp", "iat", "auth_time", "nonce", "at_hash"),
    *("name", "preferred_username", "email", "email_verified"),
)


class IdTokenService:
    def __init__(
        self, settings: Settings, key_ring: KeyRing, user_service: UserService, clock: Clock
    ) -> None:
        self._settings = settings
        self._key_ring = key_ring
        self._user_service = user_service
        self._clock = clock

    def build_user_info(self, user: User, scope: str) -> UserInfo:
        """Return the claims about `user` that the space-separated `scope` discloses."""
        claims: dict[str, Any] = {"sub": user.id, "preferred_username": user.username}
        if user.name:
            claims["name"] = user.name
        if user.email and "email" in scope.split():
            # An email address that an administrator entered is not verified.
            is_verified = self._user_service.external_identity_service.has_verified_email(user)
            claims |= {"email": user.email, "email_verified": is_verified}
        return UserInfo(claims).filter(scope)

    def create_builder(self, grant: Grant, user: User) -> IdTokenBuilder:
        """Return the builder of an ID token for `grant` and `user`.

        Loading the signer and the claims can fail, so call this method before consuming a
        credential.
        """
        scopes = grant.parameters.oidc_scopes
        signer = self._key_ring.get_snapshot().signer
        claims = {
            **self.build_user_info(user, " ".join(scopes)),
            "iss": self._settings.issuer,
            "aud": grant.client_id,
            "auth_time": grant.parameters.auth_time,
        }
        # Only a grant's first ID token contains the nonce (OpenID Connect Core §12.2).
        if grant.parameters.nonce and grant.generation == 0:
            claims["nonce"] = grant.parameters.nonce
        return IdTokenBuilder(signer, claims, scopes, self._clock)


class IdTokenBuilder:
    """Signs one ID token without accessing the database."""

    def __init__(
        self, signer: JwtSigner, claims: dict[str, Any], scopes: Sequence[str], clock: Clock
    ) -> None:
        self._signer = signer
        self._claims = claims
        self._scopes = scopes
        self._clock = clock

    def add_to_response(self, response: dict[str, Any]) -> None:
        """Add `id_token` and the OpenID Connect scopes to the token `response`."""
        # Authlib's OpenIDToken is not used, because it needs the private key, which JwtSigner does
        # not expose.
        signer, now = self._signer, int(self._clock())
        claims = self._claims | {"iat": now, "exp": now + response["expires_in"]}
        if at_hash := create_half_hash(response["access_token"], signer.algorithm):
            claims["at_hash"] = at_hash.decode()
        response["id_token"] = signer.sign_jwt(ID_TOKEN_TYPE, claims)
        response["scope"] = " ".join(dict.fromkeys([*self._scopes, *response["scope"].split()]))
