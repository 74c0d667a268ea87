"""Validation of the [[upstreams]] identity provider settings."""

import pytest
import tomli_w

from authz.errors import ConfigurationError
from authz.server.app.application import create_app
from authz.server.settings import load_settings

ACME_UPSTREAM = {"name": "Acme Corp", "issuer": "https://login.acme.example", "client_id": "authz"}
ALLOW_EVERYONE = ACME_UPSTREAM | {"allow": "everyone"}
MULTI_TENANT = {"issuer": "https://login.microsoftonline.com/organizations/v2.0"}
SINGLE_TENANT = {"issuer": "https://login.microsoftonline.com/0a0a/v2.0"}


def load_upstreams(directory, *upstreams):
    (directory / "authz.toml").write_text(tomli_w.dumps({"upstreams": upstreams}))
    return load_settings(directory / "authz.toml", {}).upstreams


@pytest.mark.parametrize(
    ("upstreams", "expected_message"),
    [
        ([ACME_UPSTREAM], r'upstreams\[1\].allow must be either "everyone", or a table'),
        ([ACME_UPSTREAM | {"allow": {}}], "must be either"),
        ([ACME_UPSTREAM | {"allow": "all"}], "must be either"),
        ([ACME_UPSTREAM | {"allow": {"everyone": True, "groups": ["a"]}}], "must be either"),
        ([ACME_UPSTREAM | {"allow": {"domains": []}}], "domains"),
        ([ACME_UPSTREAM | {"allow": {"domain": ["a"]}}], "Did you mean 'domains'"),
        ([ACME_UPSTREAM | {"allow": {"domains": ["*.acme.example"]}}], "one complete domain name"),
        ([ACME_UPSTREAM | {"allow": {"organisations": ["a"]}}], "only GitHub supports"),
        ([ALLOW_EVERYONE | {"issuer": "http://login.acme.example"}], "https://"),
        (
            [ALLOW_EVERYONE | {"issuer": "https://a.example/.well-known/openid-configuration"}],
            "issuer",
        ),
        ([ALLOW_EVERYONE | {"subject_claim": "email"}], "can be reassigned to another user"),
        ([ALLOW_EVERYONE | {"name": "Local"}], "needs an `id`"),
        ([ALLOW_EVERYONE | {"name": "会社"}], "needs an `id`"),
        ([ALLOW_EVERYONE | {"client_secret": "a", "client_secret_env": "B"}], "takes one of"),
        ([ALLOW_EVERYONE | MULTI_TENANT | {"admin_groups": ["a"]}], "Add allow.tenants"),
        (
            [ALLOW_EVERYONE | MULTI_TENANT | {"tenant_claim": "org"}],
            "any tenant can set that claim",
        ),
        (
            [ALLOW_EVERYONE | MULTI_TENANT | {"emails_verified": True}],
            "allows public account registration",
        ),
        (
            [ALLOW_EVERYONE | {"issuer": "https://accounts.google.com", "groups": {"a": "b"}}],
            "Google",
        ),
        (
            [ACME_UPSTREAM | {"issuer": "https://github.com", "allow": {"people": ["alice"]}}],
            "numeric ID",
        ),
        (
            [ALLOW_EVERYONE, ALLOW_EVERYONE | {"issuer": "https://other.example"}],
            "'acme-corp' twice",
        ),
        ([ALLOW_EVERYONE, ALLOW_EVERYONE | {"name": "Other"}], "cover the same users"),
        (
            [ALLOW_EVERYONE | MULTI_TENANT, ALLOW_EVERYONE | SINGLE_TENANT | {"name": "Other"}],
            "cover the same users",
        ),
    ],
)
def test_unsafe_or_invalid_upstream_is_rejected_with_cause(tmp_path, upstreams, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message):
        load_upstreams(tmp_path, *upstreams)


def test_provider_kind_is_inferred_from_issuer(tmp_path):
    issuers = (
        ACME_UPSTREAM["issuer"],
        "https://accounts.google.com",
        "https://github.com",
        *SINGLE_TENANT.values(),
    )
    upstreams = (
        ALLOW_EVERYONE | {"issuer": issuer, "id": f"u{index}"}
        for index, issuer in enumerate(issuers)
    )

    assert [upstream.kind for upstream in load_upstreams(tmp_path, *upstreams)] == [
        "oidc",
        "google",
        "github",
        "entra",
    ]


def test_unambiguous_whitespace_and_case_are_normalized(tmp_path):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    raw_settings = {"allow": {"domains": [" @Acme.Example "]}, "client_secret_file": "secret"}

    [upstream] = load_upstreams(tmp_path, ACME_UPSTREAM | raw_settings | {"provider": "Entra "})

    assert (upstream.allow.domains, upstream.read_client_secret()) == (("acme.example",), "s3cret")


@pytest.mark.sqlite_only
def test_missing_client_secret_fails_server_startup_but_not_other_commands(make_auth_server):
    auth_server = make_auth_server(
        upstreams=[ALLOW_EVERYONE | {"client_secret_env": "NO_SUCH_SECRET"}]
    )

    with pytest.raises(ConfigurationError, match="Set NO_SUCH_SECRET"):
        create_app(load_settings(auth_server.config_path, {}))
    assert auth_server.run_cli("users", "list", "--json") == []
