"""Constants and helpers for testing the first-schema snapshot in this directory.

The snapshot's generator, make.py, runs only on the first schema and is in the Git history.
"""

from pathlib import Path

import httpx2

from tests.support.auth_server import APP_REDIRECT_URI
from tests.support.browser import create_in_process_browser
from tests.support.http import create_http_client
from tests.support.oauth import OAuthClient, parse_url_query

SNAPSHOT_DIRECTORY = Path(__file__).parent
ISSUER = "https://auth.example"


def use_in_process_transport(auth_server):
    """Restart `auth_server`, and route its HTTP client directly to the WSGI app."""
    auth_server.restart()
    auth_server.http = create_http_client(transport=httpx2.WSGITransport(auth_server.app))


def log_in_and_redeem_code(auth_server, username):
    """Run the authorization code flow as `username`, and return the token response."""
    client = OAuthClient(auth_server, redirect_uri=APP_REDIRECT_URI)
    browser = create_in_process_browser(auth_server)
    callback_url = browser.complete_authorization(client.build_authorization_url(), username)
    return client.redeem_code(parse_url_query(callback_url)["code"])
