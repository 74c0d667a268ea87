"""The SQLite backend: reads on the caller's thread, and writes in group commits."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, event, exc

from authz.errors import StorageError
from authz.server.store.backend import Callback, commit_transaction, create_autocommit_engine
from authz.server.store.connections import Checkout, ConnectionPool
from authz.server.store.errors import TRANSIENT_ERRORS, build_unavailable_error, is_lock_timeout
from authz.server.store.group_commit import GroupCommit, WriteJob
from authz.server.store.prepared import PreparedStatement, execute_sql
from authz.server.store.retry import CALL_TIMEOUT, SHORT_CALL_TIMEOUT, RetryPolicy

# The size above which the WAL is checkpointed. With infrequent checkpoints, a page that many
# commits modify is copied only once.
MAX_WAL_BYTES = 16 << 20
# Seconds for which one attempt waits for a lock.
BUSY_TIMEOUT = 1

_PRAGMAS = (
    "journal_mode=WAL",
    # With a lower `synchronous` level, a commit is not durable after a power failure. macOS also
    # requires fullfsync.
    "synchronous=FULL",
    "fullfsync=ON",
    "foreign_keys=ON",
    # The cache size in KiB, per connection. It holds the interior pages of a million grants.
    "cache_size=-2048",
    # See `SqliteBackend._checkpoint_if_due`.
    "wal_autocheckpoint=0",
    # The database's directory may be the only writable directory.
    "temp_store=MEMORY",
)


class _JobFailedError(Exception):
    """Rolls back a group commit in which a job raised an exception."""


class SqliteBackend:
    def __init__(self, path: Path) -> None:
        self._pool = ConnectionPool(_create_engine(path), None, 0)
        self._wal_path = Path(f"{path.resolve()}-wal")
        self._retry_policy = RetryPolicy()
        self._group_commit = GroupCommit(self._commit_batch, CALL_TIMEOUT)
        # Infinity, unless a COMMIT is in progress.
        self._commit_started_at = math.inf

    def run_query[T](self, callback: Callback[T]) -> T:
        # In WAL mode, a read waits for no lock, so it runs on the event loop.
        result: T = self._retry_policy.run_with_retry(SHORT_CALL_TIMEOUT, self._read, callback)
        return result

    def run_transaction[T](self, callback: Callback[T]) -> T:
        result: T = self._group_commit.run_write(callback)
        return result

    def run_write(self, statement: PreparedStatement, values: dict[str, Any]) -> int:
        return self.run_transaction(lambda conn: statement.execute_write(conn, values))

    def probe_write(self, callback: Callback[object]) -> None:
        if time.monotonic() > self._commit_started_at + BUSY_TIMEOUT:
            raise build_unavailable_error(f"a commit has taken over {BUSY_TIMEOUT} s")
        try:
            self._write_jobs([WriteJob(callback)])
        except exc.DBAPIError as error:
            # A held write lock delays writes, but is not a failure of this replica.
            if not is_lock_timeout(error):
                raise build_unavailable_error(error) from error

    @contextmanager
    def open_snapshot(self) -> Iterator[Connection]:
        with Checkout(self._pool) as conn:
            execute_sql(conn, "BEGIN")
            yield conn
            commit_transaction(conn)

    def get_seconds_since_outage(self) -> float:
        return math.inf

    def close(self) -> None:
        self._pool.close()

    def _read[T](self, callback: Callback[T]) -> T:
        with Checkout(self._pool) as conn:
            return callback(conn)

    def _commit_batch(self, jobs: list[WriteJob]) -> None:
        """Commit `jobs` in one transaction.

        If a job raises an exception, store the exception in `job.error`, roll back, and rerun the
        other jobs.
        """
        while pending_jobs := [job for job in jobs if job.error is None]:
            with suppress(_JobFailedError):
                self._retry_policy.run_with_retry(CALL_TIMEOUT, self._write_jobs, pending_jobs)
                return

    def _write_jobs(self, jobs: list[WriteJob]) -> None:
        with Checkout(self._pool) as conn:
            self._checkpoint_if_due(conn)
            # The write lock is acquired immediately, because SQLite cannot wait for it in a
            # transaction that has already executed a read.
            execute_sql(conn, "BEGIN IMMEDIATE")
            for job in jobs:
                try:
                    job.result = job.callback(conn)
                except TRANSIENT_ERRORS:
                    raise
                except Exception as error:
                    job.error = error
                    raise _JobFailedError from None
            self._commit_started_at = time.monotonic()
            try:
                commit_transaction(conn)
            finally:
                self._commit_started_at = math.inf

    def _checkpoint_if_due(self, conn: Connection) -> None:
        """Checkpoint a WAL that exceeds `MAX_WAL_BYTES`, while `conn` holds the write lock.

        In SQLite up to 3.51.2, a commit that resets the WAL while another connection starts a
        checkpoint can corrupt the database (https://sqlite.org/wal.html#walresetbug). The write
        lock excludes that commit. An automatic checkpoint does not hold the lock, and a FULL
        checkpoint proceeds without the lock after the busy timeout.
        """
        try:
            if self._wal_path.stat().st_size <= MAX_WAL_BYTES:
                return
        except FileNotFoundError:
            return
        execute_sql(conn, "BEGIN IMMEDIATE")
        # A connection cannot checkpoint inside its own transaction. As with an automatic
        # checkpoint, a failure is ignored, because the WAL retains the pages.
        with suppress(exc.OperationalError), Checkout(self._pool) as checkpoint_conn:
            execute_sql(checkpoint_conn, "PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        execute_sql(conn, "ROLLBACK")


def _create_engine(path: Path) -> Engine:
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
    except OSError as error:
        raise StorageError(
            f"Cannot create the database {path}: {error.strerror}. "
            "Set `database` to a writable path."
        ) from error
    engine = create_autocommit_engine(
        URL.create("sqlite", database=str(path)),
        {"timeout": BUSY_TIMEOUT, "check_same_thread": False},
    )

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _record: object) -> None:
        # The first commit after a complete checkpoint truncates the WAL to `journal_size_limit`.
        for pragma in *_PRAGMAS, f"journal_size_limit={MAX_WAL_BYTES}":
            connection.execute(f"PRAGMA {pragma}")

    return engine
