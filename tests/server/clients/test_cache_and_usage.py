"""The packed client cache, and the batched writes of `last_used_at`."""

import random
from copy import replace

import pytest

from authz.common.clock import HOUR
from authz.errors import ServiceUnavailableError
from authz.protocol import jwt
from authz.server.clients.cache import CLIENT_CACHE_SIZE, MAX_PROFILES, ClientCache, PackedCache
from authz.server.clients.client import Client
from authz.server.clients.usage import FLUSH_BATCH_SIZE, FLUSH_INTERVAL
from authz.server.store.tables import clients
from tests.support.clients import ClientKey, create_machine_client, request_machine_token
from tests.support.oauth import OAuthClient
from tests.support.processes import wait_until


def evict_unpacked_clients(cache):
    for index in range(CLIENT_CACHE_SIZE):
        cache.put(Client(id=f"c_{index}", kind="created", name="Other"), None)


@pytest.mark.sqlite_only
def test_packed_client_equals_original_until_expiry(auth_server, metadata_host):
    key = ClientKey()
    cimd_client = OAuthClient(auth_server, metadata_host.publish_document(client_name='Élan "\\n"'))
    cimd_client.obtain_tokens()
    jwt_client = create_machine_client(auth_server, "--jwks", key.write_jwks(auth_server.directory))
    client_ids = cimd_client.id, create_machine_client(auth_server).id, jwt_client.id
    original_clients = [
        auth_server.container.client_registry.get_client_for_token_request(client_id)
        for client_id in client_ids
    ]
    cache = ClientCache(0, {})
    for client in original_clients:
        cache.put(client, 100)
    evict_unpacked_clients(cache)

    cached_clients = [cache.get(client_id, 99) for client_id in client_ids]

    for client, original_client in zip(cached_clients, original_clients, strict=True):
        assert client is not original_client
        assert replace(client, keys=original_client.keys) == original_client
    assert cached_clients[2].keys.verify_signature(
        jwt.parse_jwt(key.build_assertion_parameters(jwt_client)["client_assertion"])
    )
    evict_unpacked_clients(cache)
    assert [cache.get(client_id, 100) for client_id in client_ids] == [None] * 3


def test_client_exceeding_packing_limits_invalidates_previous_cache_entry():
    cache, old_client = ClientCache(0, {}), Client(id="c", kind="created", name="Old")
    for index in range(MAX_PROFILES - 2):
        cache.put(
            replace(old_client, id=f"d{index}", client_credentials_scopes=(str(index),)), None
        )
    cache.put(replace(old_client, approved=True), None)

    for changes in {"redirect_uris": ("x" * 9000,)}, {"client_credentials_scopes": ("new",)}:
        cache.put(old_client, None)
        cache.put(replace(old_client, **changes), None)
        evict_unpacked_clients(cache)
        assert cache.get("c", 0) is None


def test_packed_cache_returns_latest_value_of_key_or_none():
    cache, latest_values, rng = PackedCache(8192), {}, random.Random(1)
    key_fragments = "a", "b", "\n", "\t", "\\", "n", "1", "é", "\ud800"
    for iteration in range(5000):
        key, other_key = ("".join(rng.choices(key_fragments, k=rng.randrange(5))) for _ in range(2))
        latest_values[key] = b"%d" % iteration
        cache.put(key, latest_values[key])

        assert cache.get(key) == latest_values[key]
        assert cache.get(other_key) in (latest_values.get(other_key), None)
    assert 500 < sum(cache.get(key) is not None for key in latest_values) < len(latest_values)


def test_first_use_is_written_immediately_and_later_uses_are_batched(auth_server):
    container = auth_server.container
    machine_clients = [create_machine_client(auth_server) for _ in range(2)]

    def read_last_used_times():
        rows = (
            container.db.run_query(clients.get_client, client.id, auth_server.clock())
            for client in machine_clients
        )
        return [row.last_used_at for row in rows]

    def request_tokens_after(delay_seconds):
        auth_server.clock.advance_time(delay_seconds)
        assert all(request_machine_token(client).claims for client in machine_clients)
        return read_last_used_times()

    def wait_for_uses_after(timestamp):
        wait_until(lambda: min(read_last_used_times()) > timestamp + FLUSH_INTERVAL)
        return read_last_used_times()

    first_times = request_tokens_after(0)
    assert None not in first_times
    assert request_tokens_after(FLUSH_INTERVAL + 5) == first_times
    request_tokens_after(FLUSH_INTERVAL + 5)
    second_times = wait_for_uses_after(max(first_times))

    auth_server.app.maintenance.run_tasks()
    third_times = read_last_used_times()
    assert min(third_times) > max(second_times) + FLUSH_INTERVAL

    assert request_tokens_after(FLUSH_INTERVAL + 5) == third_times
    for index in range(FLUSH_BATCH_SIZE):
        container.client_registry.last_used_tracker.record_use(
            Client(id=f"c_{index}", kind="created", name="Other")
        )
    assert wait_for_uses_after(max(third_times))


def test_used_client_does_not_expire_if_write_of_first_use_failed(auth_server, monkeypatch):
    def fail_update(*args, **kwargs):
        raise ServiceUnavailableError("The database is unavailable.")

    db, tracker = auth_server.container.db, auth_server.container.client_registry.last_used_tracker
    now = int(auth_server.clock())
    fields = {"kind": "dynamic", "name": "App", "revocation_id": "m"}
    for client_id in "unused", "used":
        row = clients.ClientRow(id=client_id, created_at=now, expires_at=now + HOUR, **fields)
        db.run_transaction(clients.insert_client, row)
    client = Client(id="used", **fields)
    monkeypatch.setattr(clients, "update_client", fail_update)

    tracker.flag_stale_row(client, row)
    tracker.record_use(client)
    auth_server.clock.advance_time(2 * HOUR)

    assert auth_server.app.maintenance.run_tasks()["clients"] == 1
    assert db.run_query(clients.get_client, "used", auth_server.clock()).last_used_at >= now
