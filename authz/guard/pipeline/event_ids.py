"""Binds SSE event IDs to their caller, because an event store replays events to any caller.

The client receives each ID encrypted under a key that is specific to the caller. Only an ID that
decrypts under the presenting caller's key reaches the application in Last-Event-ID.
"""

import base64
import hmac
import logging
import re
from codecs import BOM_UTF8
from functools import cached_property

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from authz.common.encoding import MIN_KEY_LENGTH, encode_base64url, generate_secret
from authz.common.private_files import create_key_file
from authz.common.state_directory import ensure_state_directory
from authz.guard.identity import Caller
from authz.guard.mcp.errors import GuardError

LAST_EVENT_ID_HEADER = b"last-event-id"
# An adapter from ASGI to WSGI passes each of these names as HTTP_LAST_EVENT_ID.
LAST_EVENT_ID_SPELLINGS = frozenset(
    {LAST_EVENT_ID_HEADER, b"last_event_id", b"last-event_id", b"last_event-id"}
)
MAX_EVENT_ID_BYTES = 4096

_KEY_FILE_NAME = "event-id.key"
_FIELD_PREFIX = b"id: "
# The lookbehind requires the start of a line. It follows the literal, which keeps the search fast.
_ID_FIELD_PATTERN = re.compile(
    rb"(id:(?<![^\r\n]id:) ?+)([^\r\n\0]{1,%d}+)(?![^\r\n])" % MAX_EVENT_ID_BYTES
)

log = logging.getLogger("authz.guard")


class EventIdBinder:
    """Encrypts and decrypts the event IDs of `resource`.

    If `secret` is None, a key in the state directory is used, which is created on first use.
    """

    def __init__(self, resource: str, secret: str | None) -> None:
        self._resource, self._secret = resource, secret
        # The secret is generated here, so that all threads and forked workers have the same value.
        self._fallback_secret = generate_secret()

    def decrypt_last_event_id(self, headers: dict[bytes, bytes], caller: Caller) -> bytes:
        """Return the application's ID for Last-Event-ID, which is empty if the header is empty.

        Raise `GuardError` if the ID was not issued to `caller`.
        """
        try:
            if headers.keys() & LAST_EVENT_ID_SPELLINGS == {LAST_EVENT_ID_HEADER}:
                if not (encrypted_id := headers[LAST_EVENT_ID_HEADER]):
                    return b""
                ciphertext = base64.urlsafe_b64decode(encrypted_id + b"==")
                return self.create_cipher(caller).decrypt(ciphertext, None)
        except ValueError, InvalidTag:
            pass
        raise GuardError(
            "unknown_event_id",
            "The Last-Event-ID was not issued to this caller. Send the request again without it.",
        )

    def create_cipher(self, caller: Caller) -> AESSIV:
        """Return a deterministic cipher, so that a replayed event keeps its ID."""
        self._secret = self._secret or _load_host_secret() or self._fallback_secret
        owner = [self._resource, caller.issuer, caller.subject, caller.client_id]
        context = b"authz event id " + msgspec.json.encode(owner)
        return AESSIV(hmac.digest(self._secret.encode(), context, "sha512"))


def _load_host_secret() -> str | None:
    """Return the key that this OS user's guards share, or log a warning and return None."""
    try:
        key_path = ensure_state_directory() / _KEY_FILE_NAME
        if not key_path.exists():
            create_key_file(key_path)
        if len(key := key_path.read_text("latin-1").strip()) >= MIN_KEY_LENGTH:
            return key
        cause = f"{key_path} has fewer than {MIN_KEY_LENGTH} characters"
    except OSError as error:
        cause = str(error)
    log.warning(
        "Event IDs are valid only in this process: %s. "
        "Set XDG_STATE_HOME to a writable directory, or set event_id_key.",
        cause,
    )
    return None


class EventIdRewriter:
    """Encrypts the `id` fields of one event stream. It buffers only an incomplete `id` line."""

    def __init__(self, binder: EventIdBinder, caller: Caller) -> None:
        self._binder, self._caller = binder, caller
        self._incomplete_line = b""
        self._is_at_start = True
        # True if the output ends inside a line.
        self._is_in_line = False

    def rewrite_chunk(self, chunk: bytes, has_more: bool) -> bytes:
        """Consume `chunk` and return the bytes to send. `has_more` is false for the final chunk."""
        chunk, starts_in_line = self._incomplete_line + chunk, self._is_in_line
        if self._is_at_start:
            if has_more and BOM_UTF8.startswith(chunk):
                self._incomplete_line = chunk
                return b""
            # A client skips a byte order mark only if no keep-alive comment precedes it.
            chunk, self._is_at_start = chunk.removeprefix(BOM_UTF8), False
        line_index = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if starts_in_line and not line_index:
            return chunk
        may_end_in_id_line = (
            has_more
            and len(chunk) - line_index <= len(_FIELD_PREFIX) + MAX_EVENT_ID_BYTES
            and _FIELD_PREFIX.startswith(chunk[line_index : line_index + len(b"id:")])
        )
        end_index = line_index if may_end_in_id_line else len(chunk)
        self._incomplete_line, self._is_in_line = chunk[end_index:], not may_end_in_id_line

        def encrypt_field(match: re.Match[bytes]) -> bytes:
            if starts_in_line and match.start() == 0:
                return match[0]
            return match[1] + encode_base64url(self._cipher.encrypt(match[2], None)).encode()

        return _ID_FIELD_PATTERN.sub(encrypt_field, chunk[:end_index])

    @cached_property
    def _cipher(self) -> AESSIV:
        return self._binder.create_cipher(self._caller)
