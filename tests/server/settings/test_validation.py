"""Validation of settings that are well formed but unsafe or in conflict with each other."""

import pytest
import tomli_w

from authz.errors import ConfigurationError
from authz.server.settings import load_settings
from tests.support.auth_server import FILES_RESOURCE, NOTES_RESOURCE

ISSUER = "https://auth.example"
BASE_SETTINGS = {"issuer": ISSUER, "resources": [{"url": NOTES_RESOURCE}, {"url": FILES_RESOURCE}]}
EXCHANGE_RULE = {"server": NOTES_RESOURCE, "may_call": FILES_RESOURCE}
TRUSTED_ISSUER = {"kind": "enterprise", "issuer": "https://login.acme.example"}
TRUSTED_ISSUER |= {"resources": ["*"], "scopes": ["*"], "clients": ["*"]}
UPSTREAM = {"name": "Acme", "issuer": "https://login.acme.example", "client_id": "authz"}
UPSTREAM |= {"allow": "everyone"}
GOOGLE_UPSTREAM = UPSTREAM | {"issuer": "https://accounts.google.com"}
ENTRA_ORIGIN = "https://login.microsoftonline.com"
MULTI_TENANT_UPSTREAM = UPSTREAM | {"issuer": f"{ENTRA_ORIGIN}/organizations/v2.0"}
SINGLE_TENANT_UPSTREAM = UPSTREAM | {"issuer": f"{ENTRA_ORIGIN}/0a0a/v2.0", "name": "Other"}

INVALID_SETTINGS = [
    ({"issuer": f"{ISSUER}/a%2Fb"}, "must not have '%' or '//' in its path"),
    ({"issuer": f"{ISSUER}//a"}, "must not have '%' or '//' in its path"),
    ({"database": "mysql://db/authz"}, "the path of an SQLite file"),
    ({"database": ":memory:"}, "the path of an SQLite file"),
    ({"par": {"enabled": False, "required": True}}, "required but not enabled"),
    ({"exchanges": [EXCHANGE_RULE, EXCHANGE_RULE]}, "two exchanges"),
    ({"exchanges": [EXCHANGE_RULE | {"scopes": ["files:read"]}]}, "does not define"),
    ({"upstreams": [SINGLE_TENANT_UPSTREAM, MULTI_TENANT_UPSTREAM]}, "cover the same users"),
    ({"upstreams": [MULTI_TENANT_UPSTREAM, SINGLE_TENANT_UPSTREAM]}, "cover the same users"),
    (
        {"exchanges": [EXCHANGE_RULE | {"may_call": "https://mail.example/mcp"}]},
        "entry in exchanges",
    ),
    (
        {"approvals": {"webhook_secret": "s" * 32, "webhook_secret_file": "s"}},
        "both webhook_secret and webhook_secret_file",
    ),
    ({"clients": {"redirect_schemes": ["my app"]}}, "own URI scheme"),
    ({"metrics": {"token": "short"}}, "at least 16"),
    (
        {"resources": [{"url": url, "default": True} for url in (NOTES_RESOURCE, FILES_RESOURCE)]},
        "more than one",
    ),
    (
        {"resources": [{"url": NOTES_RESOURCE, "require_dpop": True}], "dpop": {"enabled": False}},
        "dpop",
    ),
    ({"trusted_issuers": [TRUSTED_ISSUER | {"issuer": ISSUER}]}, "its own issuer"),
    ({"trusted_issuers": [TRUSTED_ISSUER | {"claims": {"team": [["a"]]}}]}, "must give 'team'"),
    ({"trusted_issuers": [TRUSTED_ISSUER | {"jwks_file": "empty.json"}]}, "no key that can verify"),
    ({"upstreams": [UPSTREAM | {"issuer": "https://a.example/?a"}]}, "without a query"),
    (
        {"upstreams": [GOOGLE_UPSTREAM | {"allow": {"tenants": ["a"]}}]},
        "the provider 'google' does not support",
    ),
    (
        {"upstreams": [GOOGLE_UPSTREAM | {"emails_verified": True}]},
        "allows public account registration",
    ),
]


@pytest.fixture
def load_settings_with_overrides(tmp_path):
    def load_settings_with_overrides(settings, **environ):
        (tmp_path / "empty.json").write_text('{"keys": []}')
        (tmp_path / "authz.toml").write_text(tomli_w.dumps(BASE_SETTINGS | settings))
        return load_settings(tmp_path / "authz.toml", environ)

    return load_settings_with_overrides


@pytest.mark.parametrize(("settings", "expected_message"), INVALID_SETTINGS)
def test_unsafe_or_conflicting_settings_are_rejected_with_cause(
    load_settings_with_overrides, settings, expected_message
):
    with pytest.raises(ConfigurationError, match=expected_message):
        load_settings_with_overrides(settings)


def test_empty_variable_is_ignored_and_conflicting_or_misnested_variables_are_rejected(
    load_settings_with_overrides,
):
    assert load_settings_with_overrides({}, AUTHZ_ISSUER="").issuer == ISSUER
    with pytest.raises(ConfigurationError, match="not both"):
        load_settings_with_overrides({}, AUTHZ_DATABASE="a.db", AUTHZ_DATABASE_FILE="b")
    with pytest.raises(ConfigurationError, match="not a table"):
        load_settings_with_overrides({}, AUTHZ_ISSUER__HOST="a")
