"""A notes server with no OAuth code, to run behind `authz gateway`.

The gateway identifies the caller in `X-Authz-*` headers. They can be trusted only while the
gateway is the only program that can connect to this server.
"""

import argparse
from collections import defaultdict
from urllib.parse import unquote

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("Notes")
notes_by_user: dict[tuple[str, str], list[str]] = defaultdict(list)


def get_identity_header(context: Context, name: str) -> str:
    return unquote(context.headers.get(f"x-authz-{name}", ""))


def get_user_notes(context: Context) -> list[str]:
    issuer, subject = (get_identity_header(context, name) for name in ("issuer", "subject"))
    return notes_by_user[issuer, subject]


@server.tool()
def whoami(context: Context) -> str:
    """Return the caller's username and scopes."""
    username, scopes = (get_identity_header(context, name) for name in ("username", "scopes"))
    return f"{username} with {scopes}"


@server.tool()
def list_notes(context: Context) -> list[str]:
    """List the caller's notes."""
    return get_user_notes(context)


@server.tool()
def add_note(text: str, context: Context) -> str:
    """Add a note."""
    get_user_notes(context).append(text)
    return "Added."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A notes server for `authz gateway`.")
    parser.add_argument("--port", type=int, default=3000)
    app = server.streamable_http_app(stateless_http=True)
    uvicorn.run(app, port=parser.parse_args().port, log_level="warning")
