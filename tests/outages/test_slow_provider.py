"""`authz serve` with an identity provider that consumes refresh tokens and then responds late."""

import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import pytest
from flask import request

from authz.common.wait_limit import MAX_WAITING_THREADS
from authz.server.store.retry import CALL_TIMEOUT
from authz.server.store.tables.external_identities import external_identities
from authz.server.users.federation.revalidation import MAX_CONCURRENT_REVALIDATIONS
from tests.server.users.federation.conftest import FederatedClient
from tests.support.clients import create_machine_client, request_machine_token
from tests.support.http import create_http_client
from tests.support.oauth import OAuthClient, read_revocation_feed
from tests.support.processes import Process, is_listening, wait_until
from tests.support.providers import MockIdentityProvider
from tests.support.tools import REPOSITORY_ROOT
from tests.support.users import add_user

pytestmark = pytest.mark.sqlite_only

USER_COUNT = 150


class SlowProvider(MockIdentityProvider):
    """Delays the responses of the endpoint `delayed_path` until `release_responses` is called."""

    def __init__(self):
        super().__init__(time.time)
        self.delayed_path, self.delayed_requests = None, []
        self._release_event = threading.Event()
        self.app.after_request(self._delay_response)

    def release_responses(self):
        self._release_event.set()

    def close(self):
        self.release_responses()
        super().close()

    def _delay_response(self, response):
        if request.path == self.delayed_path:
            self.delayed_requests.append(request.path)
            self._release_event.wait(120)
        return response


@pytest.fixture
def provider():
    with closing(SlowProvider()) as provider:
        yield provider


@pytest.fixture
def client(make_auth_server, provider):
    """Return a client of a server that is not started, and that has only two page threads."""
    auth_server = make_auth_server(upstreams=[provider.build_settings()], server={"threads": 2})
    return FederatedClient(auth_server, provider)


def start_server(client, wait_timeout, database_timeout=CALL_TIMEOUT):
    """Run `authz serve`, with requests that wait `wait_timeout` seconds for a revalidation."""
    directory = client.auth_server.directory
    (directory / "sitecustomize.py").write_text(
        "from authz.server.store import retry\n"
        f"retry.CALL_TIMEOUT = {database_timeout}\n"
        "from authz.server.users.federation import revalidation\n"
        f"revalidation.WAIT_TIMEOUT = {wait_timeout}\n"
    )
    return client.auth_server.start_process(env={"PYTHONPATH": f"{directory}:{REPOSITORY_ROOT}"})


def expire_claims(client):
    client.auth_server.container.db.run_transaction(
        lambda conn: conn.execute(external_identities.update().values(verified_at=1))
    )


def time_out_revalidation(client):
    """Log in, and leave a revalidation waiting for its token response. Return the user's tokens."""
    tokens = client.obtain_tokens()
    expire_claims(client)
    client.provider.delayed_path = "/token"
    response = client.refresh_tokens(tokens)
    assert (response.status, response.error) == (503, "temporarily_unavailable")
    assert response.headers["retry-after"]
    wait_until(lambda: client.provider.delayed_requests)
    return tokens


def assert_grant_is_valid(client, tokens):
    """Assert that the grant survives the late response, and a revalidation with its token."""
    tokens = refresh_with_retry(client, tokens)
    assert tokens.status == 200, tokens
    expire_claims(client)
    assert refresh_with_retry(client, tokens).status == 200


def refresh_with_retry(client, tokens):
    return wait_until(
        lambda: (response := client.refresh_tokens(tokens)).status != 503 and response
    )


def test_slow_provider_delays_only_its_own_users(client, provider, request):
    auth_server, other_provider = client.auth_server, MockIdentityProvider(time.time)
    request.addfinalizer(other_provider.close)
    auth_server.update_settings(
        upstreams=[provider.build_settings(), other_provider.build_settings(name="Other")]
    )
    auth_server.http = create_http_client(limits=httpx2.Limits(max_connections=None))
    request.addfinalizer(auth_server.http.close)
    add_user(auth_server, "local")
    machine_client = create_machine_client(auth_server)
    start_server(client, wait_timeout=120)
    other_client = FederatedClient(auth_server, other_provider)
    other_client.get_browser().provider_id = "other"
    other_tokens = other_client.obtain_tokens()
    usernames = [f"user{index}" for index in range(USER_COUNT)]
    for username in usernames:
        provider.add_account(username)
    user_tokens = [client.obtain_tokens(username) for username in usernames]
    expire_claims(client)
    provider.delayed_path = "/token"

    with ThreadPoolExecutor(2 * USER_COUNT) as executor:
        try:
            refreshes = [executor.submit(client.refresh_tokens, tokens) for tokens in user_tokens]
            pages = [
                executor.submit(client.get_browser(name).open_page, f"{auth_server.issuer}/account")
                for name in usernames[: MAX_WAITING_THREADS + 8]
            ]
            wait_until(lambda: len(provider.delayed_requests) == MAX_CONCURRENT_REVALIDATIONS)
            wait_until(lambda: sum(page.done() for page in pages) == 8)

            assert auth_server.http.get(f"{auth_server.issuer}/healthz").status_code == 200
            assert read_revocation_feed(auth_server)["revoked"] == {}
            assert request_machine_token(machine_client).status == 200
            assert OAuthClient(auth_server).obtain_tokens("local").status == 200
            assert other_client.refresh_tokens(other_tokens).status == 200
            assert other_provider.requested_endpoints.count("token") == 2
            assert not any(refresh.done() for refresh in refreshes)
            assert len(provider.delayed_requests) == MAX_CONCURRENT_REVALIDATIONS
        finally:
            provider.release_responses()

        assert [refresh.result().status for refresh in refreshes] == [200] * USER_COUNT


def test_late_refresh_token_is_stored(client, provider):
    client.auth_server.start_process()
    tokens = time_out_revalidation(client)

    provider.release_responses()

    assert_grant_is_valid(client, tokens)


def test_late_refresh_token_is_stored_after_database_outage(client, provider):
    start_server(client, wait_timeout=1, database_timeout=4)
    tokens = time_out_revalidation(client)
    database_path = client.auth_server.container.db.sqlite_path

    with closing(sqlite3.connect(database_path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        provider.release_responses()
        # A queued write fails no earlier than the write of the refresh token.
        for _ in range(2):
            assert client.post_to_endpoint("revocation", token=tokens["access_token"]).status == 503

    assert_grant_is_valid(client, tokens)


def test_late_refresh_token_is_stored_after_reload_and_during_shutdown(client, provider):
    auth_server, process = client.auth_server, start_server(client, wait_timeout=1)
    tokens = time_out_revalidation(client)
    auth_server.update_settings(upstreams=[provider.build_settings(name="Renamed", id="acme")])
    wait_until(lambda: "Renamed" in auth_server.http.get(f"{auth_server.issuer}/sign-in").text)

    process.popen.terminate()
    wait_until(lambda: not is_listening(auth_server.port))
    with pytest.raises(subprocess.TimeoutExpired):
        process.popen.wait(1.5)
    provider.release_responses()

    assert process.popen.wait(30) == 0
    auth_server.start_process()
    assert_grant_is_valid(client, tokens)


def test_late_refresh_token_is_stored_before_interpreter_exits(client, provider):
    auth_server = client.auth_server.start()
    tokens = client.obtain_tokens()
    expire_claims(client)
    provider.delayed_path = "/token"
    source = f"""
from authz.server.container import Container
from authz.server.settings import load_settings
from authz.server.users.federation import revalidation
revalidation.WAIT_TIMEOUT = 1
Container(load_settings()).user_service.get_active_user({tokens.claims["sub"]!r}, 0)
"""

    with Process(
        sys.executable,
        "-c",
        source,
        cwd=auth_server.directory,
        env={"PYTHONPATH": str(REPOSITORY_ROOT)},
    ) as process:
        wait_until(lambda: "did not finish within" in process.output)
        provider.release_responses()
        process.popen.wait(30)

    assert_grant_is_valid(client, tokens)
