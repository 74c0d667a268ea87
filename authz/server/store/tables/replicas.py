"""The running server processes, as of their latest heartbeats."""

import msgspec
from sqlalchemy import BigInteger, Column, Connection, Table, Text, select

from authz.server.store.columns import JsonText, build_upsert, fetch_all, table_metadata

replicas = Table(
    "replicas",
    table_metadata,
    Column("host", Text, primary_key=True),
    Column("pid", BigInteger, primary_key=True),
    Column("key_file", Text),
    Column("master_ids", JsonText, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
)


class Replica(msgspec.Struct, frozen=True, kw_only=True):
    host: str
    pid: int
    # The path of the master key file, or None if the keys do not come from a file.
    key_file: str | None
    # The IDs of the master keys that the process has loaded.
    master_ids: tuple[str, ...]
    expires_at: int


def upsert_replica(conn: Connection, replica: Replica) -> None:
    row = msgspec.structs.asdict(replica)
    statement = build_upsert(conn, replicas).values(row)
    conn.execute(statement.on_conflict_do_update(index_elements=replicas.primary_key, set_=row))


def delete_replica(conn: Connection, host: str, pid: int) -> None:
    conn.execute(replicas.delete().filter_by(host=host, pid=pid))


def list_active_replicas(conn: Connection, now: float) -> list[Replica]:
    return fetch_all(conn, Replica, select(replicas).where(replicas.c.expires_at > int(now)))
