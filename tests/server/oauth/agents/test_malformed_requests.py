"""Requests that are valid except for one parameter, claim or header."""

import pytest
from werkzeug.test import EnvironBuilder

from tests.support.assertions import IDP_ISSUER, WORKLOAD_ISSUER, AssertionIssuer, send_assertion
from tests.support.auth_server import (
    FILES_RESOURCE,
    NOTES_RESOURCE,
    build_client_document,
    build_notes_resource,
)
from tests.support.clients import (
    ClientKey,
    build_basic_auth_headers,
    create_client,
    create_machine_client,
    request_machine_token,
)
from tests.support.dpop import DpopClient
from tests.support.oauth import OAuthClient, parse_url_query

pytestmark = pytest.mark.sqlite_only


def test_empty_claim_is_treated_as_missing(auth_server, get_error_and_reason):
    workload_issuer, key = AssertionIssuer(auth_server, WORKLOAD_ISSUER), ClientKey()
    auth_server.update_settings(trusted_issuers=[workload_issuer.build_settings("workload")])
    machine_client = create_machine_client(
        auth_server, "--jwks", key.write_jwks(auth_server.directory)
    )

    assert (
        request_machine_token(
            machine_client, **key.build_assertion_parameters(machine_client, jti="")
        ).error
        == "invalid_client"
    )
    assert (
        get_error_and_reason(
            send_assertion(OAuthClient(auth_server), workload_issuer.sign_assertion(sub=""))
        )[1]
        == "assertion_claim"
    )


def test_workload_request_with_invalid_client_credentials_is_rejected(auth_server):
    workload_issuer = AssertionIssuer(auth_server, WORKLOAD_ISSUER)
    auth_server.update_settings(trusted_issuers=[workload_issuer.build_settings("workload")])
    machine_client = create_machine_client(auth_server)
    anonymous_client = OAuthClient(auth_server, None)

    assert send_assertion(anonymous_client, workload_issuer.sign_assertion()).status == 200
    assert (
        send_assertion(
            anonymous_client,
            workload_issuer.sign_assertion(),
            headers=build_basic_auth_headers(machine_client.id, "x"),
        ).status
        == 401
    )
    assert (
        send_assertion(
            anonymous_client,
            workload_issuer.sign_assertion(),
            **ClientKey().build_assertion_parameters(machine_client),
        ).status
        == 401
    )


def test_repeated_request_uri_parameter_is_rejected(auth_server, client):
    par_response = client.post_to_endpoint(
        "pushed_authorization_request", **parse_url_query(client.build_authorization_url())
    )
    query = {"client_id": client.id, "request_uri": [par_response["request_uri"]] * 2}

    assert (
        auth_server.http.get(
            auth_server.metadata["authorization_endpoint"], params=query
        ).status_code
        == 400
    )


def test_revocation_feed_rejects_oversized_since_parameter(auth_server):
    url = auth_server.metadata["revocation_feed_endpoint"]

    assert auth_server.http.get(url, params={"nonce": "n", "since": "1" * 999}).status_code == 400


def test_truncated_request_body_is_rejected(auth_server):
    machine_client, statuses = create_machine_client(auth_server), []
    form = (
        f"grant_type=client_credentials&client_id={machine_client.id}"
        f"&client_secret={machine_client.secret}"
    )
    content_type = "application/x-www-form-urlencoded"

    for missing_byte_count in 0, 9:
        request = EnvironBuilder(
            "/token", auth_server.issuer, method="POST", data=form, content_type=content_type
        )
        environ = request.get_environ() | {"CONTENT_LENGTH": str(len(form) + missing_byte_count)}
        auth_server.app(environ, lambda status, _: statuses.append(status[:3]))

    assert statuses == ["200", "400"]


def test_userinfo_reports_proof_for_other_access_token(auth_server, client):
    dpop_client = DpopClient(client)
    token = dpop_client.obtain_tokens(scope="openid")["access_token"]
    headers = {
        "Authorization": f"DPoP {token}",
        "DPoP": dpop_client.sign_proof("userinfo", token="other"),
    }

    response = auth_server.http.post(auth_server.metadata["userinfo_endpoint"], headers=headers)

    assert response.status_code == 401
    assert "ath does not match the access token" in response.text


def test_default_resource_is_not_used_when_id_jag_lists_other_resources(
    auth_server, get_error_and_reason
):
    enterprise_issuer = AssertionIssuer(auth_server, IDP_ISSUER)
    mail_resource = "https://mail.example/mcp"
    resources = [
        build_notes_resource() | {"default": True},
        build_notes_resource(FILES_RESOURCE),
        build_notes_resource(mail_resource),
    ]
    trusted_issuer = enterprise_issuer.build_settings("enterprise", resources=["*"])
    auth_server.update_settings(resources=resources, trusted_issuers=[trusted_issuer])
    agent_client = create_client(auth_server)

    response = send_assertion(
        agent_client,
        enterprise_issuer.sign_id_jag(agent_client, resource=[FILES_RESOURCE, mail_resource]),
    )

    assert get_error_and_reason(response) == ("invalid_target", "missing_resource")
    assert (
        send_assertion(
            agent_client, enterprise_issuer.sign_id_jag(agent_client, resource=mail_resource)
        ).claims["aud"]
        == mail_resource
    )


def test_machine_client_requesting_unpermitted_scope_without_defaults_is_rejected(auth_server):
    auth_server.update_settings(
        resources=[{"url": NOTES_RESOURCE, "scopes": {"notes:read": {}, "notes:write": {}}}]
    )

    assert (
        request_machine_token(create_machine_client(auth_server), scope="notes:write").error
        == "invalid_scope"
    )


def test_client_without_authorization_code_grant_cannot_start_authorization(auth_server):
    auth_server.pin_document(build_client_document(grant_types=["refresh_token"]))

    response = auth_server.http.get(OAuthClient(auth_server).build_authorization_url())

    assert parse_url_query(response.headers["location"])["error"] == "unauthorized_client"


def test_error_response_has_nosniff_header(client):
    assert client.refresh_tokens("<html>").headers["x-content-type-options"] == "nosniff"


def test_wildcard_claim_pattern_does_not_match_absent_claim(auth_server, get_error_and_reason):
    workload_issuer = AssertionIssuer(auth_server, WORKLOAD_ISSUER)
    auth_server.update_settings(
        trusted_issuers=[workload_issuer.build_settings("workload", claims={"team": "*"})]
    )

    assert (
        send_assertion(
            OAuthClient(auth_server), workload_issuer.sign_assertion(team="tools")
        ).status
        == 200
    )
    assert (
        get_error_and_reason(
            send_assertion(OAuthClient(auth_server), workload_issuer.sign_assertion())
        )[1]
        == "subject_not_trusted"
    )
