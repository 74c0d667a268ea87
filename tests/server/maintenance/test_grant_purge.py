"""The purge of grants, which selects them by a lower bound of their expiry."""

from contextlib import closing

import pytest
from sqlalchemy import text

from authz.common.clock import DAY, HOUR
from authz.server.maintenance import periodic
from authz.server.settings import load_settings
from authz.server.store import expiry, schema
from authz.server.store.database import Database
from tests.support.databases import read_all_rows

# The columns of schema 0009, which a replica of an earlier release also sets after the migration.
INSERT_OLD_GRANT = text(
    "INSERT INTO grants (id, person_id, client_id, resource, scopes, terms, generation, rotations, "
    "created_at, last_used_at, expires_at) "
    "VALUES (:id, 'u', 'c', 'r', '[]', '{}', 1, '[]', 0, 0, :expires_at)"
)


def insert_old_grants(conn, expiries_by_id):
    rows = [{"id": key, "expires_at": value} for key, value in expiries_by_id.items()]
    conn.execute(INSERT_OLD_GRANT, rows)


def purge_grants_after(auth_server, delay_seconds):
    auth_server.clock.advance_time(delay_seconds)
    return auth_server.app.maintenance.run_tasks().get("grants", 0)


def test_refreshed_grant_is_purged_only_after_its_extended_expiry(auth_server, client):
    def read_grant():
        (grant,) = read_all_rows(auth_server.container.db)["grants"]
        return grant

    tokens = client.obtain_tokens()
    initial_expiry = read_grant()["expires_at"]
    auth_server.clock.advance_time(20 * DAY)
    client.refresh_tokens(tokens)

    assert read_grant()["min_expires_at"] == initial_expiry
    assert purge_grants_after(auth_server, 20 * DAY) == 0
    assert read_grant()["min_expires_at"] == read_grant()["expires_at"] > initial_expiry
    assert purge_grants_after(auth_server, 10 * DAY + HOUR) == 1


@pytest.mark.sqlite_only
def test_grant_is_purged_after_expiry_that_refresh_reduced(auth_server, client):
    tokens = client.obtain_tokens()
    auth_server.update_settings(tokens={"grant_idle_ttl": DAY})
    assert client.refresh_tokens(tokens).status == 200

    assert purge_grants_after(auth_server, DAY + HOUR) == 1


@pytest.mark.sqlite_only
def test_purge_stops_at_deadline_and_continues_past_batches_of_valid_grants(
    auth_server, monkeypatch
):
    expiry_time = int(auth_server.clock()) + DAY
    expiries = {f"valid{index}": expiry_time for index in range(periodic.PURGE_BATCH_SIZE)}
    auth_server.container.db.run_transaction(insert_old_grants, expiries | {"expired": 1})

    with monkeypatch.context() as patches:
        patches.setattr(periodic, "MAX_PURGE_DURATION", 0)
        assert purge_grants_after(auth_server, 0) == 0
    assert purge_grants_after(auth_server, 0) == 1


def test_grants_from_earlier_schema_are_purged_by_their_expiry(make_auth_server):
    url = load_settings(make_auth_server().config_path, {}).database.get_secret_value()
    with closing(Database(url)) as db:
        db.run_transaction(schema.migrate_schema, "0009")
        db.run_transaction(insert_old_grants, {"a": 10, "b": 30})
        db.run_transaction(schema.migrate_schema)
        db.run_transaction(insert_old_grants, {"c": 10, "d": 30})

        assert db.run_transaction(expiry.purge_batch, "grants", 20, 9) == (4, 2)
        assert not db.run_query(expiry.is_purge_due, "grants", 30)
        assert db.run_transaction(expiry.purge_batch, "grants", 31, 9) == (2, 2)
