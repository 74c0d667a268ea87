"""External identities: users whom an identity provider or a host application authenticates.

Each row also stores the latest claims about the user. The SQL name of the table is `outsiders`.
"""

from collections.abc import Collection
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Table,
    Text,
    UniqueConstraint,
    bindparam,
    false,
    select,
)

from authz.server.store.columns import (
    EncryptedText,
    JsonText,
    fetch_all,
    fetch_one,
    insert_record_if_absent,
    table_metadata,
)
from authz.server.store.prepared import PreparedStatement
from authz.server.store.tables.users import build_user_id_column, users

external_identities = Table(
    "outsiders",
    table_metadata,
    build_user_id_column(primary_key=True),
    Column("issuer", Text, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("facts", JsonText, nullable=False, key="upstream_claims"),
    Column("given_groups", JsonText, nullable=False),
    Column("given_admin", Boolean, nullable=False),
    Column("rules", Text, index=True, key="access_rules_hash"),
    Column("credential", EncryptedText),
    Column("client_id", Text),
    Column("vouched_at", BigInteger, nullable=False, key="verified_at"),
    Column("asserted_at", BigInteger, nullable=False),
    Column("turn", Text, key="lease_id"),
    Column("turn_ends", BigInteger, nullable=False, key="lease_expires_at"),
    Column("given_auditor", Boolean, nullable=False, server_default=false()),
    Column("scim_state", JsonText),
    Column("disabled_by_scim", Boolean, nullable=False, server_default=false()),
    UniqueConstraint("issuer", "tenant", "subject"),
)


class ExternalSubject(msgspec.Struct, frozen=True):
    """The unique key of an external identity."""

    # The issuer URL. A non-default claim mapping is appended after "#", which no issuer contains.
    issuer: str
    tenant: str
    subject: str


class UpstreamClaims(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The provider's claims, unmapped, so that new settings apply without querying the provider."""

    # The `sub` claim, even if another claim is configured as the subject.
    sub: str | None = None
    # The user's login name or email address at the provider, from which the username is derived.
    handle: str | None = None
    name: str | None = None
    # The email addresses that the provider has verified, with the primary address first.
    emails: tuple[str, ...] = ()
    unverified_email: str | None = None
    # The domains that `allow.domains` is matched against.
    domains: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    # The claim that supplied `groups`. The same group name in another claim is a different group.
    groups_claim: str | None = None
    # The user's GitHub organisations.
    organisations: tuple[str, ...] = ()
    # True if the provider omitted the groups because their count exceeds the provider's limit.
    too_many_groups: bool = False
    # True if the provider's UserInfo endpoint did not accept the user's access token.
    is_userinfo_denied: bool = False
    # The timestamp at which the provider revoked the user's access, or 0 if the provider's latest
    # response did not revoke access.
    revoked_at: int = msgspec.field(default=0, name="withdrawn_at")


class ScimState(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The provider's SCIM data about a user, unmapped. It is derived from the SCIM resources."""

    # False if the SCIM user is deactivated or deleted.
    is_active: bool = True
    name: str | None = None
    email: str | None = None
    # The `displayName` and the `externalId` values of the user's groups.
    group_names: tuple[str, ...] = ()
    group_ids: tuple[str, ...] = ()
    # The same values of the groups from which the user was removed. They override the claims.
    removed_groups: tuple[str, ...] = ()

    @property
    def groups(self) -> set[str]:
        return {*self.group_names, *self.group_ids}


class ExternalIdentity(msgspec.Struct, frozen=True, kw_only=True):
    user_id: str
    issuer: str
    tenant: str
    subject: str
    # The latest claims from the provider.
    upstream_claims: UpstreamClaims = UpstreamClaims()
    # The groups and roles that were mapped from the claims and from `scim_state`. An operator may
    # have assigned additional groups or roles to the user.
    given_groups: tuple[str, ...] = ()
    given_admin: bool = False
    given_auditor: bool = False
    # None unless the user has been provisioned with SCIM.
    scim_state: ScimState | None = None
    # True if only SCIM disabled the user, in which case a SCIM reactivation enables the user.
    disabled_by_scim: bool = False
    # A hash of the provider's access rules that authorized the user, or None if no rules apply.
    access_rules_hash: str | None = None
    # The encrypted provider tokens that are used for revalidation.
    credential: str | None = None
    # The server's client ID at the provider, to which `credential` was issued.
    client_id: str | None = None
    # When the provider last returned the complete claims.
    verified_at: int = 0
    # When the provider signed its latest assertion about the user.
    asserted_at: int = 0
    # The lease of the request that is revalidating the user. Another request may acquire the lease
    # after `lease_expires_at`.
    lease_id: str | None = None
    lease_expires_at: int = 0

    @property
    def external_subject(self) -> ExternalSubject:
        return ExternalSubject(self.issuer, self.tenant, self.subject)


_SELECT_BY_USER_ID = PreparedStatement(
    select(external_identities).where(external_identities.c.user_id == bindparam("id"))
)


def get_identity(conn: Connection, user_id: str) -> ExternalIdentity | None:
    return fetch_one(conn, ExternalIdentity, _SELECT_BY_USER_ID, id=user_id)


def get_identities_by_user_id(
    conn: Connection, user_ids: Collection[str]
) -> dict[str, ExternalIdentity]:
    if not user_ids:
        return {}
    statement = select(external_identities).where(external_identities.c.user_id.in_(user_ids))
    return {identity.user_id: identity for identity in fetch_all(conn, ExternalIdentity, statement)}


def find_identity_by_subject(
    conn: Connection, external_subject: ExternalSubject
) -> ExternalIdentity | None:
    statement = select(external_identities).filter_by(**msgspec.structs.asdict(external_subject))
    return fetch_one(conn, ExternalIdentity, statement)


def has_tenant_identities(conn: Connection, issuer: str) -> bool:
    """Return whether an identity of `issuer` has a tenant."""
    columns = external_identities.c
    statement = select(columns.tenant).where(columns.issuer == issuer, columns.tenant > "")
    return conn.scalar(statement.order_by(columns.tenant).limit(1)) is not None


def list_disabled_identities_with_other_mapping(
    conn: Connection, external_subject: ExternalSubject
) -> list[ExternalIdentity]:
    """Return the disabled users' identities with the same issuer but another claim mapping."""
    issuer = external_subject.issuer.partition("#")[0]
    issuer_column = external_identities.c.issuer
    statement = (
        select(external_identities)
        .join(users)
        .where(users.c.disabled, issuer_column != external_subject.issuer)
    )
    has_same_issuer = issuer_column.concat("#").startswith(f"{issuer}#", autoescape=True)
    return fetch_all(conn, ExternalIdentity, statement.where(has_same_issuer))


def insert_identity(conn: Connection, identity: ExternalIdentity) -> bool:
    """Insert `identity`. Return False if its user or external subject already has a row."""
    return insert_record_if_absent(conn, external_identities, identity)


def update_identity(conn: Connection, user_id: str, /, **values: Any) -> None:
    conn.execute(external_identities.update().filter_by(user_id=user_id).values(values))


def update_identity_if_unchanged(
    conn: Connection, identity: ExternalIdentity, /, **values: Any
) -> bool:
    """Set the columns in `values`, and return whether the row was updated.

    The row is not updated if the user signed in, or a lease was acquired or released, after
    `identity` was read.
    """
    statement = external_identities.update().filter_by(
        user_id=identity.user_id, lease_id=identity.lease_id, verified_at=identity.verified_at
    )
    return conn.execute(statement.values(values)).rowcount == 1


def list_identities_with_stale_rules(
    conn: Connection, current_hashes: list[str], limit: int
) -> list[ExternalIdentity]:
    """Return up to `limit` identities whose `access_rules_hash` is not in `current_hashes`."""
    hash_column = external_identities.c.access_rules_hash
    statement = select(external_identities).where(
        hash_column.is_not(None), hash_column.not_in(current_hashes)
    )
    return fetch_all(conn, ExternalIdentity, statement.limit(limit))
