import logging

import pytest

from authz.common.clock import DAY, HOUR
from tests.support.auth_server import APP_CLIENT_ID, LOOPBACK_REDIRECT_URI, NOTES_RESOURCE
from tests.support.clients import (
    ClientKey,
    build_basic_auth_headers,
    create_client,
    create_machine_client,
    request_machine_token,
)
from tests.support.oauth import OAuthClient, is_token_active

sqlite_only = pytest.mark.sqlite_only


def request_token_with_basic_auth(client, headers, **parameters):
    return request_machine_token(client, headers=headers, **{"client_secret": None} | parameters)


def test_secret_is_accepted_in_body_or_basic_header_with_optional_client_id(auth_server):
    machine_client = create_machine_client(auth_server)
    basic_headers = build_basic_auth_headers(machine_client.id, machine_client.secret)
    percent_encoded_headers = build_basic_auth_headers(
        machine_client.id.replace("_", "%5F"), machine_client.secret.replace("_", "%5F")
    )

    assert request_machine_token(machine_client).status == 200
    assert request_token_with_basic_auth(machine_client, basic_headers).status == 200
    assert (
        request_token_with_basic_auth(
            machine_client, percent_encoded_headers, client_id=None
        ).status
        == 200
    )


@sqlite_only
def test_wrong_missing_or_mismatched_credentials_are_rejected(auth_server):
    machine_client = create_machine_client(auth_server)
    other_client = create_machine_client(auth_server)

    for response in (
        request_machine_token(machine_client, client_secret="wrong"),
        request_machine_token(machine_client, client_secret=None),
        request_machine_token(machine_client, client_secret=other_client.secret),
        request_machine_token(machine_client, client_id=None),
        request_machine_token(machine_client, client_id="c_" + "0" * 24),
        request_token_with_basic_auth(
            machine_client, build_basic_auth_headers(other_client.id, other_client.secret)
        ),
        request_token_with_basic_auth(
            machine_client, build_basic_auth_headers(machine_client.id, "")
        ),
        request_token_with_basic_auth(
            machine_client, build_basic_auth_headers("\0é", "é"), client_id=None
        ),
        request_token_with_basic_auth(machine_client, {"Authorization": "Basic !"}),
        request_token_with_basic_auth(machine_client, {"Authorization": "Basic /w=="}),
        request_token_with_basic_auth(machine_client, {"Authorization": b"Basic \xe9"}),
    ):
        assert (response.status, response.error) == (401, "invalid_client")
        assert response.headers["www-authenticate"].startswith("Basic")


@sqlite_only
def test_request_with_two_authentication_methods_is_rejected(auth_server):
    machine_client = create_machine_client(auth_server)

    basic_and_body_response = request_machine_token(
        machine_client, headers=build_basic_auth_headers(machine_client.id, machine_client.secret)
    )
    secret_and_assertion_response = request_machine_token(
        machine_client, **ClientKey().build_assertion_parameters(machine_client)
    )

    assert basic_and_body_response.error == secret_and_assertion_response.error == "invalid_request"


@sqlite_only
def test_public_client_may_send_empty_password_or_bearer_header_but_no_secret(auth_server, client):
    tokens = client.obtain_tokens()

    assert (
        client.refresh_tokens(tokens, headers=build_basic_auth_headers(APP_CLIENT_ID, "")).status
        == 200
    )
    assert client.refresh_tokens(tokens, headers={"Authorization": "Bearer old"}).status == 200
    assert client.refresh_tokens(tokens, client_secret="unexpected").error == "invalid_client"


@sqlite_only
def test_preregistered_client_needs_secret_to_redeem_code(auth_server):
    client = create_client(auth_server, "--redirect-uri", LOOPBACK_REDIRECT_URI)
    code = client.request_code()

    assert client.redeem_code(code, client_secret=None).error == "invalid_client"
    assert client.refresh_tokens(client.redeem_code(code)).claims["client_id"] == client.id


def test_old_secret_is_accepted_until_overlap_expires(auth_server):
    old_secret_client = create_machine_client(auth_server)
    token = request_machine_token(old_secret_client)["access_token"]

    secret = auth_server.run_cli("clients", "rotate-secret", old_secret_client.id, "--json")[
        "client_secret"
    ]
    new_secret_client = OAuthClient(auth_server, old_secret_client.id, secret=secret)

    auth_server.clock.advance_time(600)
    assert is_token_active(auth_server, token)
    auth_server.clock.advance_time(DAY - HOUR)
    assert (
        request_machine_token(old_secret_client).status
        == request_machine_token(new_secret_client).status
        == 200
    )
    auth_server.clock.advance_time(HOUR)
    assert (
        request_machine_token(old_secret_client).status,
        request_machine_token(new_secret_client).status,
    ) == (401, 200)


def test_rotation_without_overlap_revokes_older_secrets_and_issued_tokens(auth_server):
    machine_client = create_machine_client(auth_server)
    token = request_machine_token(machine_client)["access_token"]
    second_secret = auth_server.run_cli("clients", "rotate-secret", machine_client.id, "--json")[
        "client_secret"
    ]

    third_secret = auth_server.run_cli(
        "clients", "rotate-secret", machine_client.id, "--overlap=0", "--json"
    )["client_secret"]

    assert (
        request_machine_token(machine_client).status
        == request_machine_token(machine_client, client_secret=second_secret).status
        == 401
    )
    assert not is_token_active(auth_server, token)
    assert is_token_active(
        auth_server,
        request_machine_token(machine_client, client_secret=third_secret)["access_token"],
    )


@sqlite_only
def test_secrets_and_assertions_are_absent_from_database_and_log(auth_server, caplog):
    caplog.set_level(logging.DEBUG)
    key = ClientKey()
    machine_client = create_machine_client(auth_server, "--for-resource", NOTES_RESOURCE)
    signing_client = create_machine_client(
        auth_server, "--jwks", key.write_jwks(auth_server.directory)
    )
    assertion_parameters = key.build_assertion_parameters(signing_client)
    assert (
        request_machine_token(machine_client).status
        == request_machine_token(signing_client, **assertion_parameters).status
        == 200
    )
    rotated_secret = auth_server.run_cli("clients", "rotate-secret", machine_client.id, "--json")[
        "client_secret"
    ]

    database_bytes = b"".join(
        file.read_bytes() for file in (auth_server.directory / "data").glob("authz.db*")
    )

    assert machine_client.id.encode() in database_bytes
    for secret in machine_client.secret, rotated_secret, assertion_parameters["client_assertion"]:
        assert secret.encode() not in database_bytes
        assert secret not in caplog.text
