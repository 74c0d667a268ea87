"""Queries that purge expired rows in batches."""

from sqlalchemy import Connection, Table, select, tuple_

from authz.server.store.schema import load_table_metadata
from authz.server.store.tables import grants

# The indexed column that selects the rows to purge, where it is not `expires_at`.
_PURGE_COLUMN_KEYS = {"audit": "at", "grants": "min_expires_at"}


def list_expiring_tables() -> list[str]:
    """Return the names of the tables with an `expires_at` column, referencing tables first."""
    return [
        str(table.name)
        for table in load_table_metadata().sorted_tables[::-1]
        if "expires_at" in table.c
    ]


def get_purge_column_key(table_name: str) -> str:
    return _PURGE_COLUMN_KEYS.get(table_name, "expires_at")


def is_purge_due(conn: Connection, table_name: str, cutoff: int) -> bool:
    return has_rows_before(conn, table_name, get_purge_column_key(table_name), cutoff)


def purge_batch(conn: Connection, table_name: str, cutoff: int, limit: int) -> tuple[int, int]:
    """Check up to `limit` rows, and delete those that expired before `cutoff`.

    Return the numbers of checked and deleted rows.
    """
    if table_name == "grants":
        return grants.purge_grants(conn, cutoff, limit)
    count = delete_rows_before(conn, table_name, get_purge_column_key(table_name), cutoff, limit)
    return count, count


def has_rows_before(conn: Connection, table_name: str, column_key: str, cutoff: int) -> bool:
    """Return whether any row has a timestamp before `cutoff` in the column `column_key`."""
    column = _get_table(table_name).c[column_key]
    return conn.scalar(select(column).where(column < cutoff).limit(1)) is not None


def delete_rows_before(
    conn: Connection, table_name: str, column_key: str, cutoff: int, limit: int
) -> int:
    """Delete up to `limit` rows whose `column_key` is before `cutoff`. Return their count."""
    table = _get_table(table_name)
    is_expired = table.c[column_key] < cutoff
    # With SKIP LOCKED, concurrent purges select different rows and never wait for a locked row.
    batch = (
        select(*table.primary_key).where(is_expired).limit(limit).with_for_update(skip_locked=True)
    )
    # Do not repeat `is_expired` here: PostgreSQL might then run the subquery for each expired row.
    return conn.execute(table.delete().where(tuple_(*table.primary_key).in_(batch))).rowcount


def _get_table(table_name: str) -> Table:
    return load_table_metadata().tables[table_name]
