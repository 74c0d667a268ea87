"""Suspension of token issuance for a client and subject whose tokens are all revoked."""

import math

from authz.common.clock import Clock
from authz.protocol.revocation_feed import (
    CLIENT_SUBJECT_PREFIX,
    derive_client_subject_revocation_id,
)
from authz.server.store.database import Database
from authz.server.store.tables import revocations

# The interval is in seconds. A stale result is safe, because a token issued during a suspension is
# already revoked.
SUSPENSION_POLL_INTERVAL = 1


class IssuanceSuspensions:
    """A periodically refreshed cache of the client-subject revocation IDs in the feed.

    A suspension is active until its feed entry is purged, after guards have evicted that entry.
    """

    def __init__(self, db: Database, clock: Clock) -> None:
        self._db, self._clock = db, clock
        self._revocation_ids: frozenset[str] = frozenset()
        self._read_at = -math.inf

    def is_suspended(self, client_id: str, subject: str) -> bool:
        now = self._clock()
        if not 0 <= now - self._read_at < SUSPENSION_POLL_INTERVAL:
            self._revocation_ids = self._db.run_query(
                revocations.list_revocation_ids_by_prefix, CLIENT_SUBJECT_PREFIX
            )
            self._read_at = now
        return (
            bool(self._revocation_ids)
            and derive_client_subject_revocation_id(client_id, subject) in self._revocation_ids
        )
