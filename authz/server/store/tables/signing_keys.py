"""The keys that sign tokens."""

from typing import Any, Literal

import msgspec
from sqlalchemy import BigInteger, Column, Connection, Table, Text, select

from authz.server.store.columns import (
    EncryptedText,
    JsonText,
    fetch_all,
    table_metadata,
)

signing_keys = Table(
    "signing_keys",
    table_metadata,
    Column("kid", Text, primary_key=True),
    Column("algorithm", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("public_jwk", JsonText, nullable=False),
    Column("private_key", EncryptedText),
    Column("created_at", BigInteger, nullable=False),
    Column("activated_at", BigInteger),
    Column("expires_at", BigInteger),
)


class SigningKey(msgspec.Struct, frozen=True, kw_only=True):
    kid: str
    algorithm: str
    state: Literal["next", "active", "retired"]
    public_jwk: dict[str, Any]
    # The encrypted private key. It is erased on retirement, because a retired key is used only for
    # verification.
    private_key: str | None
    created_at: int
    activated_at: int | None = None
    expires_at: int | None = None


_SELECT_ALL = select(signing_keys).order_by(signing_keys.c.created_at.desc(), signing_keys.c.kid)


def list_published_keys(conn: Connection, now: float) -> list[SigningKey]:
    """Return the unexpired keys in any state, newest first."""
    keys = fetch_all(conn, SigningKey, _SELECT_ALL)
    return [key for key in keys if key.expires_at is None or key.expires_at > now]


def insert_signing_key(conn: Connection, key: SigningKey) -> None:
    conn.execute(signing_keys.insert(), msgspec.structs.asdict(key))


def update_signing_key(conn: Connection, kid: str, **values: object) -> None:
    conn.execute(signing_keys.update().where(signing_keys.c.kid == kid).values(**values))


def delete_signing_key(conn: Connection, kid: str) -> None:
    conn.execute(signing_keys.delete().where(signing_keys.c.kid == kid))
