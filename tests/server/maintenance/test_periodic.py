"""Periodic maintenance: purging expired rows and rotating signing keys."""

import pytest

from authz.common.clock import DAY, HOUR, MINUTE
from authz.server.maintenance.periodic import PURGE_BATCH_SIZE
from authz.server.store import expiry
from authz.server.store.schema import load_table_metadata
from authz.server.store.state_records import NO_EXPIRY
from authz.server.store.tables import rate_limits
from tests.support.databases import read_all_rows
from tests.support.processes import wait_until
from tests.support.users import list_audit_events


def test_maintenance_purges_expired_rows_and_keeps_active_rows(auth_server, client):
    client.request_code()
    tokens, revoked_tokens = client.obtain_tokens(), client.obtain_tokens()
    client.revoke_token(revoked_tokens["refresh_token"])
    auth_server.run_cli("keys", "rotate")
    auth_server.clock.advance_time(HOUR)

    purged_counts = auth_server.app.maintenance.run_tasks()

    assert [purged_counts[table] for table in ("grants", "revocations", "signing_keys")] == [
        1,
        1,
        1,
    ]
    assert client.refresh_tokens(tokens).status == 200
    auth_server.clock.advance_time(390 * DAY)
    auth_server.app.maintenance.run_tasks()
    remaining_rows = read_all_rows(auth_server.container.db)
    assert remaining_rows["people"]
    assert not any(remaining_rows[table] for table in ("grants", "sessions", "consents"))
    assert {row["expires_at"] for row in remaining_rows["tickets"]} == {NO_EXPIRY}


@pytest.mark.sqlite_only
def test_recently_expired_row_is_retained_during_clock_skew_grace_period(auth_server):
    auth_server.container.db.run_transaction(
        rate_limits.record_attempt, "key", auth_server.clock(), -MINUTE
    )

    assert auth_server.app.maintenance.run_tasks() == {}


def test_expired_rows_are_purged_in_batches(auth_server):
    def insert_expired_rows(conn):
        rows = [
            {"key": str(index), "attempts": 1, "expires_at": 1}
            for index in range(2 * PURGE_BATCH_SIZE + 1)
        ]
        conn.execute(rate_limits.throttles.insert(), rows)

    db = auth_server.container.db
    db.run_transaction(insert_expired_rows)

    assert (
        db.run_transaction(
            expiry.delete_rows_before, "throttles", "expires_at", 2, PURGE_BATCH_SIZE
        )
        == PURGE_BATCH_SIZE
    )
    assert auth_server.app.maintenance.run_tasks() == {"throttles": PURGE_BATCH_SIZE + 1}


def test_large_expiring_tables_have_index_on_purge_column():
    small_tables = {"signing_keys", "replicas"}
    for table_name in set(expiry.list_expiring_tables()) - small_tables:
        leading_columns = [
            index.columns[0].name for index in load_table_metadata().tables[table_name].indexes
        ]
        assert expiry.get_purge_column_key(table_name) in leading_columns, table_name


@pytest.mark.parametrize(("retention_days", "is_retained"), [(7, False), (9, True), (0, True)])
@pytest.mark.sqlite_only
def test_audit_entries_are_purged_according_to_retention_days(
    auth_server, retention_days, is_retained
):
    auth_server.update_settings(audit={"retention_days": retention_days})
    auth_server.clock.advance_time(8 * DAY)

    auth_server.app.maintenance.run_tasks()

    assert bool(list_audit_events(auth_server, "person.added")) == is_retained


@pytest.mark.sqlite_only
def test_background_maintenance_rotates_signing_key(auth_server):
    auth_server.clock.advance_time(31 * DAY)

    auth_server.app.maintenance.run_in_background()

    assert wait_until(lambda: list_audit_events(auth_server, "key.rotated"))
