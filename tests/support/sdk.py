"""Factories for the MCP Python SDK's OAuth clients, with a simulated user."""

import asyncio
import warnings

from mcp.client.oauth import BrowserAuth
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

from tests.support.auth_server import APP_CLIENT_ID, LOOPBACK_REDIRECT_URI
from tests.support.browser import Browser
from tests.support.oauth import parse_url_query


class SimulatedUser:
    """A user who signs in and consents to every authorization request.

    The query parameters of each request are appended to `authorization_requests`.
    """

    def __init__(self, auth_server, username="alice"):
        self.browser = Browser(auth_server.issuer)
        self.username = username
        self.authorization_requests = []

    def grant_consent(self, url):
        self.authorization_requests.append(parse_url_query(url))
        return self.browser.complete_authorization(url, self.username)


def create_browser_auth(user, client_id=APP_CLIENT_ID, **options):
    """Return a BrowserAuth, which opens a loopback URL that redirects to the issuer."""
    tasks = set()

    def complete_authorization(url):
        http = user.browser.http
        http.get(user.grant_consent(http.get(url).headers["location"]))

    async def open_url(url):
        tasks.add(asyncio.create_task(asyncio.to_thread(complete_authorization, url)))

    return BrowserAuth("Example App", client_metadata_url=client_id, open_url=open_url, **options)


class InMemoryTokenStorage:
    tokens = client_info = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client_info

    async def set_client_info(self, client_info):
        self.client_info = client_info


def create_legacy_auth(user, server_url, client_id=APP_CLIENT_ID):
    """Return a provider from the deprecated `mcp.client.auth`, which most installed clients use."""
    authorization_responses = []

    async def handle_redirect(url):
        authorization_responses.append(
            parse_url_query(await asyncio.to_thread(user.grant_consent, url))
        )

    async def handle_callback():
        return AuthorizationCodeResult(**authorization_responses.pop())

    with warnings.catch_warnings(action="ignore"):
        from mcp.client.auth import OAuthClientProvider

        metadata = OAuthClientMetadata(redirect_uris=[LOOPBACK_REDIRECT_URI])
        return OAuthClientProvider(
            server_url,
            metadata,
            InMemoryTokenStorage(),
            handle_redirect,
            handle_callback,
            client_id,
        )
