import pytest

from tests.support.users import add_user


@pytest.fixture
def auth_server(make_auth_server, metadata_host):
    """Override the shared fixture with a server that trusts the CA of `metadata_host`."""
    auth_server = make_auth_server(ca_file=metadata_host.ca_file).start()
    add_user(auth_server)
    return auth_server
