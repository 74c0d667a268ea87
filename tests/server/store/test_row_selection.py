"""Each SQL statement reads or changes only the selected rows, even if similar rows exist."""

from msgspec.structs import replace

from authz.server.store import expiry, revocation_ids
from authz.server.store.tables import (
    approvals,
    clients,
    consents,
    credentials,
    external_identities,
    grants,
    installation,
    rate_limits,
    replicas,
    revocations,
    sessions,
    signing_keys,
    tickets,
    users,
)

NOW, EXPIRES_AT = 100, 200
ROW_IDS = ("a", "b")


def wrap_in_transaction(test_body):
    """Return a test that inserts users a and b, then calls `test_body` in the same transaction."""

    def run_test_body(conn):
        for row_id in ROW_IDS:
            users.insert_user(
                conn, users.User(id=row_id, username=row_id, revocation_id=row_id, created_at=0)
            )
        test_body(conn)

    return lambda make_auth_server: make_auth_server().container.db.run_transaction(run_test_body)


def get_sorted_ids(rows):
    return sorted(row.id for row in rows)


@wrap_in_transaction
def test_user_and_revocation_id_statements_affect_only_selected_rows(conn):
    users.update_user(conn, "b", name="B", groups=("editors",))

    assert revocation_ids.replace_revocation_id(conn, "user", "b", "new") == "b"
    assert [revocation_ids.lock_revocation_id(conn, "user", row_id) for row_id in ROW_IDS] == [
        "a",
        "new",
    ]
    assert not revocation_ids.has_owner(conn, "user", "c")
    assert [users.get_user(conn, row_id).name for row_id in ROW_IDS] == [None, "B"]
    assert (
        users.lock_user(conn, "b")
        == users.get_user_by_username(conn, "b")
        == users.get_user(conn, "b")
    )
    for filters in {"search": "B"}, {"groups": ["editors"]}:
        assert get_sorted_ids(users.build_listing(conn, **filters).fetch_rows(conn, 9)) == ["b"]
    assert get_sorted_ids(users.build_listing(conn).fetch_rows(conn, 9, after="a")) == ["b"]
    users.delete_user(conn, "b")
    assert get_sorted_ids(users.build_listing(conn).fetch_rows(conn, 9)) == ["a"]


@wrap_in_transaction
def test_credential_statements_affect_only_selected_rows(conn):
    for row_id in ROW_IDS:
        passkey = credentials.Passkey(
            id=row_id,
            user_id=row_id,
            name="",
            public_key="",
            sign_count=0,
            transports=(),
            created_at=0,
        )
        authenticator = credentials.Authenticator(
            user_id=row_id, secret="", last_step=0, created_at=0
        )
        insert_results = [
            credentials.insert_second_factor(conn, factor)
            for factor in (passkey, authenticator, passkey)
        ]
        assert insert_results == [True, True, False]
        credentials.set_password_hash(conn, row_id, f"hash {row_id}")
        credentials.set_recovery_codes(conn, row_id, ["same", "other"])
    other_user_factors = credentials.get_second_factors(conn, "a")

    assert [credentials.get_password_hash(conn, row_id) for row_id in ROW_IDS] == [
        "hash a",
        "hash b",
    ]
    assert (
        get_sorted_ids(other_user_factors.passkeys),
        other_user_factors.recovery_code_count,
    ) == (["a"], 2)
    assert credentials.get_passkey(conn, "b") == passkey
    assert [credentials.record_passkey_use(conn, passkey, 1, NOW) for _ in range(2)] == [
        True,
        False,
    ]
    assert [credentials.consume_totp_step(conn, "b", 5) for _ in range(2)] == [True, False]
    assert [credentials.consume_recovery_code(conn, "b", "same") for _ in range(2)] == [True, False]
    assert [credentials.delete_authenticator(conn, "b") for _ in range(2)] == [True, False]
    assert not credentials.delete_passkey(conn, "b", "a")
    credentials.delete_second_factors(conn, "b")
    assert credentials.get_second_factors(conn, "a") == other_user_factors


@wrap_in_transaction
def test_session_statements_affect_only_selected_rows(conn):
    common_fields = {"method": "password", "purpose": "", "address": None, "auth_time": 0}
    for digest in "a1", "b1", "b2":
        session = sessions.Session(
            digest=digest, user_id=digest[0], expires_at=EXPIRES_AT, **common_fields
        )
        sessions.insert_session(conn, session)

    sessions.update_session(conn, "b2", method="totp")
    sessions.delete_user_sessions(conn, "b", except_digest="b2")

    assert sessions.list_user_sessions(conn, "b", NOW, 9) == [replace(session, method="totp")]
    assert sessions.find_session_with_user(conn, "a1", NOW)[0].method == "password"
    assert (
        sessions.find_session_with_user(conn, "b1", NOW)
        is sessions.find_session_with_user(conn, "a1", EXPIRES_AT)
        is None
    )
    assert sessions.list_user_sessions(conn, "a", EXPIRES_AT, 9) == []


@wrap_in_transaction
def test_one_time_record_rate_limit_and_consent_statements_affect_only_selected_rows(conn):
    for row_id in ROW_IDS:
        tickets.insert_one_time_record(
            conn, tickets.OneTimeRecord(id=row_id, kind="link", expires_at=EXPIRES_AT)
        )
        rate_limits.record_attempt(conn, row_id, NOW, EXPIRES_AT - NOW)
    consent_fields = {
        "client_id": "c",
        "resource": "r",
        "scopes": ["read"],
        "expires_at": EXPIRES_AT,
    }
    consents.upsert_consent(conn, consents.Consent(user_id="a", context="x", **consent_fields))

    for mismatched_arguments in ("other", "a", NOW), ("link", "c", NOW), ("link", "a", EXPIRES_AT):
        assert (
            tickets.get_one_time_record(conn, *mismatched_arguments)
            is tickets.consume_one_time_record(conn, *mismatched_arguments)
            is None
        )
    rate_limits.reset_attempts(conn, "b")
    assert rate_limits.get_current_window(conn, "a", NOW).attempts == 1
    assert (
        rate_limits.get_current_window(conn, "b", NOW)
        is rate_limits.get_current_window(conn, "a", EXPIRES_AT)
        is None
    )
    assert consents.get_consented_scopes(conn, "a", "x", NOW) == ["read"]
    for mismatched_arguments in ("b", "x", NOW), ("a", "y", NOW), ("a", "x", EXPIRES_AT):
        assert consents.get_consented_scopes(conn, *mismatched_arguments) is None


@wrap_in_transaction
def test_grant_statements_affect_only_selected_rows(conn):
    common_fields = {
        "client_id": "c",
        "resource": "r",
        "scopes": (),
        "created_at": 0,
        "last_used_at": 0,
    }
    for row_id in ROW_IDS:
        grants.insert_grant(
            conn,
            grant := grants.Grant(
                id=row_id, user_id=row_id, expires_at=EXPIRES_AT, **common_fields
            ),
        )

    assert grants.get_grant(conn, "b") == grant
    assert list(grants.get_grants_with_users(conn, ["b", "c"])) == ["b"]
    grants_with_users = grants.get_grants_with_users(conn, [*ROW_IDS, "b"])
    assert {row_id: get_sorted_ids(pair) for row_id, pair in grants_with_users.items()} == {
        "a": ["a", "a"],
        "b": ["b", "b"],
    }
    assert grants_with_users["b"][0] == grant
    assert [grants.increment_generation(conn, grant) for _ in range(2)] == [True, False]
    assert get_sorted_ids(grants.list_active_grants(conn, NOW)) == ["b"]
    assert grants.list_active_grants(conn, EXPIRES_AT) == []


@wrap_in_transaction
def test_client_statements_affect_only_selected_rows(conn):
    common_fields = {"name": "", "revocation_id": "m", "created_at": 0, "expires_at": EXPIRES_AT}
    for row_id, kind in ("a", "dynamic"), ("b", "dynamic"), ("c", "created"):
        clients.insert_client(conn, clients.ClientRow(id=row_id, kind=kind, **common_fields))

    clients.update_client(conn, "b", blocked=True)
    clients.clear_expiry(conn, "b")
    clients.clear_expiries(conn, ["c"])

    assert get_sorted_ids(clients.list_clients(conn, EXPIRES_AT)) == ["b", "c"]
    assert get_sorted_ids(clients.list_clients(conn, NOW, kind="created")) == ["c"]
    assert get_sorted_ids(clients.list_clients(conn, NOW, only_blocked=True)) == ["b"]
    assert get_sorted_ids(clients.list_clients_by_ids(conn, ["a"], NOW)) == ["a"]
    clients.delete_client(conn, "b")
    assert get_sorted_ids(clients.list_clients(conn, NOW)) == ["a", "c"]


@wrap_in_transaction
def test_client_has_latest_recorded_use_until_it_is_deleted(conn):
    def insert_client(client_id, last_used_at=None):
        fields = {"kind": "created", "name": "", "revocation_id": "m", "created_at": 0}
        clients.insert_client(
            conn, clients.ClientRow(id=client_id, last_used_at=last_used_at, **fields)
        )

    def get_last_uses():
        return {row.id: row.last_used_at for row in clients.list_clients(conn, NOW)}

    for client_id, last_used_at in ("a", None), ("b", 10), ("é", 30), ("unused", None):
        insert_client(client_id, last_used_at)

    clients.record_uses(conn, ["a", "b", "é", "unknown"], 20, 20)
    clients.record_uses(conn, ["a"], 25, 20)
    clients.record_uses(conn, ["b"], 25, 21)

    assert get_last_uses() == {"a": 20, "b": 25, "é": 30, "unused": None}
    clients.delete_client(conn, "a")
    insert_client("a")
    insert_client("unknown")
    assert get_last_uses() == {"a": None, "b": 25, "é": 30, "unused": None, "unknown": None}


@wrap_in_transaction
def test_approval_statements_affect_only_selected_rows(conn):
    empty_fields = dict.fromkeys(("username", "actor", "grant_id", "approver_group"))
    empty_fields |= dict.fromkeys(
        ("binding", "client_id", "client_name", "resource", "method", "name"), ""
    )
    for row_id in ROW_IDS:
        approval = approvals.ApprovalRecord(
            id=row_id, subject=row_id, created_at=0, expires_at=EXPIRES_AT, **empty_fields
        )
        approvals.insert_approval(conn, approval, f"call {row_id}")

    assert (approvals.get_approval(conn, "b", NOW), approvals.get_encrypted_call(conn, "b")) == (
        approval,
        "call b",
    )
    assert approvals.list_unused_approvals(conn, "b", NOW) == [approval]
    assert approvals.list_unused_approvals(conn, "b", EXPIRES_AT) == []
    assert not approvals.update_approval_if_unchanged(conn, approval, EXPIRES_AT, state="approved")
    assert not approvals.update_approval_if_unchanged(
        conn, replace(approval, step=1), NOW, state="approved"
    )
    update_results = [
        approvals.update_approval_if_unchanged(conn, approval, NOW, state="used", approver_id="b")
        for _ in range(2)
    ]
    assert update_results == [True, False]
    assert approvals.list_unused_approvals(conn, "b", NOW) == []
    approvals.withdraw_approvals(conn, "approver", NOW, approver_id="b")
    assert [approvals.get_approval(conn, row_id, NOW).expires_at > NOW for row_id in ROW_IDS] == [
        True,
        False,
    ]


@wrap_in_transaction
def test_external_identity_statements_affect_only_selected_rows(conn):
    for row_id in ROW_IDS:
        identity = external_identities.ExternalIdentity(
            user_id=row_id, issuer="https://i", tenant="", subject=row_id
        )
        assert [external_identities.insert_identity(conn, identity) for _ in range(2)] == [
            True,
            False,
        ]

    external_identities.update_identity(conn, "b", verified_at=NOW)
    users.update_user(conn, "b", disabled=True)

    assert [external_identities.get_identity(conn, row_id).verified_at for row_id in ROW_IDS] == [
        0,
        NOW,
    ]
    assert not external_identities.update_identity_if_unchanged(conn, identity, lease_id="lease")
    for issuer, expected_user_ids in (
        ("https://i#oid", ["b"]),
        ("https://i", []),
        ("https://other", []),
    ):
        disabled_identities = external_identities.list_disabled_identities_with_other_mapping(
            conn, external_identities.ExternalSubject(issuer, "", "c")
        )
        assert [row.user_id for row in disabled_identities] == expected_user_ids


@wrap_in_transaction
def test_replica_and_counter_statements_affect_only_selected_rows(conn):
    common_fields = {"key_file": None, "master_ids": (), "expires_at": EXPIRES_AT}
    for host, pid in ("a", 1), ("a", 2), ("b", 1):
        replicas.upsert_replica(conn, replicas.Replica(host=host, pid=pid, **common_fields))
    revocation_count = installation.increment_counter(conn, "revocations")
    installation.increment_counter(conn, "moves")
    installation.increase_longest_ttl(conn, 10**6)

    replicas.delete_replica(conn, "a", 1)
    installation.reset_migration_counter(conn)
    installation.increase_longest_ttl(conn, 1)

    assert (
        len(replicas.list_active_replicas(conn, NOW)),
        replicas.list_active_replicas(conn, EXPIRES_AT),
    ) == (2, [])
    assert [installation.get_counter(conn, name) for name in ("revocations", "moves")] == [
        revocation_count,
        0,
    ]
    assert installation.get_installation(conn).longest_ttl == 10**6


@wrap_in_transaction
def test_revocation_and_purge_statements_affect_only_selected_rows(conn):
    for revocation_id, expires_at in ("aa1", NOW), ("bb1", EXPIRES_AT), ("cc1", EXPIRES_AT):
        revocations.append_revocations(conn, [revocation_id], "tag", expires_at)
    last_sequence_number = installation.get_counter(conn, "revocations")

    assert [row[2] for row in revocations.list_revocations_from(conn, last_sequence_number, 9)] == [
        "cc1"
    ]
    assert revocations.list_revocation_ids_by_prefix(conn, "bb") == {"bb1"}
    assert [
        revocations.is_any_revoked(conn, [revocation_id]) for revocation_id in ("aa1", "dd1")
    ] == [True, False]
    assert not expiry.has_rows_before(conn, "revocations", "expires_at", NOW)
    assert expiry.delete_rows_before(conn, "revocations", "expires_at", EXPIRES_AT, 9) == 1


@wrap_in_transaction
def test_signing_key_statements_affect_only_selected_rows(conn):
    expired_key, remaining_key = signing_keys.list_published_keys(conn, NOW)

    signing_keys.update_signing_key(conn, expired_key.kid, expires_at=NOW)

    assert signing_keys.list_published_keys(conn, NOW) == [remaining_key]
