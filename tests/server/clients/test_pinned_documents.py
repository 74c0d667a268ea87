import json
import shutil

import pytest

from authz.errors import ServiceUnavailableError
from authz.protocol.client_url import MAX_FETCH_BYTES
from authz.server.clients.client import ClientLookupError
from authz.server.clients.pinned import PinnedDocuments
from tests.support.auth_server import APP_CLIENT_ID, build_client_document
from tests.support.oauth import OAuthClient
from tests.support.processes import wait_until
from tests.support.tools import REPOSITORY_ROOT

pytestmark = pytest.mark.sqlite_only


def test_pinned_document_replaces_fetch_without_restart(auth_server, metadata_host):
    url = metadata_host.publish_document(client_name="As published")
    document_path = auth_server.directory / "metadata" / "App.JSON"
    document_path.write_text(
        json.dumps(build_client_document(url, client_name="As pinned")), encoding="utf-8-sig"
    )

    client = OAuthClient(auth_server, url)
    assert "As pinned" in client.get_browser().log_in_user(client.build_authorization_url()).text
    tokens = client.refresh_tokens(client.obtain_tokens())
    assert tokens.status == 200
    document_path.write_text(
        json.dumps(build_client_document(url, grant_types=["authorization_code"]))
    )
    wait_until(lambda: client.refresh_tokens(tokens).error == "unauthorized_client")
    assert metadata_host.requests == []


def test_invalid_file_is_logged_by_name_and_blocks_only_own_client(
    auth_server, metadata_host, caplog
):
    directory, url = auth_server.directory / "metadata", metadata_host.publish_document()
    (directory / "malformed.json").write_text("{")
    (directory / "invalid.json").write_text(
        json.dumps(build_client_document(url, redirect_uris=[]))
    )
    (directory / "dangling.json").symlink_to("missing")

    auth_server.restart()

    for name in "malformed.json", "invalid.json", "dangling.json":
        assert name in caplog.text
    assert auth_server.container.client_registry.get_client_for_authorization_request(
        APP_CLIENT_ID, None
    ).approved
    with pytest.raises(ClientLookupError, match=r"invalid\.json"):
        auth_server.container.client_registry.get_client_for_authorization_request(url, None)
    assert metadata_host.requests == []


def test_file_without_readable_client_id_does_not_unpin_client(auth_server, metadata_host):
    fetched_client, pinned_client = (
        OAuthClient(auth_server, metadata_host.publish_document(path))
        for path in ("/other", "/client.json")
    )
    fetched_client.obtain_tokens()
    tokens = pinned_client.obtain_tokens()
    document_path = auth_server.directory / "metadata" / "pinned.json"
    valid_text = json.dumps(build_client_document(pinned_client.id))
    document_path.write_text(valid_text)
    assert auth_server.container.client_registry.get_client_for_authorization_request(
        pinned_client.id, None
    ).approved
    rule_client_url = metadata_host.publish_document("/with-rule")
    request_count = len(metadata_host.requests)

    for invalid_text in valid_text[:-1] + ",}", valid_text.replace("https", "HTTPS", 1):
        document_path.write_text(invalid_text)
        auth_server.update_settings(clients={"rules": [{"client": rule_client_url}]})
        assert pinned_client.refresh_tokens(tokens).status == 503
        for url in pinned_client.id, rule_client_url:
            with pytest.raises(ServiceUnavailableError, match=r"pinned\.json is invalid"):
                auth_server.container.client_registry.get_client_for_authorization_request(
                    url, None
                )

    assert len(metadata_host.requests) == request_count
    assert fetched_client.obtain_tokens().status == 200
    assert (
        OAuthClient(auth_server, metadata_host.publish_document("/unknown")).obtain_tokens().status
        == 200
    )
    document_path.write_text(valid_text)
    auth_server.restart()
    assert pinned_client.refresh_tokens(tokens).status == 200


def test_unreadable_directory_reports_error_and_missing_directory_does_not(tmp_path):
    (tmp_path / "loop").symlink_to("loop")

    assert "cannot be read" in PinnedDocuments(tmp_path / "loop", ()).error_messages[0]
    assert PinnedDocuments(tmp_path / "missing", ()).error_messages == []


def test_file_larger_than_fetch_limit_is_not_loaded(tmp_path):
    for size, is_loaded in (MAX_FETCH_BYTES, True), (MAX_FETCH_BYTES + 1, False):
        (tmp_path / "a.json").write_text(json.dumps(build_client_document()).ljust(size))

        assert (APP_CLIENT_ID in PinnedDocuments(tmp_path, ()).get_pins()) == is_loaded


def test_two_files_with_same_client_id_are_both_unused(tmp_path):
    for name in "a.json", "b.json":
        (tmp_path / name).write_text(json.dumps(build_client_document()))

    pinned_documents = PinnedDocuments(tmp_path, ())

    assert pinned_documents.get_pins()[APP_CLIENT_ID].metadata is None
    assert "b.json is not used. a.json has the same client_id" in pinned_documents.error_messages[0]


def test_shipped_template_is_valid_but_not_loaded(tmp_path):
    shutil.copytree(REPOSITORY_ROOT / "metadata", tmp_path / "metadata")
    pinned_documents = PinnedDocuments(tmp_path / "metadata", ())
    assert not pinned_documents.get_pins()

    (tmp_path / "metadata" / "client.json.template").rename(tmp_path / "metadata" / "client.json")

    [pin] = pinned_documents.get_pins(force_rescan=True).values()
    assert pin.metadata.warnings == ()
