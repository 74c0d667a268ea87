"""Queries across grants and stored consents: what a user has authorized, by client and resource."""

from functools import lru_cache

import msgspec
from sqlalchemy import Connection, Executable, bindparam, func, literal, select, union_all

from authz.server.store.columns import fetch_all
from authz.server.store.tables.consents import consents
from authz.server.store.tables.grants import Grant, grants


class Authorization(msgspec.Struct, frozen=True):
    client_id: str
    resource: str
    # The number of stored consents, with which the client can obtain a grant without a prompt.
    consent_count: int


_ROWS = union_all(
    select(
        grants.c.client_id, grants.c.resource, grants.c.created_at, literal(0).label("consent")
    ).where(grants.c.user_id == bindparam("user_id"), grants.c.expires_at > bindparam("now")),
    # `+ 0` prevents the query planner from using the index on `expires_at`.
    select(consents.c.client_id, consents.c.resource, literal(0), literal(1)).where(
        consents.c.user_id == bindparam("user_id"), consents.c.expires_at + 0 > bindparam("now")
    ),
).subquery()
_PAIR = _ROWS.c.client_id, _ROWS.c.resource
_SELECT_AUTHORIZATIONS = (
    select(*_PAIR, func.sum(_ROWS.c.consent).label("consent_count"))
    .group_by(*_PAIR)
    .order_by(func.max(_ROWS.c.created_at).desc(), *_PAIR)
    .limit(bindparam("limit"))
    .offset(bindparam("offset"))
)


def list_authorizations(
    conn: Connection, user_id: str, now: int, *, limit: int, offset: int
) -> list[Authorization]:
    """Return the pairs for which the user has an unexpired grant or consent, newest grant first."""
    parameters = {"user_id": user_id, "now": now, "limit": limit, "offset": offset}
    return fetch_all(conn, Authorization, _SELECT_AUTHORIZATIONS, **parameters)


def list_unexpired_grants(
    conn: Connection, /, now: int, *, limit: int | None = None, **filters: str
) -> list[Grant]:
    """Return the grants that match `filters`, newest first, including those not yet redeemed."""
    return fetch_all(conn, Grant, _build_grant_query(limit, *filters), now=now, **filters)


@lru_cache(32)
def _build_grant_query(limit: int | None, *filter_keys: str) -> Executable:
    return (
        select(grants)
        .filter_by(**{key: bindparam(key) for key in filter_keys})
        .where(grants.c.expires_at > bindparam("now"))
        .order_by(grants.c.created_at.desc(), grants.c.id.desc())
        .limit(limit)
    )
