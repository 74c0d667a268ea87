"""Throughput of the server endpoints and pages that the `tokens` part does not measure."""

import json
import statistics
import time
from collections.abc import Callable

from authz.common.encoding import encode_base64url
from authz.protocol.access_token import ACCESS_TOKEN_URN, TOKEN_EXCHANGE_GRANT_TYPE
from authz.protocol.revocation_feed import FEED_PAGE_SIZE, generate_revocation_id
from benchmarks.load import (
    ACCESS_TOKEN_PATTERN,
    LoadPlan,
    LoadRequest,
    Schedule,
    build_form_request,
    build_get_request,
    run_load,
)
from benchmarks.server import BenchmarkServer, run_server
from tests.support.auth_server import APP_CLIENT_ID, NOTES_RESOURCE
from tests.support.browser import PASSWORD, Browser
from tests.support.clients import (
    ClientKey,
    build_basic_auth_headers,
    create_client,
    create_machine_client,
    request_machine_token,
)
from tests.support.dpop import DpopClient
from tests.support.oauth import read_revocation_feed

JWT_PATTERN = "^ey[%w_%-]+%.ey"
# This value must exceed the number of requests that the server handles in one second.
SINGLE_USE_REQUEST_COUNT = 8000


def build_plan_factories(server: BenchmarkServer) -> dict[str, Callable[[], LoadPlan]]:
    """Create the test data on `server`, and return a plan factory for each output label."""
    auth_server = server.auth_server
    access_token = server.tokens["access_token"]
    metadata = auth_server.metadata
    resource_client = create_client(auth_server, "--for-resource", NOTES_RESOURCE)
    auth_headers = build_basic_auth_headers(resource_client.id, resource_client.secret)

    def build_plan_factory(request: LoadRequest, pattern: str) -> Callable[[], LoadPlan]:
        unique_matches = pattern == ACCESS_TOKEN_PATTERN
        return lambda: LoadPlan(server.port, [request], pattern, unique_matches=unique_matches)

    def build_get_plan_factory(url: str, pattern: str) -> Callable[[], LoadPlan]:
        return build_plan_factory(build_get_request(url), pattern)

    def build_session_plan_factory(url: str, pattern: str) -> Callable[[], LoadPlan]:
        headers = {"Cookie": server.get_cookie_header(url)}
        return build_plan_factory(build_get_request(url, headers), pattern)

    auth_server.container.db.run_transaction(
        auth_server.container.revocation_service.publish_revocations,
        [generate_revocation_id() for _ in range(FEED_PAGE_SIZE)],
    )
    feed_url = f"{metadata['revocation_feed_endpoint']}?nonce=n"
    feed_cursor = read_revocation_feed(auth_server)["cursor"]
    introspection_request = build_form_request(
        metadata["introspection_endpoint"], auth_headers, token=access_token
    )
    exchange_request = build_form_request(
        "/token",
        grant_type=TOKEN_EXCHANGE_GRANT_TYPE,
        subject_token=access_token,
        subject_token_type=ACCESS_TOKEN_URN,
        client_id=APP_CLIENT_ID,
    )
    call = {"method": "tools/call", "name": "delete_note", "arguments": {"id": 1}, "other": {}}
    approval_request = build_form_request(
        metadata["approval_endpoint"],
        auth_headers,
        action="ask",
        token=access_token,
        call=encode_base64url(json.dumps(call).encode()),
    )
    consent_url = server.app_client.build_authorization_url(prompt="consent")
    return {
        "Metadata": build_get_plan_factory("/.well-known/oauth-authorization-server", "issuer"),
        "JWKS": build_get_plan_factory(metadata["jwks_uri"], "keys"),
        "Revocation feed, no new entries": build_get_plan_factory(
            f"{feed_url}&since={feed_cursor}", JWT_PATTERN
        ),
        f"Revocation feed, {FEED_PAGE_SIZE:,} entries": build_get_plan_factory(
            feed_url, JWT_PATTERN
        ),
        "Introspection": build_plan_factory(introspection_request, '"active":true'),
        "Token exchange": build_plan_factory(exchange_request, ACCESS_TOKEN_PATTERN),
        "Client credentials with a signed assertion": lambda: build_assertion_plan(server),
        "Client credentials with DPoP": lambda: build_dpop_plan(server),
        "Request for a pending approval": build_plan_factory(approval_request, "url"),
        "Sign-in page": build_get_plan_factory(f"{auth_server.issuer}/sign-in", "password"),
        "Consent page": build_session_plan_factory(consent_url, "decision"),
        "Account page": build_session_plan_factory(f"{auth_server.issuer}/account", "Disconnect"),
    }


def build_assertion_plan(server: BenchmarkServer) -> LoadPlan:
    key = ClientKey()
    jwks_path = key.write_jwks(server.auth_server.directory)
    client = create_machine_client(server.auth_server, "--jwks", jwks_path)
    requests = [
        build_form_request(
            "/token", grant_type="client_credentials", **key.build_assertion_parameters(client)
        )
        for _ in range(SINGLE_USE_REQUEST_COUNT)
    ]
    return LoadPlan(server.port, requests, single_use=True)


def build_dpop_plan(server: BenchmarkServer) -> LoadPlan:
    client = DpopClient(server.machine_client)
    request_machine_token(client)  # The first request obtains the server's DPoP nonce.
    auth_headers = build_basic_auth_headers(client.id, client.secret)
    requests = [
        build_form_request(
            "/token", auth_headers | {"DPoP": client.sign_proof()}, grant_type="client_credentials"
        )
        for _ in range(SINGLE_USE_REQUEST_COUNT)
    ]
    return LoadPlan(server.port, requests, single_use=True)


def measure_password_login_ms(server: BenchmarkServer) -> float:
    browser = Browser(server.auth_server.issuer)
    page = browser.open_page(f"{server.auth_server.issuer}/sign-in")
    start_time = time.perf_counter()
    assert browser.submit_form(page, username="alice", password=PASSWORD).url.endswith("/account")
    return (time.perf_counter() - start_time) * 1000


def main(schedule: Schedule) -> None:
    client_rules = [{"client": APP_CLIENT_ID, "grants": ["token_exchange"]}]
    round_count = min(schedule.rounds, 3)
    with run_server(clients={"rules": client_rules}) as server:
        print(f"{'On one core':<58}{'rate':>10}  (min to max)")
        for label, build_plan in build_plan_factories(server).items():
            rates = [run_load(build_plan(), 1).requests_per_second for _ in range(round_count)]
            rate_range = f"({min(rates):,.0f} to {max(rates):,.0f})"
            print(f"{label:<58}{statistics.median(rates):>8,.0f}/s  {rate_range}")
        login_ms = statistics.median(measure_password_login_ms(server) for _ in range(5))
        print(f"{'Password sign-in, including the account page':<58}{login_ms:>7.0f} ms")
