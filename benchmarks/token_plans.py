"""Load plans for the token and authorization endpoints of any authorization server."""

from collections.abc import Sequence

from benchmarks.load import LoadPlan, build_form_request, build_get_request
from tests.support.auth_server import APP_REDIRECT_URI, NOTES_RESOURCE
from tests.support.clients import build_basic_auth_headers

SCOPE = "notes:read"
# The number of distinct grants that one round of refresh requests uses.
REFRESH_GRANT_COUNT = 2000


def build_client_credentials_plan(port: int, credentials: Sequence[tuple[str, str]]) -> LoadPlan:
    fields = {"grant_type": "client_credentials", "scope": SCOPE, "resource": NOTES_RESOURCE}
    requests = [
        build_form_request("/token", build_basic_auth_headers(client_id, secret), **fields)
        for client_id, secret in credentials
    ]
    return LoadPlan(port, requests)


def build_refresh_plan(port: int, client_id: str, refresh_tokens: Sequence[str]) -> LoadPlan:
    """Build a plan that uses each of `refresh_tokens`, and then the newly issued tokens."""
    fields = {"grant_type": "refresh_token", "client_id": client_id, "resource": NOTES_RESOURCE}
    return LoadPlan(
        port,
        [build_form_request("/token", refresh_token=token, **fields) for token in refresh_tokens],
        single_use=True,
        follow_up_pattern='"refresh_token":"([^"]+)"',
        follow_up_request=build_form_request("/token", refresh_token="VALUE", **fields),
    )


def build_authorization_code_plan(
    port: int, url: str, cookie: str, client_id: str, code_verifier: str
) -> LoadPlan:
    """Build a plan that counts an authorization request and its code redemption as one request."""
    token_request = build_form_request(
        "/token",
        grant_type="authorization_code",
        code="VALUE",
        resource=NOTES_RESOURCE,
        client_id=client_id,
        code_verifier=code_verifier,
        redirect_uri=APP_REDIRECT_URI,
    )
    return LoadPlan(
        port,
        [build_get_request(url, {"Cookie": cookie})],
        follow_up_pattern="[?&]code=([^&]+)",
        follow_up_request=token_request,
    )
