"""Grants: one row per authorization, from its authorization code to its last refresh token."""

import os
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from sqlalchemy import BigInteger, Column, Connection, Index, Table, Text, bindparam, select

from authz.common.devices import UNKNOWN_DEVICE, Device
from authz.server.store.columns import (
    JsonText,
    fetch_one,
    insert_row,
    set_fill_factor,
    table_metadata,
)
from authz.server.store.database import Database
from authz.server.store.pagination import Listing
from authz.server.store.prepared import KeyListSelect, PreparedStatement
from authz.server.store.tables.users import User, users

# The prefix of a workload's subject and client ID. No other ID has this prefix.
WORKLOAD_ID_PREFIX = "workload:"

grants = Table(
    "grants",
    table_metadata,
    Column("id", Text, primary_key=True),
    Column("person_id", Text, nullable=False, key="user_id"),
    Column("client_id", Text, nullable=False),
    Column("resource", Text, nullable=False),
    Column("scopes", JsonText, nullable=False),
    Column("terms", JsonText, nullable=False, key="parameters"),
    Column("code_hash", Text),
    Column("auth_method", Text),
    Column("dpop_key", Text, key="dpop_jkt"),
    Column("bound_from", BigInteger),
    Column("generation", BigInteger, nullable=False),
    Column("secret_hash", Text),
    Column("rotations", JsonText, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("last_used_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    # A lower bound of `expires_at`, by which `purge_grants` finds expired grants. Every refresh
    # changes `expires_at`, and an index on that column would triple the pages that it writes.
    Column("min_expires_at", BigInteger, nullable=False, server_default="0", index=True),
    Index(None, "created_at", "id"),
    Index(None, "user_id", "created_at", "id"),
    Index(None, "client_id", "created_at", "id"),
)
set_fill_factor(grants, 90)


class AuthorizationParameters(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The parameters of the authorization request that apply for the lifetime of the grant."""

    redirect_uri: str | None = None
    code_challenge: str | None = None
    auth_time: int | None = None
    # Scopes that were requested but not granted. Some clients request these scopes again on every
    # refresh.
    denied_scopes: tuple[str, ...] = msgspec.field(default=(), name="withheld")
    # The granted OpenID Connect scopes, which access tokens do not contain.
    oidc_scopes: tuple[str, ...] = msgspec.field(default=(), name="identity")
    # The `nonce` parameter of an OpenID Connect request.
    nonce: str | None = None
    # Whether the request had the scope `offline_access`, which asks for a refresh token.
    offline_access: bool = False
    # The latest generation whose refresh token was sent to a retry within the grace period.
    resent_generation: int | None = None
    # The browser that consented or, in the device flow, the program that requested the codes.
    device: Device | None = None
    # For an assertion, the start of the permission by which it was accepted.
    permission_prefix: tuple[str, ...] = ()


class Grant(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    user_id: str
    client_id: str
    resource: str
    scopes: tuple[str, ...]
    # The stored parameters of the authorization request.
    parameters: AuthorizationParameters = AuthorizationParameters()
    # The HMAC of the authorization code.
    code_hash: str | None = None
    # The client authentication method at code redemption. A refresh must not use a weaker method.
    auth_method: str | None = None
    # The JWK thumbprint of the key to which the refresh tokens are bound (RFC 9449 §5).
    dpop_jkt: str | None = None
    # The first generation whose refresh token is bound to `dpop_jkt`.
    bound_from: int | None = None
    # 0 until the code is redeemed, then incremented by each refresh token rotation.
    generation: int = 0
    # The HMAC of the current refresh token's secret.
    secret_hash: str | None = None
    # The timestamp and salt of each rotation within the grace period, oldest first.
    rotations: tuple[tuple[float, str], ...] = ()
    created_at: int
    last_used_at: int
    expires_at: int

    @property
    def device(self) -> Device:
        return self.parameters.device or UNKNOWN_DEVICE


_SELECT_BY_ID = PreparedStatement(select(grants).where(grants.c.id == bindparam("id")))
_SELECT_WITH_USERS = KeyListSelect(
    select(grants, users).join_from(grants, users, grants.c.user_id == users.c.id), grants.c.id
)
_UPDATE_IF_GENERATION_MATCHES = PreparedStatement(
    grants.update().where(
        grants.c.id == bindparam("grant_id"), grants.c.generation == bindparam("from_generation")
    )
)


def generate_grant_id(now: float) -> str:
    """Return a grant ID that consists of the timestamp `now` and 56 random bits.

    The timestamp comes first, so that consecutive grants share pages in the four indexes that
    contain the ID. The ID is not a credential: each authorization code and refresh token has its
    own secret.
    """
    return f"g_{int(now * 256) % 2**40:010x}{os.urandom(7).hex()}"


def get_grant(conn: Connection, grant_id: str) -> Grant | None:
    return fetch_one(conn, Grant, _SELECT_BY_ID, id=grant_id)


def get_grants_with_users(
    conn: Connection, grant_ids: Sequence[str]
) -> dict[str, tuple[Grant, User]]:
    """Return each existing grant and its user, by grant ID."""
    grants_with_users = {}
    for row in _SELECT_WITH_USERS.fetch_rows(conn, grant_ids):
        grant = msgspec.convert(row, Grant)
        # SQLAlchemy appends "_1" to the keys of the user columns that the grants table also has.
        row["id"], row["created_at"] = row["id_1"], row["created_at_1"]
        grants_with_users[grant.id] = grant, msgspec.convert(row, User)
    return grants_with_users


def insert_grant(conn: Connection, grant: Grant) -> None:
    insert_row(conn, grants, msgspec.structs.asdict(grant) | {"min_expires_at": grant.expires_at})


def increment_generation(conn: Connection, grant: Grant, /, **values: Any) -> bool:
    """Increment the grant's generation and set the columns in `values`.

    Return False if the grant was rotated or revoked after `grant` was read.
    """
    return _UPDATE_IF_GENERATION_MATCHES.execute_write(conn, _bind_increment(grant, values)) == 1


def commit_generation_increment(db: Database, grant: Grant, /, **values: Any) -> bool:
    """Like `increment_generation`, in a separate transaction."""
    return db.run_write(_UPDATE_IF_GENERATION_MATCHES, _bind_increment(grant, values)) == 1


def mark_token_resent(conn: Connection, grant: Grant) -> None:
    """Set `resent_generation` to the generation of `grant`, unless the grant was rotated since."""
    parameters = msgspec.structs.replace(grant.parameters, resent_generation=grant.generation)
    values = {"grant_id": grant.id, "from_generation": grant.generation, "parameters": parameters}
    _UPDATE_IF_GENERATION_MATCHES.execute_write(conn, values)


def _bind_increment(grant: Grant, values: dict[str, Any]) -> dict[str, Any]:
    condition = {"grant_id": grant.id, "from_generation": grant.generation}
    parameters = condition | values | {"generation": grant.generation + 1}
    # The bound must follow a reduced expiry. At redemption, raising it saves the purge an update.
    if "expires_at" in values and (values["expires_at"] < grant.expires_at or not grant.generation):
        parameters["min_expires_at"] = values["expires_at"]
    return parameters


def build_listing(now: float, **filters: str | Collection[str] | None) -> Listing[Grant]:
    """Select the redeemed, unexpired grants, newest first.

    `filters` maps column keys to a required value or to the allowed values. None is ignored.
    """
    statement = select(grants).where(grants.c.generation > 0, grants.c.expires_at > int(now))
    for key, value in filters.items():
        if value is not None:
            values = [value] if isinstance(value, str) else value
            statement = statement.where(grants.c[key].in_(values))
    return Listing(Grant, statement, (grants.c.created_at, grants.c.id), is_descending=True)


def list_active_grants(
    conn: Connection,
    now: float,
    *,
    limit: int | None = None,
    **filters: str | Collection[str] | None,
) -> list[Grant]:
    """Return up to `limit` of the grants that `build_listing` selects with `filters`."""
    return build_listing(now, **filters).fetch_rows(conn, limit)


def list_surplus_grant_ids(conn: Connection, client_id: str, batch_size: int) -> Sequence[str]:
    """Return up to `batch_size` IDs of the client's grants, omitting its newest `batch_size`."""
    statement = select(grants.c.id).filter_by(client_id=client_id)
    statement = statement.order_by(grants.c.created_at.desc(), grants.c.id.desc())
    return conn.scalars(statement.offset(batch_size).limit(batch_size)).all()


def delete_grants(
    conn: Connection, grant_ids: Sequence[str] | None = None, /, **filters: str
) -> Sequence[Any]:
    """Delete the grants whose columns equal the values in `filters`, among `grant_ids` if given.

    Return a row of `id`, `user_id`, `client_id`, `resource` and `scopes` for each deleted grant.
    """
    columns = (
        grants.c.id,
        grants.c.user_id,
        grants.c.client_id,
        grants.c.resource,
        grants.c.scopes,
    )
    statement = grants.delete().filter_by(**filters)
    if grant_ids is not None:
        statement = statement.where(grants.c.id.in_(grant_ids))
    return conn.execute(statement.returning(*columns)).all()


def purge_grants(conn: Connection, cutoff: int, limit: int) -> tuple[int, int]:
    """Like `expiry.purge_batch`. Raise `min_expires_at` of the checked grants that remain."""
    # With SKIP LOCKED, concurrent purges select different rows and never wait for a locked row.
    batch = select(grants.c.id).where(grants.c.min_expires_at < cutoff).limit(limit)
    grant_ids = conn.scalars(batch.with_for_update(skip_locked=True)).all()
    is_checked = grants.c.id.in_(grant_ids)
    result = conn.execute(grants.delete().where(is_checked, grants.c.expires_at < cutoff))
    conn.execute(grants.update().where(is_checked).values(min_expires_at=grants.c.expires_at))
    return len(grant_ids), result.rowcount
