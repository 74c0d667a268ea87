import pytest

from authz.common.clock import DAY
from authz.server.clients.client import ClientLookupError

pytestmark = pytest.mark.sqlite_only


def test_conditional_fetch_of_changed_document_replaces_cached_version(auth_server, metadata_host):
    for name in "One", "Two":
        url = metadata_host.publish_document(client_name=name, headers={"ETag": f'"{name}"'})
        assert (
            auth_server.container.client_registry.get_client_for_authorization_request(
                url, None
            ).name
            == name
        )
        auth_server.clock.advance_time(DAY + 1)

    assert metadata_host.count_requests() == 2


def test_removed_document_of_unknown_client_is_not_restored_by_304(auth_server, metadata_host):
    url = metadata_host.publish_document(headers={"ETag": '"one"'})
    auth_server.container.client_registry.get_client_for_authorization_request(url, None)

    for status in 404, 304:
        auth_server.clock.advance_time(DAY + 1)
        metadata_host.set_response("/client.json", b"", status)
        with pytest.raises(ClientLookupError):
            auth_server.container.client_registry.get_client_for_authorization_request(url, None)
