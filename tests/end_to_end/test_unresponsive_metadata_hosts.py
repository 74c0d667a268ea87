import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from authz.http.single_flight import MAX_WAITING_REQUESTS
from tests.support.metadata_host import MetadataHost
from tests.support.oauth import OAuthClient
from tests.support.processes import wait_until
from tests.support.users import add_user


@pytest.mark.sqlite_only
def test_requests_to_unresponsive_metadata_hosts_do_not_block_other_clients(
    make_auth_server, tmp_path
):
    with ThreadPoolExecutor(100) as pool, ExitStack() as stack:
        metadata_host = stack.enter_context(MetadataHost(tmp_path))
        auth_server = make_auth_server(ca_file=metadata_host.ca_file)
        auth_server.start_process()
        add_user(auth_server)
        active_client = OAuthClient(auth_server, metadata_host.publish_document())
        tokens = active_client.obtain_tokens()
        unresponsive_sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(10)
        ]
        urls = [
            f"https://127.0.0.1:{listener.getsockname()[1]}/{index}"
            for listener in unresponsive_sockets
            for index in range(10)
        ]

        futures = [
            pool.submit(auth_server.http.get, active_client.build_authorization_url(client_id=url))
            for url in urls
        ]
        wait_until(lambda: sum(not future.done() for future in futures) <= MAX_WAITING_REQUESTS)

        assert active_client.refresh_tokens(tokens).status == 200
        assert (
            OAuthClient(auth_server, metadata_host.publish_document("/new-client.json"))
            .obtain_tokens()
            .status
            == 200
        )

    statuses = [future.result().status_code for future in futures]
    # Evicted requests return 503. Requests that waited until the fetch failed return 400.
    assert set(statuses) == {400, 503}
