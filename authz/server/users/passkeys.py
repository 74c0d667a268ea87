"""Passkeys (WebAuthn). User verification is required, so a passkey counts as two factors.

The `webauthn` package is optional, and is imported only to verify a response. The WebAuthn options
are built without the package, so that rendering the login page does not import it, and because its
option generators add a 60-second timeout.
"""

import base64
import importlib.util
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import msgspec

from authz.common.clock import MINUTE, Clock
from authz.common.encoding import encode_base64url, generate_secret
from authz.common.json_depth import check_json_depth, check_json_depth_in_any_encoding, decode_json
from authz.protocol.urls import get_origin
from authz.server.keys.secret_store import SecretStore
from authz.server.store.database import Connection, Database
from authz.server.store.tables import credentials, tickets
from authz.server.store.tables.credentials import Passkey
from authz.server.store.tables.tickets import OneTimeRecord
from authz.server.store.tables.users import User
from authz.server.users.errors import LoginError

CHALLENGE_TTL = 30 * MINUTE
# WebAuthn §7.1 sets this limit.
MAX_CREDENTIAL_ID_BYTES = 1023

# The COSE identifiers of ES256, EdDSA and RS256.
_ALGORITHMS = (-7, -8, -257)
_TRANSPORTS = ("ble", "hybrid", "internal", "nfc", "smart-card", "usb")


class PasskeyError(LoginError):
    """A WebAuthn response was rejected. `reason` is a stable code for the audit log."""

    def __init__(
        self, reason: str, message: str = "The passkey could not be verified. Try again."
    ) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True, slots=True)
class WebAuthnOptions:
    """The `options` for the browser's WebAuthn API, and the `challenge` that the form submits."""

    challenge: str
    options: dict[str, Any]


@dataclass(frozen=True, slots=True)
class WebAuthnResponse:
    """The fields of a submitted WebAuthn form, and the ID of the browser that submitted it.

    `credential` is a `PublicKeyCredential` serialized as JSON.
    """

    browser_id: str
    challenge: str
    credential: str


class _CredentialReference(msgspec.Struct):
    id: str


class PasskeyService:
    """Creates WebAuthn options and verifies the responses.

    Each challenge is bound to a browser ID and a purpose string, which names the operation and,
    if known, the user. The verification methods raise `PasskeyError`.
    """

    def __init__(self, issuer: str, db: Database, secret_store: SecretStore, clock: Clock) -> None:
        self._issuer = issuer
        self._rp_id = urlsplit(issuer).hostname or ""
        self._db = db
        self._secret_store = secret_store
        self._clock = clock

    @cached_property
    def unavailable_reason(self) -> str | None:
        """The reason why this installation cannot use passkeys, or None if it can."""
        try:
            ipaddress.ip_address(self._rp_id)
        except ValueError:
            if importlib.util.find_spec("webauthn"):
                return None
            return "Passkeys need authz to be installed with its 'passkeys' extra."
        return "Browsers allow passkeys only where the issuer has a host name, such as localhost."

    def create_login_options(
        self, browser_id: str, passkeys: Sequence[Passkey] = ()
    ) -> WebAuthnOptions:
        """Return login options, which allow any discoverable credential if `passkeys` is empty."""
        purpose = f"get {passkeys[0].user_id}" if passkeys else "get"
        return self._create_assertion_options(browser_id, purpose, passkeys)

    def create_confirmation_options(
        self, browser_id: str, passkeys: Sequence[Passkey], action: str
    ) -> WebAuthnOptions:
        """Return options whose response confirms only `action`, and is not valid for a login."""
        purpose = f"confirm {passkeys[0].user_id} {action}"
        return self._create_assertion_options(browser_id, purpose, passkeys)

    def create_registration_options(
        self, browser_id: str, user: User, existing_passkeys: Sequence[Passkey]
    ) -> WebAuthnOptions:
        """Return options that register a passkey for `user` and exclude `existing_passkeys`."""
        return self._create_options(
            browser_id,
            f"create {user.id}",
            rp={"id": self._rp_id, "name": self._rp_id},
            user={
                "id": encode_base64url(user.id.encode()),
                "name": user.username,
                "displayName": user.name or user.username,
            },
            pubKeyCredParams=[{"type": "public-key", "alg": alg} for alg in _ALGORITHMS],
            authenticatorSelection={"residentKey": "required", "userVerification": "required"},
            excludeCredentials=_build_credential_descriptors(existing_passkeys),
        )

    def verify_registration(self, user: User, name: str, response: WebAuthnResponse) -> Passkey:
        """Verify a registration response, and return the new passkey without storing it."""
        expected_values = self._verify_challenge(response, f"create {user.id}")
        import webauthn

        try:
            check_json_depth(response.credential)
            credential = webauthn.helpers.parse_registration_credential_json(response.credential)
            check_json_depth_in_any_encoding(credential.response.client_data_json)
            algorithms = [webauthn.helpers.cose.COSEAlgorithmIdentifier(alg) for alg in _ALGORITHMS]
            registration = webauthn.verify_registration_response(
                credential=credential, supported_pub_key_algs=algorithms, **expected_values
            )
        except Exception as error:  # The webauthn parsers raise arbitrary exception types.
            raise PasskeyError("invalid") from error
        if len(registration.credential_id) > MAX_CREDENTIAL_ID_BYTES:
            raise PasskeyError("invalid")
        reported_transports = credential.response.transports or ()
        return Passkey(
            id=encode_base64url(registration.credential_id),
            user_id=user.id,
            name=name,
            public_key=base64.b64encode(registration.credential_public_key).decode(),
            sign_count=registration.sign_count,
            transports=tuple(
                transport for transport in _TRANSPORTS if transport in reported_transports
            ),
            created_at=int(self._clock()),
        )

    def get_passkey_for_response(self, response: WebAuthnResponse) -> Passkey:
        """Return the stored passkey with the credential ID in `response`.

        This method does not verify `response`. Raise `PasskeyError` if the credential ID is
        malformed or unknown.
        """
        try:
            credential_id = decode_json(response.credential, _CredentialReference).id
        except msgspec.DecodeError:
            raise PasskeyError("invalid") from None
        passkey = (
            self._db.run_query(credentials.get_passkey, credential_id)
            if credential_id.isprintable()
            else None
        )
        if passkey is None:
            message = "The passkey is not registered with this service. It may have been removed."
            raise PasskeyError("unknown", message)
        return passkey

    def verify_login(self, passkey: Passkey, response: WebAuthnResponse) -> int:
        """Verify a login response, and return the new signature counter of `passkey`."""
        is_user_identified = self._is_authentic_challenge(response, f"get {passkey.user_id}")
        purpose = f"get {passkey.user_id}" if is_user_identified else "get"
        return self._verify_assertion(
            passkey, response, purpose, is_user_identified=is_user_identified
        )

    def verify_confirmation(
        self, user: User, response: WebAuthnResponse, action: str
    ) -> tuple[Passkey, int]:
        """Verify that `user` confirmed `action`. Return the passkey and its signature counter."""
        passkey = self.get_passkey_for_response(response)
        if passkey.user_id != user.id:
            raise PasskeyError("invalid")
        purpose = f"confirm {user.id} {action}"
        return passkey, self._verify_assertion(passkey, response, purpose, is_user_identified=True)

    def record_use(
        self, conn: Connection, passkey: Passkey, sign_count: int, response: WebAuthnResponse
    ) -> None:
        """Consume the challenge and store `sign_count`.

        Raise `PasskeyError` on a replay, or if `passkey` was modified concurrently.
        """
        self.consume_challenge(conn, response)
        if not credentials.record_passkey_use(conn, passkey, sign_count, int(self._clock())):
            raise PasskeyError("changed_meanwhile")

    def consume_challenge(self, conn: Connection, response: WebAuthnResponse) -> None:
        """Mark the challenge as consumed, or raise `PasskeyError` if it was already consumed.

        Most passkeys have no signature counter, so the single-use challenge is their only replay
        protection.
        """
        digest = self._secret_store.compute_hmac("spent_challenge", response.challenge)
        record = OneTimeRecord(
            id=digest, kind="challenge", expires_at=int(self._clock()) + CHALLENGE_TTL + MINUTE
        )
        if not tickets.insert_one_time_record(conn, record):
            raise PasskeyError("replayed")

    def _create_assertion_options(
        self, browser_id: str, purpose: str, passkeys: Sequence[Passkey]
    ) -> WebAuthnOptions:
        return self._create_options(
            browser_id,
            purpose,
            rpId=self._rp_id,
            userVerification="required",
            allowCredentials=_build_credential_descriptors(passkeys),
        )

    def _create_options(self, browser_id: str, purpose: str, **options: object) -> WebAuthnOptions:
        # The challenge is signed instead of stored, so that the login page causes no writes.
        payload = f"{int(self._clock()) + CHALLENGE_TTL}.{generate_secret()}"
        digest = self._secret_store.compute_hmac("challenge", repr((browser_id, purpose, payload)))
        challenge = f"{payload}.{digest}"
        return WebAuthnOptions(
            challenge, options | {"challenge": encode_base64url(challenge.encode())}
        )

    def _verify_assertion(
        self,
        passkey: Passkey,
        response: WebAuthnResponse,
        purpose: str,
        *,
        is_user_identified: bool,
    ) -> int:
        """Verify an authentication assertion, and return its signature counter."""
        expected_values = self._verify_challenge(response, purpose)
        import webauthn

        try:
            check_json_depth(response.credential)
            credential = webauthn.helpers.parse_authentication_credential_json(response.credential)
            check_json_depth_in_any_encoding(credential.response.client_data_json)
            sign_count = webauthn.verify_authentication_response(
                credential=credential,
                credential_public_key=base64.b64decode(passkey.public_key),
                # The counter is compared below, after the signature is verified, to distinguish a
                # cloned authenticator from an invalid response.
                credential_current_sign_count=0,
                **expected_values,
            ).new_sign_count
        except Exception as error:  # The webauthn parsers raise arbitrary exception types.
            raise PasskeyError("invalid") from error
        # The user handle is optional only if the user was already identified (WebAuthn §7.2).
        user_handle = credential.response.user_handle
        if user_handle != passkey.user_id.encode() and (user_handle or not is_user_identified):
            raise PasskeyError("invalid")
        if passkey.sign_count and sign_count <= passkey.sign_count:
            raise PasskeyError("counter_went_back")
        return sign_count

    def _is_authentic_challenge(self, response: WebAuthnResponse, purpose: str) -> bool:
        """Return whether the server issued the challenge to this browser for `purpose`."""
        payload, _, digest = response.challenge.rpartition(".")
        return self._secret_store.verify_hmac(
            "challenge", repr((response.browser_id, purpose, payload)), digest
        )

    def _verify_challenge(self, response: WebAuthnResponse, purpose: str) -> dict[str, Any]:
        """Verify the challenge's HMAC and expiry. Return the arguments for `webauthn.verify_*`."""
        if self.unavailable_reason:
            raise PasskeyError("unavailable", self.unavailable_reason)
        is_authentic = self._is_authentic_challenge(response, purpose)
        if not is_authentic or int(response.challenge.partition(".")[0]) <= int(self._clock()):
            raise PasskeyError("bad_challenge", "The page was open for too long. Try again.")
        return {
            "expected_challenge": response.challenge.encode(),
            "expected_rp_id": self._rp_id,
            "expected_origin": get_origin(self._issuer),
            "require_user_verification": True,
        }


def _build_credential_descriptors(passkeys: Sequence[Passkey]) -> list[dict[str, object]]:
    return [
        {"type": "public-key", "id": passkey.id, "transports": passkey.transports}
        for passkey in passkeys
    ]
