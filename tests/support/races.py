"""Helpers that interleave two operations deterministically, to test race conditions."""

from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import text

from tests.support.processes import wait_until

BLOCKED_LOCK_COUNT_QUERY = text("SELECT count(*) FROM pg_locks WHERE NOT granted")


def inject_before_read(db, query, action):
    """Call `action` once, immediately before the next `db.run_query(query, ...)`."""
    original_run_query = db.run_query

    def run_query(callback, *args, **kwargs):
        if callback is query:
            del db.run_query
            action()
        return original_run_query(callback, *args, **kwargs)

    db.run_query = run_query


def run_during_write(db, first_action, second_action):
    """Run `second_action` before the transaction of `first_action` commits. Return both results.

    The commit is delayed until `second_action` completes or blocks on a lock. `db` must be a
    PostgreSQL database.
    """
    original_run_transaction, futures = db.run_transaction, []

    def run_and_delay_commit(conn, callback, *args, **kwargs):
        del db.run_transaction
        result = callback(conn, *args, **kwargs)
        futures.append(pool.submit(second_action))
        wait_until(lambda: futures[0].done() or conn.scalar(BLOCKED_LOCK_COUNT_QUERY))
        return result

    db.run_transaction = lambda *args, **kwargs: original_run_transaction(
        run_and_delay_commit, *args, **kwargs
    )
    with ThreadPoolExecutor() as pool:
        return first_action(), futures[0].result()
