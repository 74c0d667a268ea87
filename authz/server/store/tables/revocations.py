"""Published revocation IDs, with sequence numbers in commit order."""

from collections.abc import Collection
from functools import lru_cache

from sqlalchemy import BigInteger, Column, Connection, Table, Text, bindparam, select

from authz.server.store.columns import table_metadata
from authz.server.store.prepared import PreparedStatement
from authz.server.store.tables import installation

revocations = Table(
    "revocations",
    table_metadata,
    Column("seq", BigInteger, primary_key=True, autoincrement=False),
    # A random value in the feed cursor, which detects a sequence number reused after a restore.
    Column("tag", Text, nullable=False),
    Column("mark", Text, nullable=False, index=True, key="revocation_id"),
    Column("expires_at", BigInteger, nullable=False, index=True),
)


# (seq, tag, revocation_id, expires_at). Rows are tuples, because conversion to records would triple
# the time to load a 1,000-row feed page.
RevocationRow = tuple[int, str, str, int]

_SELECT_PAGE = PreparedStatement(
    select(revocations)
    .where(revocations.c.seq >= bindparam("first_seq"))
    .order_by(revocations.c.seq)
    .limit(bindparam("limit"))
)


def append_revocations(
    conn: Connection, revocation_ids: Collection[str], tag: str, expires_at: int
) -> None:
    """Append `revocation_ids` to the feed, with consecutive sequence numbers."""
    # A PostgreSQL sequence is unsuitable: a lower number could commit after a reader had already
    # read a higher number. The counter row serializes the commits.
    last_seq = installation.increment_counter(conn, "revocations", len(revocation_ids))
    rows = [
        {"seq": seq, "tag": tag, "revocation_id": revocation_id, "expires_at": expires_at}
        for seq, revocation_id in enumerate(revocation_ids, last_seq - len(revocation_ids) + 1)
    ]
    conn.execute(revocations.insert(), rows)


def list_revocations_from(conn: Connection, first_seq: int, limit: int) -> list[RevocationRow]:
    """Return up to `limit` rows in sequence order, starting at `first_seq` inclusive."""
    return _SELECT_PAGE.fetch_tuples(conn, {"first_seq": first_seq, "limit": limit})


def is_any_revoked(conn: Connection, revocation_ids: Collection[str]) -> bool:
    values = {
        f"revocation_id{index}": revocation_id for index, revocation_id in enumerate(revocation_ids)
    }
    return bool(_prepare_revocation_check(*values).fetch_rows(conn, values))


@lru_cache(32)
def _prepare_revocation_check(*parameter_names: str) -> PreparedStatement:
    is_listed = revocations.c.revocation_id.in_([bindparam(name) for name in parameter_names])
    return PreparedStatement(select(revocations.c.seq).where(is_listed).limit(1))


def list_revocation_ids_by_prefix(conn: Connection, prefix: str) -> frozenset[str]:
    """Return the published revocation IDs that start with `prefix`.

    `prefix` must consist of letters and must not end in "z", so that the range is the same in every
    collation.
    """
    upper_bound = prefix[:-1] + chr(ord(prefix[-1]) + 1)
    column = revocations.c.revocation_id
    return frozenset(conn.scalars(select(column).where(column >= prefix, column < upper_bound)))
