import pytest
from prometheus_client.parser import text_string_to_metric_families

from authz.server.wsgi.proxies import TrustedProxies
from tests.support.oauth import OAuthClient
from tests.support.users import add_user, list_audit_events

pytestmark = pytest.mark.sqlite_only

METRICS_TOKEN = "a-token-for-metrics"


def test_health_probes_respond_for_any_host_at_root_and_issuer_paths(make_auth_server):
    auth_server = make_auth_server(path="/auth").start()
    root_url = auth_server.issuer.removesuffix("/auth")

    for url in (
        f"{base_url}/{name}"
        for base_url in (root_url, auth_server.issuer)
        for name in ("healthz", "readyz")
    ):
        assert auth_server.http.get(url, headers={"Host": "pod.example:9000"}).json() == {
            "status": "ok"
        }
    assert (
        auth_server.http.get(
            auth_server.metadata["jwks_uri"], headers={"Host": "a.example"}
        ).status_code
        == 421
    )


def test_metrics_endpoint_requires_configured_token(auth_server, client):
    def get_metrics(token):
        return auth_server.http.get(
            f"{auth_server.issuer}/metrics", headers={"Authorization": f"Bearer {token}"}
        )

    assert get_metrics(METRICS_TOKEN).status_code == 404
    auth_server.update_settings(metrics={"token": METRICS_TOKEN})
    assert (
        get_metrics("wrong").status_code
        == auth_server.http.get(f"{auth_server.issuer}/metrics").status_code
        == 401
    )

    client.obtain_tokens()
    client.refresh_tokens("unknown-token")
    samples_by_name = {
        family.name: family.samples
        for family in text_string_to_metric_families(get_metrics(METRICS_TOKEN).text)
    }

    assert samples_by_name["authz_database_up"][0].value == 1
    assert samples_by_name["authz_signing_key_age_seconds"][0].value < 600
    assert {"event": "grant.created"} in [
        sample.labels for sample in samples_by_name["authz_recent_audit_events"]
    ]
    assert "unknown_refresh_token" in [
        sample.labels["reason"] for sample in samples_by_name["authz_refusals"]
    ]
    assert "authorization_code" in [
        sample.labels["grant_type"] for sample in samples_by_name["authz_tokens"]
    ]


@pytest.mark.parametrize(
    ("peer_address", "forwarded_for", "expected_address"),
    [
        ("192.0.2.1", "198.51.100.1", "192.0.2.1"),
        ("10.0.0.1", "198.51.100.1", "198.51.100.1"),
        ("10.0.0.1", "203.0.113.9, 198.51.100.1, 10.0.0.2", "198.51.100.1"),
        ("::ffff:10.0.0.1", "198.51.100.1:4711", "198.51.100.1"),
        ("10.0.0.1", "[2001:DB8::1]:443", "2001:db8::1"),
        ("10.0.0.1", "203.0.113.9, unknown", "10.0.0.1"),
        ("10.0.0.1", "", "10.0.0.1"),
        ("10.0.0.1", "10.0.0.3,10.0.0.2", "10.0.0.3"),
        ("", "198.51.100.1", ""),
    ],
)
def test_remote_address_is_last_address_that_is_not_trusted_proxy(
    peer_address, forwarded_for, expected_address
):
    assert (
        TrustedProxies(["10.0.0.0/8"]).resolve_remote_address(peer_address, forwarded_for)
        == expected_address
    )


@pytest.mark.parametrize(
    ("trusted_proxies", "expected_address"), [([], "127.0.0.1"), (["127.0.0.1"], "198.51.100.1")]
)
def test_forwarded_address_is_accepted_only_from_trusted_proxy(
    make_auth_server, trusted_proxies, expected_address
):
    auth_server = make_auth_server(server={"trusted_proxies": trusted_proxies}).start()
    add_user(auth_server)

    client = OAuthClient(auth_server)
    client.redeem_code(client.request_code(), headers={"X-Forwarded-For": "198.51.100.1"})

    assert list_audit_events(auth_server, "grant.created")[0].address == expected_address


@pytest.mark.parametrize("network", ["0.0.0.0/0", "::/0", "proxy.example"])
def test_trusted_proxies_rejects_hostname_and_zero_length_prefix(make_auth_server, network):
    auth_server = make_auth_server(server={"trusted_proxies": [network]})

    assert "server.trusted_proxies[1]" in auth_server.invoke_cli("keys", "list").stderr
