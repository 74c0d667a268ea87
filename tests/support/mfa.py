"""Simulated second factors for tests without JavaScript: a TOTP app and a passkey device."""

import hashlib
import json
import re
import secrets

import cbor2
import pyotp
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from authz.common.encoding import encode_base64url

FLAG_USER_PRESENT, FLAG_USER_VERIFIED, FLAG_ATTESTED_DATA = 0x01, 0x04, 0x40


def use_localhost_issuer(auth_server):
    """Set the issuer host to localhost, because WebAuthn requires a domain name.

    Call this function before `auth_server.start`.
    """
    auth_server.update_settings(issuer=auth_server.issuer.replace("127.0.0.1", "localhost"))
    return auth_server


def extract_recovery_codes(page):
    return re.findall(r"\b(?:[a-z2-7]{4}-){3}[a-z2-7]{4}\b", page.text)


class AuthenticatorApp:
    """A TOTP app that enrolls on construction, for the user who is signed in to `browser`."""

    def __init__(self, auth_server, browser, url=None):
        self._clock = auth_server.clock
        page = browser.open_page(url or f"{auth_server.issuer}/account/authenticator")
        self.secret = page.find_form("secret").hidden_fields["secret"]
        self.enrollment_code = self.generate_code()
        self.page = browser.submit_form(page, code=self.enrollment_code)
        assert self.page.status == 200, self.page.text
        self.recovery_codes = extract_recovery_codes(self.page)

    def generate_code(self, offset_seconds=0):
        return pyotp.TOTP(self.secret).generate_otp(int(self._clock() + offset_seconds) // 30)

    def generate_next_code(self):
        self._clock.advance_time(30)
        return self.generate_code()


class PasskeyDevice:
    """An authenticator with one passkey. Like a synced passkey, it has no signature counter."""

    def __init__(self, id_length=16, algorithm=-7):
        self._algorithm = algorithm
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._raw_id = secrets.token_bytes(id_length)
        self.id, self.user_handle = encode_base64url(self._raw_id), None

    def register_passkey(self, auth_server, browser, name="Laptop", **overrides):
        page = browser.open_page(f"{auth_server.issuer}/account/passkey")
        return browser.submit_form(
            page, name=name, credential=self.build_credential(browser, page, **overrides)
        )

    def submit_assertion(self, browser, page, **overrides):
        return browser.submit_form(
            page, credential=self.build_credential(browser, page, **overrides)
        )

    def build_credential(
        self,
        browser,
        page,
        *,
        origin=None,
        rp_id=None,
        flags=FLAG_USER_PRESENT | FLAG_USER_VERIFIED,
        sign_count=0,
    ):
        """Return the JSON that the page's script would submit in the `credential` field."""
        options = json.loads(page.find_form("credential").attributes["data-passkey"])
        is_registration = "user" in options
        client_data = {
            "type": "webauthn.create" if is_registration else "webauthn.get",
            "challenge": options["challenge"],
            "origin": origin or browser.origin,
        }
        client_data_json = json.dumps(client_data).encode()
        rp_id = rp_id or (options["rp"]["id"] if is_registration else options["rpId"])
        rp_id_hash = hashlib.sha256(rp_id.encode()).digest()
        flags |= FLAG_ATTESTED_DATA * is_registration
        authenticator_data = rp_id_hash + bytes([flags]) + sign_count.to_bytes(4)
        if is_registration:
            self.user_handle = options["user"]["id"]
            response = self._build_attestation(authenticator_data)
        else:
            response = self._build_assertion(authenticator_data, client_data_json)
        response["clientDataJSON"] = encode_base64url(client_data_json)
        credential = {"id": self.id, "rawId": self.id, "type": "public-key", "response": response}
        return json.dumps(credential)

    def _build_attestation(self, authenticator_data):
        public_numbers = self._key.public_key().public_numbers()
        cose_key = cbor2.dumps(
            {
                1: 2,
                3: self._algorithm,
                -1: 1,
                -2: public_numbers.x.to_bytes(32),
                -3: public_numbers.y.to_bytes(32),
            }
        )
        authenticator_data += bytes(16) + len(self._raw_id).to_bytes(2) + self._raw_id + cose_key
        attestation = cbor2.dumps({"fmt": "none", "attStmt": {}, "authData": authenticator_data})
        return {"attestationObject": encode_base64url(attestation)}

    def _build_assertion(self, authenticator_data, client_data_json):
        signed_data = authenticator_data + hashlib.sha256(client_data_json).digest()
        return {
            "authenticatorData": encode_base64url(authenticator_data),
            "signature": encode_base64url(self._key.sign(signed_data, ec.ECDSA(hashes.SHA256()))),
            "userHandle": self.user_handle,
        }
