"""Rejection of assertions that were issued before a backup was restored.

The restored database does not show whether such an assertion was already used or revoked.
"""

from typing import Any

from authz.common.clock import DAY
from authz.protocol.jwt import CLOCK_LEEWAY
from authz.server.store.database import Connection
from authz.server.store.tables import tickets
from authz.server.store.tables.tickets import OneTimeRecord

RESTORE_CUTOFF_MESSAGE = (
    "The server was restored from a backup after the assertion's iat. Send a new assertion."
)

_RECORD_KIND = "void_assertions"
# The maximum lifetime of any assertion.
_RECORD_TTL = DAY + CLOCK_LEEWAY


def set_restore_cutoff(conn: Connection, now: int) -> None:
    tickets.insert_one_time_record(
        conn,
        OneTimeRecord(
            id=_RECORD_KIND, kind=_RECORD_KIND, payload={"at": now}, expires_at=now + _RECORD_TTL
        ),
    )


def is_before_restore_cutoff(
    conn: Connection, claims: dict[str, Any], max_lifetime: int, now: float
) -> bool:
    """Return whether the assertion with `claims` was issued before the latest restore.

    An assertion without `iat` is assumed to have been issued `max_lifetime` seconds before `exp`.
    """
    cutoff_record = tickets.get_one_time_record(conn, _RECORD_KIND, _RECORD_KIND, now)
    issued_at = claims.get("iat", claims["exp"] - max_lifetime)
    return cutoff_record is not None and issued_at < cutoff_record.payload["at"]
