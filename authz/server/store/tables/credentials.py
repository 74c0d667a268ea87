"""Credentials of local users: passwords, TOTP authenticators, recovery codes and passkeys."""

from collections.abc import Iterable

import msgspec
from sqlalchemy import BigInteger, Column, Connection, Table, Text, bindparam, func, select

from authz.server.store.columns import (
    EncryptedText,
    JsonText,
    build_upsert,
    fetch_all,
    fetch_one,
    table_metadata,
)
from authz.server.store.tables.users import build_user_id_column

passwords = Table(
    "passwords",
    table_metadata,
    build_user_id_column(primary_key=True),
    Column("hash", Text, nullable=False),
)

authenticators = Table(
    "authenticators",
    table_metadata,
    build_user_id_column(primary_key=True),
    Column("secret", EncryptedText, nullable=False),
    Column("last_step", BigInteger, nullable=False),
    Column("created_at", BigInteger, nullable=False),
)

recovery_codes = Table(
    "recovery_codes",
    table_metadata,
    build_user_id_column(primary_key=True),
    # The HMAC of an unused recovery code.
    Column("digest", Text, primary_key=True),
)

passkeys = Table(
    "passkeys",
    table_metadata,
    Column("id", Text, primary_key=True),
    build_user_id_column(index=True),
    Column("name", Text, nullable=False),
    Column("public_key", Text, nullable=False),
    Column("sign_count", BigInteger, nullable=False),
    Column("transports", JsonText, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("last_used_at", BigInteger),
)


class Authenticator(msgspec.Struct, frozen=True, kw_only=True):
    user_id: str
    # The encrypted TOTP secret.
    secret: str
    # The TOTP time step of the last accepted code.
    last_step: int
    created_at: int


class Passkey(msgspec.Struct, frozen=True, kw_only=True):
    # The WebAuthn credential ID.
    id: str
    user_id: str
    name: str
    public_key: str
    # The authenticator's signature counter at the last use.
    sign_count: int
    transports: tuple[str, ...]
    created_at: int
    last_used_at: int | None = None


class SecondFactors(msgspec.Struct, frozen=True):
    """A user's second factors. An instance is truthy if it has an authenticator or a passkey."""

    authenticator: Authenticator | None
    passkeys: list[Passkey]
    recovery_code_count: int

    def __bool__(self) -> bool:
        return bool(self.authenticator or self.passkeys)


def get_password_hash(conn: Connection, user_id: str) -> str | None:
    password_hash: str | None = conn.scalar(select(passwords.c.hash).filter_by(user_id=user_id))
    return password_hash


def set_password_hash(conn: Connection, user_id: str, password_hash: str | None) -> None:
    """Replace the user's password hash, or delete it if `password_hash` is None."""
    conn.execute(passwords.delete().filter_by(user_id=user_id))
    if password_hash is not None:
        conn.execute(passwords.insert().values(user_id=user_id, hash=password_hash))


_SELECT_AUTHENTICATOR = select(authenticators).filter_by(user_id=bindparam("user_id"))
_SELECT_PASSKEYS = (
    select(passkeys)
    .filter_by(user_id=bindparam("user_id"))
    .order_by(passkeys.c.created_at, passkeys.c.id)
)
_COUNT_RECOVERY_CODES = select(func.count()).where(recovery_codes.c.user_id == bindparam("user_id"))


def get_second_factors(conn: Connection, user_id: str) -> SecondFactors:
    return SecondFactors(
        fetch_one(conn, Authenticator, _SELECT_AUTHENTICATOR, user_id=user_id),
        fetch_all(conn, Passkey, _SELECT_PASSKEYS, user_id=user_id),
        conn.scalar(_COUNT_RECOVERY_CODES, {"user_id": user_id}) or 0,
    )


def delete_second_factors(conn: Connection, user_id: str) -> None:
    for table in authenticators, recovery_codes, passkeys:
        conn.execute(table.delete().filter_by(user_id=user_id))


def insert_second_factor(conn: Connection, factor: Authenticator | Passkey) -> bool:
    """Insert `factor`. Return False if the user has an authenticator or the passkey ID exists."""
    table = passkeys if isinstance(factor, Passkey) else authenticators
    statement = build_upsert(conn, table).values(msgspec.structs.asdict(factor))
    return conn.scalar(statement.on_conflict_do_nothing().returning(table.c.user_id)) is not None


def delete_authenticator(conn: Connection, user_id: str) -> bool:
    return conn.execute(authenticators.delete().filter_by(user_id=user_id)).rowcount == 1


def consume_totp_step(conn: Connection, user_id: str, step: int) -> bool:
    """Record `step` as used. Return False if `step` or a later time step was already used."""
    statement = authenticators.update().filter_by(user_id=user_id).values(last_step=step)
    return conn.execute(statement.where(authenticators.c.last_step < step)).rowcount == 1


def set_recovery_codes(conn: Connection, user_id: str, digests: Iterable[str]) -> None:
    """Replace the user's recovery codes with the HMACs in `digests`."""
    conn.execute(recovery_codes.delete().filter_by(user_id=user_id))
    for digest in digests:
        conn.execute(recovery_codes.insert().values(user_id=user_id, digest=digest))


def consume_recovery_code(conn: Connection, user_id: str, digest: str) -> bool:
    """Delete the recovery code whose HMAC is `digest`, and return whether it existed."""
    statement = recovery_codes.delete().filter_by(user_id=user_id, digest=digest)
    return conn.execute(statement).rowcount == 1


def get_passkey(conn: Connection, passkey_id: str) -> Passkey | None:
    return fetch_one(conn, Passkey, select(passkeys).filter_by(id=passkey_id))


def record_passkey_use(conn: Connection, passkey: Passkey, sign_count: int, now: int) -> bool:
    """Store `sign_count`. Return False if `passkey` was deleted or its counter has changed."""
    statement = passkeys.update().filter_by(id=passkey.id, sign_count=passkey.sign_count)
    return conn.execute(statement.values(sign_count=sign_count, last_used_at=now)).rowcount == 1


def delete_passkey(conn: Connection, user_id: str, passkey_id: str) -> bool:
    statement = passkeys.delete().filter_by(user_id=user_id, id=passkey_id)
    return conn.execute(statement).rowcount == 1
