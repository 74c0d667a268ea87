"""The SSRF-safe fetcher, with a fake resolver and connections only to loopback test servers."""

import base64
import threading
from ipaddress import ip_address
from socketserver import BaseRequestHandler

import httpcore2
import pytest

from authz.http.connection import Deadline
from authz.http.proxy import EgressProxy
from authz.http.ssrf import FetchError, ResponseTooLargeError, SsrfSafeFetcher
from authz.protocol.client_url import MAX_FETCH_BYTES
from tests.support.loopback import LoopbackServer
from tests.support.metadata_host import MetadataHost
from tests.support.tunnel import start_tunnel_proxy

URL = "https://docs.example/client.json"
PUBLIC_IPV4, PUBLIC_IPV6 = "11.0.0.1", "2a00:1::1"


class LoopbackBackend(httpcore2.NetworkBackend):
    """Connects each host in `routes` to its loopback port, and fails for any other host."""

    def __init__(self, routes):
        self.routes, self.connection_attempts = routes, []

    def connect_tcp(self, host, port, timeout=None, **_):
        self.connection_attempts.append((host, port))
        if host not in self.routes:
            raise httpcore2.ConnectError("no route")
        return httpcore2.SyncBackend().connect_tcp("127.0.0.1", self.routes[host], timeout)


@pytest.fixture
def metadata_host(tmp_path):
    with MetadataHost(tmp_path) as host:
        host.set_response("/client.json", b"{}")
        yield host


def make_fetcher(host, *addresses, routes=None, **options):
    defaults = {
        "ca_file": host.ca_file,
        "resolver": lambda _: [ip_address(address) for address in addresses or [PUBLIC_IPV4]],
        "network_backend": LoopbackBackend({PUBLIC_IPV4: host.port} if routes is None else routes),
    }
    return SsrfSafeFetcher(**defaults | options)


def test_fetcher_resolves_once_and_connects_to_validated_address(metadata_host):
    dns_results = [[ip_address("10.0.0.1")], [ip_address(PUBLIC_IPV4)]]
    fetcher = make_fetcher(metadata_host, resolver=lambda _: dns_results.pop())

    assert fetcher.fetch_url(URL).body == b"{}"
    assert fetcher.network_backend.connection_attempts == [(PUBLIC_IPV4, 443)]
    assert len(dns_results) == 1
    headers = metadata_host.requests[0][1]
    assert (headers["Host"], headers["User-Agent"]) == ("docs.example", "authz-mcp")


@pytest.mark.parametrize(
    "addresses", [["10.0.0.1"], [PUBLIC_IPV4, "::1"], ["::ffff:127.0.0.1"], []]
)
def test_fetcher_does_not_connect_unless_all_addresses_are_public(metadata_host, addresses):
    fetcher = make_fetcher(
        metadata_host, routes={}, resolver=lambda _: list(map(ip_address, addresses))
    )

    with pytest.raises(FetchError, match="is unknown, or has an IP address that is not public"):
        fetcher.fetch_url(URL)
    assert fetcher.network_backend.connection_attempts == []


def test_development_address_allows_only_configured_loopback_address(metadata_host):
    options = {"routes": {"127.0.0.1": metadata_host.port}, "allowed_loopback_address": "127.0.0.1"}

    assert make_fetcher(metadata_host, "::1", "127.0.0.1", **options).fetch_url(URL).status == 200
    for addresses in ["127.0.0.2"], ["127.0.0.1", "10.0.0.1"]:
        with pytest.raises(FetchError, match="not public"):
            make_fetcher(metadata_host, *addresses, **options).fetch_url(URL)


def test_next_address_is_tried_after_connection_failure(metadata_host):
    assert make_fetcher(metadata_host, PUBLIC_IPV6, PUBLIC_IPV4).fetch_url(URL).status == 200


def test_untrusted_or_mismatched_certificate_is_rejected(metadata_host):
    with pytest.raises(FetchError, match="certificate is not trusted"):
        make_fetcher(metadata_host, ca_file=None).fetch_url(URL)
    with pytest.raises(FetchError, match="certificate is not trusted"):
        make_fetcher(metadata_host).fetch_url("https://other.example/client.json")


@pytest.mark.parametrize("url", ["http://docs.example/a", "https://a@docs.example/", "file:///a"])
def test_url_without_https_or_with_userinfo_is_rejected(metadata_host, url):
    with pytest.raises(FetchError, match="the URL must"):
        make_fetcher(metadata_host, routes={}).fetch_url(url)


def test_redirect_is_not_followed(metadata_host):
    metadata_host.set_response("/moved", b"", 302, {"Location": "/client.json"})

    assert make_fetcher(metadata_host).fetch_url("https://docs.example/moved").status == 302
    assert metadata_host.count_requests() == 0


def test_body_over_size_limit_is_rejected(metadata_host):
    def send_unbounded_body(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            handler.wfile.write(b" " * 4096)

    metadata_host.set_response("/full", b" " * MAX_FETCH_BYTES)
    metadata_host.set_response("/over", b" " * (MAX_FETCH_BYTES + 1))
    metadata_host.responses["/client.json"] = send_unbounded_body

    response = make_fetcher(metadata_host).fetch_url("https://docs.example/full")
    assert len(response.body) == MAX_FETCH_BYTES
    for url in "https://docs.example/over", URL:
        with pytest.raises(ResponseTooLargeError, match="32 KiB"):
            make_fetcher(metadata_host).fetch_url(url)


@pytest.mark.parametrize("response_prefix", [b"HTTP/1.0 200 OK\r\nX: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_slow_response_times_out_at_deadline(metadata_host, response_prefix):
    def send_slow_response(handler):
        handler.wfile.write(response_prefix)
        while not threading.Event().wait(0.02):
            handler.wfile.write(b"a")

    metadata_host.responses["/client.json"] = send_slow_response

    with pytest.raises(FetchError, match="did not respond within"):
        make_fetcher(metadata_host, timeout=0.3).fetch_url(URL)


def test_slow_name_resolution_times_out_at_deadline(metadata_host):
    released = threading.Event()

    with pytest.raises(FetchError, match="did not respond within"):
        make_fetcher(metadata_host, resolver=lambda _: released.wait(), timeout=0.1).fetch_url(URL)
    released.set()


def test_non_http_response_raises_fetch_error(metadata_host):
    metadata_host.responses["/client.json"] = lambda handler: (
        handler.wfile.write(b"\0hello\r\n\r\n") and None
    )

    with pytest.raises(FetchError, match="connection to the host failed"):
        make_fetcher(metadata_host).fetch_url(URL)


@pytest.fixture
def proxy(metadata_host):
    with start_tunnel_proxy(metadata_host.port) as server:
        server.options = {
            "routes": {"proxy.example": server.server_address[1]},
            "proxy": EgressProxy.from_url("http://egress:p%40ss@proxy.example:3128"),
        }
        yield server


def test_proxy_connect_request_names_validated_address(metadata_host, proxy):
    fetcher = make_fetcher(metadata_host, **proxy.options)

    assert fetcher.fetch_url(URL).body == b"{}"
    assert fetcher.network_backend.connection_attempts == [("proxy.example", 3128)]
    assert proxy.connect_requests[0].startswith(f"CONNECT {PUBLIC_IPV4}:443 ")
    assert base64.b64encode(b"egress:p@ss").decode() in proxy.connect_requests[0]
    assert "Proxy-Authorization" not in metadata_host.requests[0][1]


def test_private_address_is_not_sent_to_proxy(metadata_host, proxy):
    fetcher = make_fetcher(
        metadata_host, "127.0.0.1", allowed_loopback_address="127.0.0.1", **proxy.options
    )

    with pytest.raises(FetchError, match="not public"):
        fetcher.fetch_url(URL)
    assert proxy.connect_requests == []


def test_resolving_proxy_receives_only_public_hostnames(metadata_host, proxy):
    def resolve_host(name):
        return [ip_address("10.0.0.1")] if name == "wiki.corp.example" else []

    fetcher = make_fetcher(
        metadata_host, resolver=resolve_host, proxy_resolves=True, **proxy.options
    )

    assert fetcher.fetch_url(URL).status == 200
    local_hostnames = "intranet", "db.internal", "wiki.corp.example"
    for name in "10.0.0.1", "0xa.0x1", "167772161", "[fd00::1]", *local_hostnames:
        with pytest.raises(FetchError, match="not public"):
            fetcher.fetch_url(f"https://{name}/client.json")
    assert [line.split()[1] for line in proxy.connect_requests] == ["docs.example:443"]


def test_resolving_proxy_tolerates_slow_resolver_and_raises_fetch_error_for_long_dns_label(
    metadata_host, proxy
):
    released, options = threading.Event(), {"proxy_resolves": True, **proxy.options}
    fetcher = make_fetcher(metadata_host, resolver=lambda _: released.wait(), **options)

    assert fetcher.fetch_url(URL).status == 200
    released.set()
    with pytest.raises(FetchError, match="connection to the host failed"):
        make_fetcher(metadata_host, **options).fetch_url(f"https://{'a' * 64}.example/client.json")


def test_proxy_resolves_has_no_effect_without_proxy(metadata_host):
    fetcher = make_fetcher(metadata_host, proxy_resolves=True)

    assert fetcher.fetch_url(URL).status == 200
    assert fetcher.network_backend.connection_attempts == [(PUBLIC_IPV4, 443)]


def test_proxy_error_response_is_reported_as_cause(metadata_host, proxy):
    for proxy.connect_response, expected_cause in [
        (b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n", "returned HTTP 407"),
        (b"HTTP/1.1 200 " + b"a" * 10000, "returned no valid HTTP response"),
        (b"HTTP/1.1 2xx OK\r\n\r\n", "returned no valid HTTP response"),
    ]:
        with pytest.raises(FetchError, match=f"the egress proxy {expected_cause}"):
            make_fetcher(metadata_host, **proxy.options).fetch_url(URL)


@pytest.mark.parametrize("url", ["http://proxy.example:port", "http://:3128", "http://a.example/b"])
def test_proxy_url_with_invalid_host_port_or_path_is_rejected(url):
    with pytest.raises(ValueError, match="must have the form"):
        EgressProxy.from_url(url)


def test_proxy_disconnect_is_reported_as_cause(metadata_host, proxy):
    class DisconnectingHandler(BaseRequestHandler):
        def handle(self):
            self.request.recv(4096)

    with (
        LoopbackServer(DisconnectingHandler) as closing_proxy,
        pytest.raises(FetchError, match="proxy returned no valid HTTP response"),
    ):
        make_fetcher(
            metadata_host, **proxy.options | {"routes": {"proxy.example": closing_proxy.port}}
        ).fetch_url(URL)


def test_expired_deadline_raises_timeout_error():
    with pytest.raises(TimeoutError):
        Deadline(0).get_remaining_seconds()
