"""The settings example in docs/upstreams.md, used with a private CA and an egress proxy."""

import base64
import re
import ssl
import tomllib
from functools import partial

import pytest
import trustme

from authz.common.clock import HOUR
from tests.server.users.federation.conftest import FederatedClient
from tests.support.providers import CLIENT_SECRET, MockIdentityProvider
from tests.support.tools import REPOSITORY_ROOT
from tests.support.tunnel import start_tunnel_proxy

pytestmark = pytest.mark.sqlite_only


@pytest.fixture
def proxy():
    with start_tunnel_proxy(None) as server:
        yield server


def test_manual_example_works_with_ca_file_and_proxy(
    make_auth_server, make_identity_provider, proxy, monkeypatch
):
    manual_text = (REPOSITORY_ROOT / "docs" / "upstreams.md").read_text()
    example_settings = tomllib.loads(re.search(r"```toml\n(.*?)```", manual_text, re.DOTALL)[1])
    monkeypatch.setenv("ACME_SECRET", CLIENT_SECRET)
    certificate_authority, tls_context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate_authority.issue_cert("127.0.0.1").configure_cert(tls_context)
    auth_server = make_auth_server(**example_settings)
    provider = make_identity_provider(
        auth_server, partial(MockIdentityProvider, tls_context=tls_context)
    )
    provider.add_account("alice", groups=["Docs Team"])
    provider_settings = example_settings["upstreams"][0] | {"issuer": provider.issuer}
    auth_server.update_settings(upstreams=[provider_settings])
    client = FederatedClient(auth_server.start(), provider)
    browser = client.get_browser()

    def begin_login():
        return browser.submit_form(
            browser.open_page(client.build_authorization_url()), upstream="acme"
        )

    assert begin_login().status == 503
    certificate_authority.cert_pem.write_to_path(auth_server.directory / "ca.pem")
    proxy.target_port = provider.port
    proxy_url = f" http://egress:p%40ss@127.0.0.1:{proxy.port}/ "
    auth_server.update_settings(
        ca_file="ca.pem", upstreams=[provider_settings | {"proxy": proxy_url}]
    )

    browser.open_page(provider.app.test_client().get(begin_login().location).location)
    tokens = client.obtain_tokens()
    auth_server.clock.advance_time(HOUR)

    assert client.refresh_tokens(tokens).claims["groups"] == ["editors"]
    # The mock provider closes every connection. Only the browser's request bypassed the proxy.
    assert len(proxy.connect_requests) == len(provider.requested_endpoints) - 1
    assert all(
        base64.b64encode(b"egress:p@ss").decode() in connect_request
        for connect_request in proxy.connect_requests
    )
