import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from authz.protocol import jwt
from authz.protocol.revocation_feed import FEED_PAGE_SIZE, FEED_TYPE
from authz.server.audit import SYSTEM_ACTOR
from tests.support.auth_server import APP_CLIENT_ID
from tests.support.oauth import OAuthClient, is_token_active, read_revocation_feed
from tests.support.processes import wait_until
from tests.support.races import BLOCKED_LOCK_COUNT_QUERY
from tests.support.users import add_user


def publish_revocations(auth_server, *revocation_ids):
    auth_server.container.db.run_transaction(
        auth_server.container.revocation_service.publish_revocations, revocation_ids
    )


@pytest.mark.sqlite_only
def test_feed_response_is_signed_with_feed_type_and_echoes_parameters(auth_server):
    url = auth_server.metadata["revocation_feed_endpoint"]

    response = auth_server.http.get(url, params={"nonce": "fresh", "since": "anything"})

    feed_jwt = jwt.parse_jwt(response.text)
    jwt.PublicKeys(auth_server.http.get(auth_server.metadata["jwks_uri"]).json()).verify_signature(
        feed_jwt
    )
    assert feed_jwt.typ == FEED_TYPE
    assert (feed_jwt.claims["nonce"], feed_jwt.claims["since"]) == ("fresh", "anything")
    assert response.headers["cache-control"] == "no-store"
    assert not is_token_active(auth_server, response.text)
    assert auth_server.http.get(url).status_code == 400


def test_cursor_returns_only_later_revocations(auth_server):
    publish_revocations(auth_server, "a", "b")
    first_page = read_revocation_feed(auth_server)
    assert read_revocation_feed(auth_server, first_page["cursor"])["revoked"] == {}
    assert read_revocation_feed(auth_server, first_page["cursor"])["cursor"] == first_page["cursor"]

    publish_revocations(auth_server, "c")

    assert list(first_page["revoked"]) == ["a", "b"]
    assert list(read_revocation_feed(auth_server, first_page["cursor"])["revoked"]) == ["c"]


def test_unrecognized_cursor_returns_all_revocations(auth_server):
    publish_revocations(auth_server, "a", "b", "c")

    for cursor in "2." + "0" * 16, "99." + "0" * 16, "9" * 100, "malformed":
        assert list(read_revocation_feed(auth_server, cursor)["revoked"]) == ["a", "b", "c"]


def test_feed_larger_than_page_size_is_paginated(auth_server):
    publish_revocations(auth_server, *map(str, range(FEED_PAGE_SIZE + 2)))

    first_page = read_revocation_feed(auth_server)
    second_page = read_revocation_feed(auth_server, first_page["cursor"])

    assert (len(first_page["revoked"]), first_page["more"]) == (FEED_PAGE_SIZE, True)
    assert (list(second_page["revoked"]), second_page["more"]) == (
        [str(FEED_PAGE_SIZE), str(FEED_PAGE_SIZE + 1)],
        False,
    )


@pytest.mark.sqlite_only
def test_cursor_does_not_skip_late_committing_transaction(make_auth_server, postgres):
    auth_server = make_auth_server(database=postgres.create_database()).start()
    db, has_published, can_commit = auth_server.container.db, threading.Event(), threading.Event()

    def publish_and_block(conn):
        auth_server.container.revocation_service.publish_revocations(conn, ["late"])
        has_published.set()
        can_commit.wait(30)

    with ThreadPoolExecutor() as pool:
        pool.submit(db.run_transaction, publish_and_block)
        has_published.wait(30)
        concurrent_write = pool.submit(publish_revocations, auth_server, "concurrent")
        wait_until(
            lambda: (
                concurrent_write.done()
                or db.run_query(lambda conn: conn.scalar(BLOCKED_LOCK_COUNT_QUERY))
            )
        )
        first_page = read_revocation_feed(auth_server)
        can_commit.set()

    assert {
        *first_page["revoked"],
        *read_revocation_feed(auth_server, first_page["cursor"])["revoked"],
    } == {"late", "concurrent"}


@pytest.mark.sqlite_only
def test_concurrent_grant_and_user_revocations_do_not_deadlock(make_auth_server, postgres):
    auth_server = make_auth_server(database=postgres.create_database()).start()
    alice = add_user(auth_server)
    db = auth_server.container.db
    revocations = auth_server.container.revocation_service
    grant_id, attempts = OAuthClient(auth_server).obtain_tokens().claims["grant_id"], []

    def revoke_all_grants(conn):
        attempts.append("all")
        revocations.revoke_user_access(conn, SYSTEM_ACTOR, "test", alice.id)

    def revoke_one_grant(conn):
        attempts.append("one")
        conn.execute(text("SELECT id FROM grants FOR UPDATE"))
        concurrent_write = pool.submit(db.run_transaction, revoke_all_grants)
        wait_until(
            lambda: (
                concurrent_write.done()
                or db.run_query(lambda conn: conn.scalar(BLOCKED_LOCK_COUNT_QUERY))
            )
        )
        revocations.revoke_grants(conn, SYSTEM_ACTOR, "test", id=grant_id)

    with ThreadPoolExecutor() as pool:
        db.run_transaction(revoke_one_grant)

    assert attempts == ["one", "all"]


@pytest.mark.parametrize("filter_options", [("--user", "alice"), ("--client", APP_CLIENT_ID)])
def test_revoking_user_or_client_invalidates_earlier_tokens_only(
    auth_server, client, filter_options
):
    earlier_tokens = client.obtain_tokens()

    auth_server.run_cli("grants", "revoke", *filter_options)

    assert not is_token_active(auth_server, earlier_tokens["access_token"])
    assert is_token_active(auth_server, client.obtain_tokens()["access_token"])


@pytest.mark.sqlite_only
def test_feed_entry_expires_after_tokens_when_access_ttl_is_reduced(auth_server, client):
    auth_server.update_settings(tokens={"access_ttl": 7200})
    tokens = client.obtain_tokens()
    auth_server.update_settings(tokens={"access_ttl": 60})

    client.revoke_token(tokens["refresh_token"])

    ((revocation_id, expires_at),) = read_revocation_feed(auth_server)["revoked"].items()
    assert expires_at > tokens.claims["exp"]
    assert revocation_id not in tokens.claims["grant_id"]
