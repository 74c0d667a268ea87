"""Reduces the pages that a refresh writes: the purge index of grants, and clients' later uses.

Existing grants get 0 for `min_expires_at`, which the purge raises in the background. Updating them
here would block the replicas that are serving.
"""

from alembic import op
from sqlalchemy import BigInteger, Column, PrimaryKeyConstraint, Text

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column(
        "grants", Column("min_expires_at", BigInteger, nullable=False, server_default="0")
    )
    op.drop_index("ix_grants_expires_at", "grants")
    op.create_index("ix_grants_min_expires_at", "grants", ["min_expires_at"])
    op.create_table(
        "client_uses",
        Column("client_id", Text, nullable=False),
        Column("used_at", BigInteger, nullable=False),
        PrimaryKeyConstraint("client_id", name="pk_client_uses"),
        sqlite_with_rowid=False,
    )
    if op.get_bind().dialect.name == "postgresql":
        op.execute("ALTER TABLE grants SET (fillfactor = 90)")
        op.execute("ALTER TABLE client_uses SET (fillfactor = 50)")
