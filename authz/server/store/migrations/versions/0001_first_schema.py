"""The first schema."""

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKeyConstraint,
    Integer,
    PrimaryKeyConstraint,
    Text,
    UniqueConstraint,
)

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "approvals",
        Column("id", Text, nullable=False),
        Column("binding", Text, nullable=False),
        Column("subject", Text, nullable=False),
        Column("username", Text, nullable=True),
        Column("actor", Text, nullable=True),
        Column("client_id", Text, nullable=False),
        Column("client_name", Text, nullable=False),
        Column("grant_id", Text, nullable=True),
        Column("resource", Text, nullable=False),
        Column("approver_group", Text, nullable=True),
        Column("method", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("sealed_call", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("step", BigInteger, nullable=False),
        Column("approver_id", Text, nullable=True),
        Column("approver_name", Text, nullable=True),
        Column("created_at", BigInteger, nullable=False),
        Column("decided_at", BigInteger, nullable=True),
        Column("expires_at", BigInteger, nullable=False),
        PrimaryKeyConstraint("id", name="pk_approvals"),
    )
    op.create_index("ix_approvals_approver_group", "approvals", ["approver_group"])
    op.create_index("ix_approvals_expires_at", "approvals", ["expires_at"])
    op.create_index("ix_approvals_subject", "approvals", ["subject"])
    op.create_table(
        "audit",
        Column("id", BigInteger().with_variant(Integer(), "sqlite"), nullable=False),
        Column("at", BigInteger, nullable=False),
        Column("event", Text, nullable=False),
        Column("actor", Text, nullable=False),
        Column("address", Text, nullable=True),
        Column("person_id", Text, nullable=True),
        Column("client_id", Text, nullable=True),
        Column("resource", Text, nullable=True),
        Column("detail", Text, nullable=False),
        PrimaryKeyConstraint("id", name="pk_audit"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_audit_at", "audit", ["at"])
    op.create_index("ix_audit_client_id_id", "audit", ["client_id", "id"])
    op.create_index("ix_audit_event_id", "audit", ["event", "id"])
    op.create_index("ix_audit_person_id_id", "audit", ["person_id", "id"])
    op.create_table(
        "clients",
        Column("id", Text, nullable=False),
        Column("kind", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("mark", Text, nullable=False),
        Column("approved", Boolean, nullable=False),
        Column("blocked", Boolean, nullable=False),
        Column("registration", Text, nullable=True),
        Column("copy", Text, nullable=True),
        Column("allowance", Text, nullable=False),
        Column("secrets", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("last_used_at", BigInteger, nullable=True),
        Column("expires_at", BigInteger, nullable=True),
        PrimaryKeyConstraint("id", name="pk_clients"),
    )
    op.create_index("ix_clients_created_at_id", "clients", ["created_at", "id"])
    op.create_index("ix_clients_expires_at", "clients", ["expires_at"])
    op.create_index("ix_clients_kind_created_at_id", "clients", ["kind", "created_at", "id"])
    op.create_table(
        "consents",
        Column("person_id", Text, nullable=False),
        Column("context", Text, nullable=False),
        Column("client_id", Text, nullable=False),
        Column("resource", Text, nullable=False),
        Column("scopes", Text, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        PrimaryKeyConstraint("person_id", "context", name="pk_consents"),
    )
    op.create_index("ix_consents_client_id", "consents", ["client_id"])
    op.create_index("ix_consents_expires_at", "consents", ["expires_at"])
    op.create_table(
        "counters",
        Column("name", Text, nullable=False),
        Column("value", BigInteger, nullable=False),
        PrimaryKeyConstraint("name", name="pk_counters"),
    )
    op.create_table(
        "grants",
        Column("id", Text, nullable=False),
        Column("person_id", Text, nullable=False),
        Column("client_id", Text, nullable=False),
        Column("resource", Text, nullable=False),
        Column("scopes", Text, nullable=False),
        Column("terms", Text, nullable=False),
        Column("code_hash", Text, nullable=True),
        Column("auth_method", Text, nullable=True),
        Column("dpop_key", Text, nullable=True),
        Column("bound_from", BigInteger, nullable=True),
        Column("generation", BigInteger, nullable=False),
        Column("secret_hash", Text, nullable=True),
        Column("rotations", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("last_used_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        PrimaryKeyConstraint("id", name="pk_grants"),
    )
    op.create_index(
        "ix_grants_client_id_created_at_id", "grants", ["client_id", "created_at", "id"]
    )
    op.create_index("ix_grants_created_at_id", "grants", ["created_at", "id"])
    op.create_index("ix_grants_expires_at", "grants", ["expires_at"])
    op.create_index(
        "ix_grants_person_id_created_at_id", "grants", ["person_id", "created_at", "id"]
    )
    op.create_table(
        "installation",
        Column("id", BigInteger, autoincrement=False, nullable=False),
        Column("issuer", Text, nullable=False),
        Column("master_id", Text, nullable=False),
        Column("root_secret", Text, nullable=False),
        Column("longest_ttl", BigInteger, nullable=False),
        PrimaryKeyConstraint("id", name="pk_installation"),
    )
    op.create_table(
        "people",
        Column("id", Text, nullable=False),
        Column("username", Text, nullable=False),
        Column("source", Text, nullable=False),
        Column("name", Text, nullable=True),
        Column("email", Text, nullable=True),
        Column("groups", Text, nullable=False),
        Column("admin", Boolean, nullable=False),
        Column("disabled", Boolean, nullable=False),
        Column("mark", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("signed_in_at", BigInteger, nullable=True),
        PrimaryKeyConstraint("id", name="pk_people"),
        UniqueConstraint("username", name="uq_people_username"),
    )
    op.create_index("ix_people_admin", "people", ["admin"])
    op.create_table(
        "replicas",
        Column("host", Text, nullable=False),
        Column("pid", BigInteger, nullable=False),
        Column("key_file", Text, nullable=True),
        Column("master_ids", Text, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        PrimaryKeyConstraint("host", "pid", name="pk_replicas"),
    )
    op.create_table(
        "revocations",
        Column("seq", BigInteger, autoincrement=False, nullable=False),
        Column("tag", Text, nullable=False),
        Column("mark", Text, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        PrimaryKeyConstraint("seq", name="pk_revocations"),
    )
    op.create_index("ix_revocations_expires_at", "revocations", ["expires_at"])
    op.create_index("ix_revocations_mark", "revocations", ["mark"])
    op.create_table(
        "signing_keys",
        Column("kid", Text, nullable=False),
        Column("algorithm", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("public_jwk", Text, nullable=False),
        Column("private_key", Text, nullable=True),
        Column("created_at", BigInteger, nullable=False),
        Column("activated_at", BigInteger, nullable=True),
        Column("expires_at", BigInteger, nullable=True),
        PrimaryKeyConstraint("kid", name="pk_signing_keys"),
    )
    op.create_table(
        "throttles",
        Column("key", Text, nullable=False),
        Column("attempts", BigInteger, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        PrimaryKeyConstraint("key", name="pk_throttles"),
    )
    op.create_index("ix_throttles_expires_at", "throttles", ["expires_at"])
    op.create_table(
        "tickets",
        Column("id", Text, nullable=False),
        Column("kind", Text, nullable=False),
        Column("person_id", Text, nullable=True),
        Column("payload", Text, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        PrimaryKeyConstraint("id", name="pk_tickets"),
    )
    op.create_index("ix_tickets_expires_at", "tickets", ["expires_at"])
    op.create_index("ix_tickets_person_id", "tickets", ["person_id"])
    op.create_table(
        "authenticators",
        Column("person_id", Text, nullable=False),
        Column("secret", Text, nullable=False),
        Column("last_step", BigInteger, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        ForeignKeyConstraint(
            ["person_id"], ["people.id"], name="fk_authenticators_person_id", ondelete="CASCADE"
        ),
        PrimaryKeyConstraint("person_id", name="pk_authenticators"),
    )
    op.create_table(
        "outsiders",
        Column("person_id", Text, nullable=False),
        Column("issuer", Text, nullable=False),
        Column("tenant", Text, nullable=False),
        Column("subject", Text, nullable=False),
        Column("facts", Text, nullable=False),
        Column("given_groups", Text, nullable=False),
        Column("given_admin", Boolean, nullable=False),
        Column("rules", Text, nullable=True),
        Column("credential", Text, nullable=True),
        Column("client_id", Text, nullable=True),
        Column("vouched_at", BigInteger, nullable=False),
        Column("asserted_at", BigInteger, nullable=False),
        Column("turn", Text, nullable=True),
        Column("turn_ends", BigInteger, nullable=False),
        ForeignKeyConstraint(
            ["person_id"], ["people.id"], name="fk_outsiders_person_id", ondelete="CASCADE"
        ),
        PrimaryKeyConstraint("person_id", name="pk_outsiders"),
        UniqueConstraint("issuer", "tenant", "subject", name="uq_outsiders_issuer_tenant_subject"),
    )
    op.create_index("ix_outsiders_rules", "outsiders", ["rules"])
    op.create_table(
        "passkeys",
        Column("id", Text, nullable=False),
        Column("person_id", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("public_key", Text, nullable=False),
        Column("sign_count", BigInteger, nullable=False),
        Column("transports", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("last_used_at", BigInteger, nullable=True),
        ForeignKeyConstraint(
            ["person_id"], ["people.id"], name="fk_passkeys_person_id", ondelete="CASCADE"
        ),
        PrimaryKeyConstraint("id", name="pk_passkeys"),
    )
    op.create_index("ix_passkeys_person_id", "passkeys", ["person_id"])
    op.create_table(
        "passwords",
        Column("person_id", Text, nullable=False),
        Column("hash", Text, nullable=False),
        ForeignKeyConstraint(
            ["person_id"], ["people.id"], name="fk_passwords_person_id", ondelete="CASCADE"
        ),
        PrimaryKeyConstraint("person_id", name="pk_passwords"),
    )
    op.create_table(
        "recovery_codes",
        Column("person_id", Text, nullable=False),
        Column("digest", Text, nullable=False),
        ForeignKeyConstraint(
            ["person_id"], ["people.id"], name="fk_recovery_codes_person_id", ondelete="CASCADE"
        ),
        PrimaryKeyConstraint("person_id", "digest", name="pk_recovery_codes"),
    )
    op.create_table(
        "sessions",
        Column("digest", Text, nullable=False),
        Column("person_id", Text, nullable=False),
        Column("method", Text, nullable=False),
        Column("purpose", Text, nullable=False),
        Column("address", Text, nullable=True),
        Column("auth_time", BigInteger, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        ForeignKeyConstraint(
            ["person_id"], ["people.id"], name="fk_sessions_person_id", ondelete="CASCADE"
        ),
        PrimaryKeyConstraint("digest", name="pk_sessions"),
    )
    op.create_index("ix_sessions_expires_at", "sessions", ["expires_at"])
    op.create_index("ix_sessions_person_id", "sessions", ["person_id"])
