"""A notes server on the MCP SDK, behind the guard.

authz serve --config examples/notes/authz.toml   # in one terminal
python examples/notes/server.py                  # in another

To see its calls in `authz activity`, set AUTHZ_CLIENT_ID and AUTHZ_CLIENT_SECRET to the output of
`authz clients create --name Notes --for-resource http://127.0.0.1:8000/mcp`.
"""

import argparse
import secrets
from collections import defaultdict
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ResourceError, ToolError
from mcp.types import ToolAnnotations

from authz.guard import Guard, caller

POLICY_PATH = Path(__file__).with_name("policy.toml")

server = MCPServer("Notes")
notes_by_user: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)


def get_user_notes() -> dict[str, str]:
    return notes_by_user[caller().issuer, caller().subject]


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def whoami() -> str:
    """Return the caller's username and scopes."""
    return f"{caller().username or caller().client_id} with {' '.join(caller().scopes)}"


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def list_notes() -> dict[str, str]:
    """List your notes by ID."""
    return get_user_notes()


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
def add_note(text: str) -> str:
    """Add a note, and return its ID."""
    note_id = secrets.token_hex(4)
    get_user_notes()[note_id] = text
    return note_id


@server.tool()
def delete_note(note_id: str) -> str:
    """Delete one of your notes."""
    if get_user_notes().pop(note_id, None) is None:
        raise ToolError("The note_id does not match any of your notes.")
    return "Deleted."


@server.resource("notes://{note_id}", name="note")
def read_note(note_id: str) -> str:
    """Return one of your notes."""
    if note_id not in get_user_notes():
        raise ResourceError("The note_id does not match any of your notes.")
    return get_user_notes()[note_id]


@server.prompt()
def summarize() -> str:
    """Request a summary of your notes."""
    return "Summarize these notes:\n" + "\n".join(get_user_notes().values())


def main() -> None:
    parser = argparse.ArgumentParser(description="A notes server behind the guard.")
    parser.add_argument("--issuer", default="http://127.0.0.1:9000")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--resource", help="the URL that clients use (default: the loopback URL)")
    parser.add_argument("--policy", default=POLICY_PATH)
    options = parser.parse_args()

    resource = options.resource or f"http://127.0.0.1:{options.port}/mcp"
    guard = Guard(issuer=options.issuer, resource=resource, policy=options.policy)
    app = guard.create_app(server, stateless_http=True)
    uvicorn.run(app, port=options.port, log_level="warning")


if __name__ == "__main__":
    main()
