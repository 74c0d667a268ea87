"""Tracking of each client's last use, with batched writes so that token requests rarely block."""

import math
import threading
from contextlib import suppress

from authz.common.cache import BoundedCache
from authz.common.clock import MINUTE, Clock
from authz.common.thread_pool import ThreadPool
from authz.errors import ServiceUnavailableError
from authz.server.clients.client import Client
from authz.server.store.database import Connection, Database
from authz.server.store.tables import clients
from authz.server.store.tables.clients import ClientRow

# Pending uses are flushed when their count reaches FLUSH_BATCH_SIZE, or when the oldest use has
# been pending for FLUSH_INTERVAL seconds. In a large batch, many uses share each written page.
FLUSH_BATCH_SIZE = 5000
FLUSH_INTERVAL = MINUTE


class LastUsedTracker:
    """Records uses of clients. A database outage is ignored, so that no token request fails."""

    def __init__(self, db: Database, clock: Clock) -> None:
        self._db = db
        self._clock = clock
        self._stale_client_ids: BoundedCache[str, bool] = BoundedCache(1024)
        self._writer = ThreadPool("the writer of client uses", max_threads=1, max_queued=2)
        self._lock = threading.Lock()
        # For each client ID with a pending use, whether the client's row may have an expiry.
        self._pending_uses: dict[str, bool] = {}
        self._last_used_at = 0.0
        self._flush_deadline = math.inf

    def flag_stale_row(self, client: Client, row: ClientRow) -> None:
        """Schedule an immediate write on the next use if the client is unused or was renamed."""
        if row.last_used_at is None or row.name != client.name:
            self._stale_client_ids.put(client.id, True)

    def record_use(self, client: Client) -> None:
        """Record a use of `client`. This method may write, so call it outside any transaction."""
        now = self._clock()
        if self._stale_client_ids.get(client.id):
            self._stale_client_ids.discard(client.id)
            values = {"last_used_at": int(now), "name": client.name, "expires_at": None}
            with suppress(ServiceUnavailableError):
                self._db.run_transaction(clients.update_client, client.id, **values)
                return
        if now >= self._flush_deadline or len(self._pending_uses) >= FLUSH_BATCH_SIZE:
            with suppress(ServiceUnavailableError):
                self._writer.submit(self._write_uses, *self._take_pending_uses())
        with self._lock:
            if not self._pending_uses:
                self._flush_deadline = now + FLUSH_INTERVAL
            self._pending_uses[client.id] = client.kind == "dynamic"
            self._last_used_at = now

    def flush_pending_uses(self) -> None:
        self._write_uses(*self._take_pending_uses())

    def _take_pending_uses(self) -> tuple[dict[str, bool], int]:
        with self._lock:
            uses, self._pending_uses, self._flush_deadline = self._pending_uses, {}, math.inf
            return uses, int(self._last_used_at)

    def _write_uses(self, uses: dict[str, bool], used_at: int) -> None:
        def write_uses(conn: Connection) -> None:
            clients.record_uses(conn, uses, used_at, used_at - FLUSH_INTERVAL)
            # The immediate write of a first use can fail, and a used client must not expire.
            if dynamic_ids := [client_id for client_id, may_expire in uses.items() if may_expire]:
                clients.clear_expiries(conn, dynamic_ids)

        if uses:
            with suppress(ServiceUnavailableError):
                self._db.run_transaction(write_uses)
