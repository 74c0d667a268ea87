"""Login and token refresh with the variants of metadata documents that real clients publish."""

import pytest

from tests.support.auth_server import APP_CLIENT_ID, APP_REDIRECT_URI, build_client_document
from tests.support.clients import ClientKey
from tests.support.oauth import OAuthClient

pytestmark = pytest.mark.sqlite_only

EDITOR_REDIRECT_URI = "editor://publisher.extension/callback"
NONE_AND_JWT_AUTH_METHODS = {"token_endpoint_auth_methods_supported": ["none", "private_key_jwt"]}


def assert_login_and_refresh_succeed(auth_server, redirect_uri, **fields):
    auth_server.pin_document(build_client_document(**fields))
    client = OAuthClient(auth_server, redirect_uri=redirect_uri)
    assert (
        client.get_browser()
        .complete_authorization(client.build_authorization_url())
        .startswith(f"{redirect_uri}?")
    )
    assert client.refresh_tokens(client.obtain_tokens()).claims["client_id"] == APP_CLIENT_ID


@pytest.mark.parametrize("application_type", ["native", "web"])
def test_loopback_redirect_uri_matches_any_port(auth_server, application_type):
    registered_uris = ["http://localhost/callback", "http://127.0.0.1:33418/", "http://[::1]/back"]

    for redirect_uri in (
        "http://localhost:50001/callback",
        "http://127.0.0.1:7/",
        "http://[::1]:9/back",
    ):
        assert_login_and_refresh_succeed(
            auth_server,
            redirect_uri,
            redirect_uris=registered_uris,
            application_type=application_type,
        )


def test_private_scheme_redirect_requires_setting_and_does_not_affect_other_uris(auth_server):
    assert_login_and_refresh_succeed(
        auth_server, APP_REDIRECT_URI, redirect_uris=[EDITOR_REDIRECT_URI, APP_REDIRECT_URI]
    )
    client = OAuthClient(auth_server, redirect_uri=EDITOR_REDIRECT_URI)
    page = client.get_browser().open_page(client.build_authorization_url())
    assert (page.status, page.location) == (400, None)

    auth_server.update_settings(clients={"redirect_schemes": ["Editor://", "example.app"]})

    for uri in EDITOR_REDIRECT_URI, "example.app:/callback":
        assert_login_and_refresh_succeed(auth_server, uri, redirect_uris=[uri, APP_REDIRECT_URI])


def test_unknown_and_empty_fields_are_ignored(auth_server):
    grant_types = ["authorization_code", "refresh_token", "urn:example:grant-type:new"]

    assert_login_and_refresh_succeed(
        auth_server,
        APP_REDIRECT_URI,
        grant_types=grant_types,
        logo_uri=None,
        contacts=[],
        x_vendor={"a": 1},
    )
    assert_login_and_refresh_succeed(
        auth_server, APP_REDIRECT_URI, grant_types=None, token_endpoint_auth_method="", scope=""
    )


@pytest.mark.parametrize("declared_method", ["private_key_jwt", None])
def test_any_listed_auth_method_works_and_grant_requires_method_used_at_redemption(
    auth_server, client, declared_method
):
    key = ClientKey()
    assert_login_and_refresh_succeed(
        auth_server,
        APP_REDIRECT_URI,
        token_endpoint_auth_method=declared_method,
        jwks=key.jwks,
        **NONE_AND_JWT_AUTH_METHODS,
    )

    tokens = client.redeem_code(client.request_code(), **key.build_assertion_parameters(client))

    assert client.refresh_tokens(tokens).error == "invalid_grant"
    assert client.refresh_tokens(tokens, **key.build_assertion_parameters(client)).status == 200


def test_private_key_jwt_is_required_without_supported_methods_list(auth_server, client):
    key = ClientKey()
    auth_server.pin_document(
        build_client_document(token_endpoint_auth_method="private_key_jwt", jwks=key.jwks)
    )
    code = client.request_code()

    assert client.redeem_code(code).error == "invalid_client"
    assert client.redeem_code(code, **key.build_assertion_parameters(client)).status == 200


def test_server_metadata_advertises_cimd_and_public_clients(auth_server):
    assert auth_server.metadata["client_id_metadata_document_supported"] is True
    assert "none" in auth_server.metadata["token_endpoint_auth_methods_supported"]


def test_server_metadata_advertises_machine_client_authentication(make_auth_server):
    metadata = make_auth_server().start().metadata
    methods = metadata["token_endpoint_auth_methods_supported"]

    assert "client_credentials" in metadata["grant_types_supported"]
    assert {"private_key_jwt", "client_secret_basic"} <= {*methods}
    assert {"ES256", "RS256"} <= {*metadata["token_endpoint_auth_signing_alg_values_supported"]}
