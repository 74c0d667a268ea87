"""Throughput of the token and authorization endpoints, compared with oidc-provider and Authlib."""

import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode

import jwt

from authz.common.encoding import generate_secret, hash_sha256
from benchmarks import token_plans
from benchmarks.load import (
    SERVER_CORE,
    LoadPlan,
    Schedule,
    pin_to_core,
    print_comparison,
    run_interleaved_plans,
)
from benchmarks.server import run_server
from benchmarks.token_plans import REFRESH_GRANT_COUNT, SCOPE
from tests.support.auth_server import APP_REDIRECT_URI, NOTES_RESOURCE
from tests.support.browser import Browser
from tests.support.http import create_http_client
from tests.support.processes import Process, allocate_port
from tests.support.tools import REPOSITORY_ROOT, require_node

PEER_CREDENTIALS = [("machine", "secret")]


class OidcProvider:
    """A process that runs peers/oidc_provider.mjs until `cleanup` closes."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.port = allocate_port()
        self.url = f"http://127.0.0.1:{self.port}"
        script_path = Path(__file__).with_name("peers") / "oidc_provider.mjs"
        command = require_node(), script_path, self.port, NOTES_RESOURCE, APP_REDIRECT_URI
        cleanup.enter_context(Process(*command, port=self.port, env={"NODE_ENV": "production"}))

    def build_client_credentials_plan(self) -> LoadPlan:
        return token_plans.build_client_credentials_plan(self.port, PEER_CREDENTIALS)

    def build_refresh_plan(self) -> LoadPlan:
        tokens = create_http_client().get(f"{self.url}/seed/{REFRESH_GRANT_COUNT}").json()
        return token_plans.build_refresh_plan(self.port, "app", tokens)

    def build_authorization_code_plan(self) -> LoadPlan:
        code_verifier, browser = generate_secret(), Browser(self.url)
        query = {"response_type": "code", "client_id": "app", "redirect_uri": APP_REDIRECT_URI}
        query |= {"resource": NOTES_RESOURCE, "scope": SCOPE, "state": "state"}
        query |= {"code_challenge": hash_sha256(code_verifier), "code_challenge_method": "S256"}
        url = f"{self.url}/auth?{urlencode(query)}"
        browser.open_page(url)
        cookie = browser.http.build_request("GET", url).headers["cookie"]
        return token_plans.build_authorization_code_plan(
            self.port, url, cookie, "app", code_verifier
        )


def start_authlib(cleanup: ExitStack, directory: Path) -> LoadPlan:
    """Start peers/authlib_orm.py and return its client credentials plan."""
    port = allocate_port()
    command = sys.executable, "-m", "granian", "--interface=wsgi", "--blocking-threads=1"
    env = {"DATABASE": str(directory / "authlib.db"), "RESOURCE": NOTES_RESOURCE}
    arguments = f"--port={port}", "benchmarks.peers.authlib_orm:app"
    process = cleanup.enter_context(
        Process(*command, *arguments, port=port, cwd=REPOSITORY_ROOT, env=env)
    )
    process.wait_until(lambda: create_http_client().get(f"http://127.0.0.1:{port}/"))
    return token_plans.build_client_credentials_plan(port, PEER_CREDENTIALS)


def verify_token(token: str, jwks_uri: str) -> None:
    """Verify the signature and claims of `token`, because wrk checks only its syntax."""
    keys = jwt.PyJWKSet.from_dict(create_http_client().get(jwks_uri).json())
    key = keys[jwt.get_unverified_header(token)["kid"]]
    assert jwt.decode(token, key, ["ES256"], audience=NOTES_RESOURCE)["scope"] == SCOPE


def main(schedule: Schedule) -> None:
    with ExitStack() as cleanup:
        server = cleanup.enter_context(run_server())
        with pin_to_core(SERVER_CORE):
            oidc_provider = OidcProvider(cleanup)
            authlib_plan = start_authlib(cleanup, server.auth_server.directory)
        jwks_uris = {
            "authz": server.auth_server.metadata["jwks_uri"],
            "oidc-provider": f"{oidc_provider.url}/jwks",
        }
        workloads = {
            "Client credentials": {
                "authz": server.build_client_credentials_plan,
                "oidc-provider": oidc_provider.build_client_credentials_plan,
                "Authlib with the ORM": lambda: authlib_plan,
            },
            "Refresh with rotation": {
                "authz": server.build_refresh_plan,
                "oidc-provider": oidc_provider.build_refresh_plan,
            },
            "Authorize and redeem": {
                "authz": server.build_authorization_code_plan,
                "oidc-provider": oidc_provider.build_authorization_code_plan,
            },
        }
        print(f"{'Workload, on one core':<58}{'authz':>10}{'peer':>10}  ratio (min to max)")
        for label, plan_factories in workloads.items():
            results = run_interleaved_plans(
                plan_factories, schedule, jit_plan_names=["oidc-provider"]
            )
            for name, jwks_uri in jwks_uris.items():
                verify_token(results[name][-1].sample_match, jwks_uri)
            for name in list(plan_factories)[1:]:
                print_comparison(f"{label} vs. {name}", results["authz"], results[name])
