import pytest

from tests.support.auth_server import (
    APP_CLIENT_ID,
    APP_REDIRECT_URI,
    FILES_RESOURCE,
    LOOPBACK_REDIRECT_URI,
    build_client_document,
)
from tests.support.clients import ClientKey, create_client
from tests.support.metadata_host import MetadataHost
from tests.support.oauth import OAuthClient, parse_url_query
from tests.support.users import add_user


def is_consent_required(client, username="alice", **parameters):
    page = client.get_browser(username).log_in_user(
        client.build_authorization_url(**parameters), username
    )
    assert page.find_form("decision") or "code" in parse_url_query(page.location), page.text
    return page.find_form("decision") is not None


@pytest.fixture
def client(auth_server):
    return OAuthClient(auth_server, redirect_uri=APP_REDIRECT_URI)


@pytest.fixture
def metadata_host(auth_server, tmp_path):
    with MetadataHost(tmp_path) as host:
        auth_server.update_settings(ca_file=host.ca_file)
        yield host


def test_consent_is_stored_only_for_same_user_resource_and_scopes(auth_server, client):
    add_user(auth_server, "bob")
    client.obtain_tokens()

    assert not is_consent_required(client)
    assert is_consent_required(client, "bob")
    assert is_consent_required(client, resource=FILES_RESOURCE)
    assert is_consent_required(client, scope="notes:write")
    assert is_consent_required(client, prompt="consent")


def test_consent_is_not_stored_for_loopback_redirect_uri(client):
    client.obtain_tokens()
    client.request_code(redirect_uri=LOOPBACK_REDIRECT_URI)

    assert is_consent_required(client, redirect_uri=LOOPBACK_REDIRECT_URI)


@pytest.mark.sqlite_only
def test_consent_is_stored_per_redirect_uri_except_https_loopback(auth_server, client):
    other_uri, loopback_uri = "https://app.example/other", "https://localhost:8443/callback"
    auth_server.pin_document(
        build_client_document(redirect_uris=[APP_REDIRECT_URI, other_uri, loopback_uri])
    )
    client.request_code(), client.request_code(redirect_uri=loopback_uri)

    assert not is_consent_required(client)
    assert is_consent_required(client, redirect_uri=other_uri)
    assert is_consent_required(client, redirect_uri=loopback_uri)


@pytest.mark.sqlite_only
def test_consent_for_unknown_client_is_stored_only_if_client_authenticates(
    auth_server, metadata_host
):
    key_metadata = {"token_endpoint_auth_method": "private_key_jwt", "jwks": ClientKey().jwks}
    public_client = OAuthClient(
        auth_server, metadata_host.publish_document("/public.json"), redirect_uri=APP_REDIRECT_URI
    )
    confidential_client = OAuthClient(
        auth_server,
        metadata_host.publish_document("/keyed.json", **key_metadata),
        redirect_uri=APP_REDIRECT_URI,
    )

    public_client.request_code(), confidential_client.request_code()

    assert (is_consent_required(public_client), is_consent_required(confidential_client)) == (
        True,
        False,
    )


@pytest.mark.sqlite_only
def test_consent_for_preregistered_client_is_stored(auth_server):
    client = create_client(
        auth_server, "--redirect-uri", APP_REDIRECT_URI, redirect_uri=APP_REDIRECT_URI
    )
    client.obtain_tokens()

    assert not is_consent_required(client)


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("changed_metadata", "requires_consent"),
    [
        ({"client_uri": "https://app.example/about"}, False),
        ({"redirect_uris": [APP_REDIRECT_URI, "https://app.example/new"]}, True),
        ({"token_endpoint_auth_method": "private_key_jwt", "jwks": ClientKey().jwks}, True),
    ],
)
def test_changed_redirect_uris_or_keys_require_new_consent(
    auth_server, client, changed_metadata, requires_consent
):
    client.obtain_tokens()

    auth_server.pin_document(build_client_document(**changed_metadata))

    assert is_consent_required(client) == requires_consent


def test_revocation_or_code_replay_deletes_stored_consent(auth_server, client):
    auth_server.run_cli("grants", "revoke", client.obtain_tokens().claims["grant_id"])
    assert is_consent_required(client)

    code = client.request_code()
    client.redeem_code(code), client.redeem_code(code)
    assert is_consent_required(client)

    for filter_options in ("--user", "alice"), ("--client", APP_CLIENT_ID):
        client.request_code()
        auth_server.run_cli("grants", "revoke", *filter_options)
        assert is_consent_required(client)


@pytest.mark.sqlite_only
def test_skip_consent_applies_only_to_https_redirect_uris(auth_server, client):
    auth_server.update_settings(
        clients={"rules": [{"client": APP_CLIENT_ID, "skip_consent": True}]}
    )

    assert not is_consent_required(client)
    assert is_consent_required(client, redirect_uri=LOOPBACK_REDIRECT_URI)


@pytest.mark.sqlite_only
def test_unknown_client_error_shows_page_with_link_unless_redirect_is_loopback(
    auth_server, metadata_host
):
    unknown_client = OAuthClient(
        auth_server, metadata_host.publish_document(), redirect_uri=APP_REDIRECT_URI
    )
    browser, invalid_parameters = unknown_client.get_browser(), {"code_challenge_method": "plain"}

    page = browser.open_page(unknown_client.build_authorization_url(**invalid_parameters))
    loopback_page = browser.open_page(
        unknown_client.build_authorization_url(
            **invalid_parameters, redirect_uri=LOOPBACK_REDIRECT_URI
        )
    )

    assert (page.status, page.location) == (400, None)
    (link,) = [link for link in page.links if link.startswith(APP_REDIRECT_URI)]
    for query in parse_url_query(link), parse_url_query(loopback_page.location):
        assert (query["error"], query["iss"]) == ("invalid_request", auth_server.issuer)
    assert browser.open_page(unknown_client.build_authorization_url(prompt="none")).location is None
