"""Periodic maintenance: heartbeats, key rotation, changed pins, and purging of expired rows."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from authz.common.clock import DAY, MINUTE
from authz.common.logging import log_event
from authz.errors import AuthzError
from authz.server.activity.retention import purge_old_activity
from authz.server.audit import SYSTEM_ACTOR
from authz.server.clients.usage import LastUsedTracker
from authz.server.keys.rotation import KeyRotator
from authz.server.maintenance.replicas import ReplicaRegistry
from authz.server.maintenance.settings_revocation import SettingsRevoker
from authz.server.revocation.steady_clock import SteadyClock
from authz.server.settings import Settings
from authz.server.store import expiry
from authz.server.store.database import Database

MAINTENANCE_INTERVAL = MINUTE
PIN_CHECK_INTERVAL = 0.1
PIN_RETRY_DELAY = 1
PURGE_BATCH_SIZE = 500
# Seconds per table and run. The next run continues the purge, after its heartbeat.
MAX_PURGE_DURATION = 50
# A replica with a slow clock may still need an expired row, such as a used assertion's ID.
PURGE_GRACE_PERIOD = 5 * MINUTE

log = logging.getLogger("authz.upkeep")


class PeriodicMaintenance:
    """Runs the maintenance tasks in a temporary thread when they are due.

    Each request checks whether the tasks are due, because a long-lived timer thread would not exist
    in a forked worker. `key_rotator` must use the confirmed time of `steady_clock`.
    """

    def __init__(
        self,
        settings: Settings,
        db: Database,
        replica_registry: ReplicaRegistry,
        last_used_tracker: LastUsedTracker,
        key_rotator: KeyRotator,
        settings_revoker: SettingsRevoker,
        steady_clock: SteadyClock,
    ) -> None:
        self._audit_retention_days = settings.audit.retention_days
        self._activity_settings = settings.activity
        # Seconds for which rows are kept after they expire, by table name.
        self._purge_delays = {"approvals": settings.approvals.history_ttl}
        self._db = db
        self._replica_registry = replica_registry
        self._last_used_tracker = last_used_tracker
        self._key_rotator = key_rotator
        self._settings_revoker = settings_revoker
        self._steady_clock = steady_clock
        self._next_run_at = time.monotonic() + MAINTENANCE_INTERVAL
        self._next_check_at = 0.0
        self._thread: threading.Thread | None = None
        self._pin_thread: threading.Thread | None = None
        self._activity_thread: threading.Thread | None = None

    def run_if_due(self) -> None:
        if (now := time.monotonic()) < self._next_check_at:
            return
        self._next_check_at = now + PIN_CHECK_INTERVAL
        if self._settings_revoker.have_pins_changed():
            # A separate thread, so that a long purge does not delay the revocation.
            self._pin_thread = _start_unless_running(self._pin_thread, self._apply_pins)
        if now >= self._next_run_at:
            self.run_in_background()

    def run_in_background(self) -> None:
        self._next_run_at = time.monotonic() + MAINTENANCE_INTERVAL
        self._thread = _start_unless_running(self._thread, self._run_tasks_and_log_result)
        # A separate thread, because deleting a day of calls can outlast several heartbeats.
        self._activity_thread = _start_unless_running(
            self._activity_thread, self._purge_activity_and_log_result
        )

    def stop(self) -> None:
        """Flush pending writes and deregister the replica, at process shutdown."""
        if self._thread is not None:
            self._thread.join(1)
        with suppress(AuthzError):
            self._last_used_tracker.flush_pending_uses()
            self._replica_registry.deregister_replica()

    def run_tasks(self) -> dict[str, int]:
        """Run every task but `purge_activity`. Return the number of deleted rows by table."""
        try:
            self._db.run_transaction(self._steady_clock.synchronize_time)
            self._replica_registry.send_heartbeat()
            self._last_used_tracker.flush_pending_uses()
            self._settings_revoker.apply_settings_if_missing()
            if self._db.run_query(self._key_rotator.is_maintenance_due):
                self._db.run_transaction(self._key_rotator.rotate_if_due, SYSTEM_ACTOR)
        finally:
            deleted_counts = self._purge_expired_rows()
        return deleted_counts

    def purge_activity(self) -> dict[str, int]:
        """Apply the activity log's retention and summarize it. Return the deletions by table."""
        now = int(self._steady_clock.get_confirmed_time())
        return purge_old_activity(self._activity_settings, self._db, now)

    def _purge_expired_rows(self) -> dict[str, int]:
        now = int(self._steady_clock.get_confirmed_time())
        retention_days = self._audit_retention_days
        deleted_counts = {
            table: self._purge_table(table, now - self._purge_delays.get(table, PURGE_GRACE_PERIOD))
            for table in expiry.list_expiring_tables()
        }
        if retention_days:
            deleted_counts["audit"] = self._purge_table("audit", now - retention_days * DAY)
        return {table: count for table, count in deleted_counts.items() if count}

    def _purge_table(self, table: str, cutoff: int) -> int:
        db, total_count = self._db, 0
        if db.run_query(expiry.is_purge_due, table, cutoff):
            deadline = time.monotonic() + MAX_PURGE_DURATION
            while (started_at := time.monotonic()) < deadline:
                checked_count, deleted_count = db.run_transaction(
                    expiry.purge_batch, table, cutoff, PURGE_BATCH_SIZE
                )
                total_count += deleted_count
                if checked_count < PURGE_BATCH_SIZE:
                    break
                # Pause between batches, because requests need the same write lock on SQLite.
                time.sleep(3 * (time.monotonic() - started_at))
        return total_count

    def _run_tasks_and_log_result(self) -> None:
        with _log_failure():
            if deleted_counts := self.run_tasks():
                log_event(log, "upkeep.swept", rows=deleted_counts)

    def _purge_activity_and_log_result(self) -> None:
        with _log_failure():
            if deleted_counts := self.purge_activity():
                log_event(log, "upkeep.swept", rows=deleted_counts)

    def _apply_pins(self) -> None:
        with _log_failure():
            self._settings_revoker.apply_pins()
            return
        time.sleep(PIN_RETRY_DELAY)


def _start_unless_running(
    thread: threading.Thread | None, task: Callable[[], None]
) -> threading.Thread:
    """Return `thread` if it is alive, or else a new thread that runs `task`."""
    if thread is None or not thread.is_alive():
        thread = threading.Thread(target=task, name="authz-maintenance", daemon=True)
        thread.start()
    return thread


@contextmanager
def _log_failure() -> Iterator[None]:
    try:
        yield
    except AuthzError as error:
        log_event(log, "upkeep.failed", logging.ERROR, cause=str(error))
    except Exception:
        log.exception("Periodic maintenance failed.")
