from contextlib import suppress

import pytest

from authz.errors import AuthzError, ConflictError
from authz.server.audit import SYSTEM_ACTOR
from authz.server.keys.master import derive_master_key_id, generate_master_key
from authz.server.keys.secret_store import Reencryptor
from authz.server.store import encrypted_columns
from authz.server.store.tables import installation, replicas
from tests.support.databases import read_all_rows
from tests.support.http import run_concurrently
from tests.support.mfa import AuthenticatorApp
from tests.support.oauth import is_token_active
from tests.support.users import list_audit_events


def get_key_file(auth_server):
    return auth_server.directory / "keys" / "master.key"


def list_used_key_ids(auth_server):
    return auth_server.container.db.run_query(encrypted_columns.list_used_master_key_ids)


def test_master_key_rotation_preserves_tokens_and_secrets(auth_server, client):
    tokens, old_key = client.obtain_tokens(), get_key_file(auth_server).read_text()
    authenticator_app = AuthenticatorApp(auth_server, client.get_browser())

    result = auth_server.run_cli("keys", "rotate-master", "--json")

    new_key, retained_key = get_key_file(auth_server).read_text().split()
    assert (retained_key, get_key_file(auth_server).stat().st_mode & 0o777) == (old_key, 0o600)
    assert result["id"] == derive_master_key_id(new_key)
    assert list_used_key_ids(auth_server) == {derive_master_key_id(new_key)}
    get_key_file(auth_server).write_text(new_key)
    auth_server.run_cli("keys", "rotate")
    assert is_token_active(auth_server, tokens["access_token"])
    assert client.refresh_tokens(tokens).status == 200
    auth_server.restart()
    (authenticator,) = read_all_rows(auth_server.container.db)["authenticators"]
    assert (
        auth_server.container.secret_store.decrypt_value(authenticator["secret"])
        == authenticator_app.secret
    )
    get_key_file(auth_server).write_text(old_key)
    assert result["id"] in auth_server.invoke_cli("keys", "list").stderr


@pytest.mark.sqlite_only
@pytest.mark.parametrize("batch_count", [None, 0, 1])
def test_interrupted_rotation_keeps_server_available_and_is_completed_by_next_run(
    auth_server, client, batch_count
):
    tokens, new_key = client.obtain_tokens(), generate_master_key()
    get_key_file(auth_server).write_text(f"{new_key}\n{get_key_file(auth_server).read_text()}")
    if batch_count is not None:
        auth_server.container.db.run_transaction(
            installation.update_installation, master_id=derive_master_key_id(new_key)
        )
        for _ in range(batch_count):
            auth_server.container.db.run_transaction(
                Reencryptor(auth_server.container.secret_store.master_key_store).reencrypt_batch
            )

    auth_server.restart()
    assert client.refresh_tokens(tokens).status == 200
    assert "master key rotation is incomplete" in auth_server.invoke_cli("doctor").stdout
    auth_server.run_cli("keys", "rotate-master")

    assert list_used_key_ids(auth_server) == {derive_master_key_id(new_key)}
    assert len(get_key_file(auth_server).read_text().split()) == 2


def test_concurrent_rotations_preserve_every_master_key(auth_server, client):
    def rotate_master_key(_):
        with suppress(AuthzError):
            return auth_server.container.master_key_rotator.rotate_master_key(SYSTEM_ACTOR).key_id

    rotated_key_ids = set(run_concurrently(6, rotate_master_key)) - {None}

    stored_key_ids = auth_server.container.secret_store.master_key_store.read_keys().keys()
    assert rotated_key_ids
    assert (
        rotated_key_ids
        | list_used_key_ids(auth_server)
        | {auth_server.container.db.run_query(installation.get_installation).master_id}
        <= stored_key_ids
    )


@pytest.mark.sqlite_only
def test_superseded_rotation_does_not_reencrypt_with_older_key(auth_server):
    stale_reencryption = Reencryptor(auth_server.container.secret_store.master_key_store)
    newest_key_id = auth_server.run_cli("keys", "rotate-master", "--json")["id"]

    with pytest.raises(ConflictError, match="rotation started concurrently"):
        auth_server.container.db.run_transaction(stale_reencryption.reencrypt_batch)

    assert list_used_key_ids(auth_server) == {newest_key_id}


@pytest.mark.sqlite_only
def test_rotation_preserves_key_file_mode_unless_world_readable(auth_server):
    for initial_mode, expected_mode in (
        (0o640, 0o640),
        (0o400, 0o400),
        (0o440, 0o440),
        (0o644, 0o600),
    ):
        get_key_file(auth_server).chmod(initial_mode)

        auth_server.run_cli("keys", "rotate-master")

        assert get_key_file(auth_server).stat().st_mode & 0o777 == expected_mode


@pytest.mark.sqlite_only
def test_rotation_with_environment_variable_requires_operator_supplied_key(auth_server):
    old_key = get_key_file(auth_server).read_text()
    new_key = auth_server.run_cli("keys", "new-master").strip()

    result = auth_server.invoke_cli("keys", "rotate-master", env={"AUTHZ_MASTER_KEY": old_key})
    assert (result.exit_code, list_used_key_ids(auth_server)) == (
        1,
        {derive_master_key_id(old_key)},
    )
    assert "NEW,OLD" in result.stderr

    auth_server.run_cli("keys", "rotate-master", env={"AUTHZ_MASTER_KEY": f"{new_key}, {old_key}"})
    assert auth_server.run_cli("keys", "list", "--json", env={"AUTHZ_MASTER_KEY": new_key})
    assert get_key_file(auth_server).read_text() == old_key
    assert new_key not in repr(list_audit_events(auth_server, "master_key.rotated")[0])


@pytest.mark.sqlite_only
def test_replica_without_new_key_blocks_rotation(auth_server):
    def report_replica_keys(*master_key_ids):
        expires_at = int(auth_server.clock()) + 100
        row = replicas.Replica(
            host="b", pid=1, key_file=None, master_ids=master_key_ids, expires_at=expires_at
        )
        auth_server.container.db.run_transaction(replicas.upsert_replica, row)

    (old_key_id,) = list_used_key_ids(auth_server)
    auth_server.container.replica_registry.send_heartbeat()
    report_replica_keys(old_key_id)

    result = auth_server.invoke_cli("keys", "rotate-master")
    assert (result.exit_code, list_used_key_ids(auth_server)) == (1, {old_key_id})
    assert "do not have it yet: b (process 1)." in result.stderr

    new_key_id = derive_master_key_id(get_key_file(auth_server).read_text().split()[0])
    report_replica_keys(new_key_id, old_key_id)
    auth_server.run_cli("keys", "rotate-master")
    assert list_used_key_ids(auth_server) == {new_key_id}
