"""Single-use setup links, with which a user sets a password or becomes the first administrator."""

from authz.common.clock import MINUTE, Clock
from authz.common.encoding import generate_secret
from authz.errors import InvalidInputError
from authz.server.keys.secret_store import SecretStore
from authz.server.store.database import Connection
from authz.server.store.tables import tickets
from authz.server.store.tables.tickets import OneTimeRecord

SETUP_PATH = "/set-up"
FIRST_ADMIN_LINK_TTL = 15 * MINUTE

# The record kind is also the label of the token's HMAC.
_RECORD_KIND = "set_up"


class InvalidSetupLinkError(InvalidInputError):
    """The token of a setup link is unknown, expired or already consumed."""

    def __init__(self) -> None:
        super().__init__(
            "This link has been used, has expired or is incomplete. "
            "Ask an administrator for a new one."
        )


class SetupLinkService:
    """Creates and consumes setup links. Only the HMAC of a link's token is stored."""

    def __init__(self, issuer: str, link_ttl: int, secret_store: SecretStore, clock: Clock) -> None:
        self._issuer = issuer
        self._link_ttl = link_ttl
        self._secret_store = secret_store
        self._clock = clock

    def create_link(self, conn: Connection, user_id: str | None) -> str:
        """Create a setup link for `user_id` and return its URL.

        If `user_id` is None, the link allows its recipient to create the first administrator.
        """
        token = generate_secret()
        ttl = self._link_ttl if user_id else FIRST_ADMIN_LINK_TTL
        record = OneTimeRecord(
            id=self._hash_token(token),
            kind=_RECORD_KIND,
            user_id=user_id,
            expires_at=int(self._clock()) + ttl,
        )
        tickets.insert_one_time_record(conn, record)
        return f"{self._issuer}{SETUP_PATH}?token={token}"

    def get_link_user_id(self, conn: Connection, token: str) -> str | None:
        """Return the user ID of the link with `token`, or raise `InvalidSetupLinkError`.

        The link is not consumed, because chat applications fetch links to preview them.
        """
        record = tickets.get_one_time_record(
            conn, _RECORD_KIND, self._hash_token(token), int(self._clock())
        )
        return _require_record(record).user_id

    def consume_link(self, conn: Connection, token: str) -> str | None:
        """Consume the link and return its user ID, or raise `InvalidSetupLinkError`."""
        record = tickets.consume_one_time_record(
            conn, _RECORD_KIND, self._hash_token(token), int(self._clock())
        )
        return _require_record(record).user_id

    def _hash_token(self, token: str) -> str:
        return self._secret_store.compute_hmac(_RECORD_KIND, token)


def _require_record(record: OneTimeRecord | None) -> OneTimeRecord:
    if record is None:
        raise InvalidSetupLinkError
    return record
