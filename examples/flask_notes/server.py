"""A small MCP server in plain Flask, behind the guard. The policy is defined in Python.

authz serve --config examples/notes/authz.toml   # in one terminal
python examples/flask_notes/server.py            # in another
"""

import argparse
from collections import defaultdict
from typing import Any

from flask import Flask, request
from flask.typing import ResponseReturnValue

from authz.guard import Guard, Policy, Rule, caller

POLICY = Policy(
    scopes=["notes:read"],
    rules=[
        Rule(tools=["list_notes"]),
        Rule(tools=["add_note"], scopes=["notes:write"], rate="30/minute"),
    ],
)
ADD_NOTE_SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
}
TOOLS = [
    {"name": "list_notes", "description": "List your notes.", "inputSchema": {"type": "object"}},
    {"name": "add_note", "description": "Add a note.", "inputSchema": ADD_NOTE_SCHEMA},
]
CACHE_FIELDS = {"ttlMs": 0, "cacheScope": "private"}

app = Flask(__name__)
notes_by_user: dict[tuple[str, str], list[str]] = defaultdict(list)


def dispatch_request(message: dict[str, Any]) -> dict[str, Any] | None:
    """Return the result for the JSON-RPC request `message`, or None if it is unsupported."""
    notes = notes_by_user[caller().issuer, caller().subject]
    match message:
        case {"method": "server/discover"}:
            return {
                "supportedVersions": ["2026-07-28"],
                "capabilities": {"tools": {}},
                **CACHE_FIELDS,
            }
        case {"method": "tools/list"}:
            return {"tools": TOOLS, **CACHE_FIELDS}
        case {"method": "tools/call", "params": {"name": "list_notes"}}:
            return {"content": [{"type": "text", "text": note} for note in notes]}
        case {"method": "tools/call", "params": {"name": "add_note", "arguments": arguments}}:
            if not isinstance(arguments, dict) or not isinstance(arguments.get("text"), str):
                error_text = "The `text` argument must be a string."
                return {"content": [{"type": "text", "text": error_text}], "isError": True}
            notes.append(arguments["text"])
            return {"content": [{"type": "text", "text": "Added."}]}
    return None


@app.post("/mcp")
def handle_mcp_request() -> ResponseReturnValue:
    message = request.get_json()
    if "id" not in message:
        return "", 202
    envelope = {"jsonrpc": "2.0", "id": message["id"]}
    if (result := dispatch_request(message)) is None:
        return envelope | {"error": {"code": -32601, "message": "Method not found"}}, 404
    return envelope | {"result": {"resultType": "complete", **result}}


@app.get("/healthz")
def get_health() -> str:
    return "ok"


def main() -> None:
    parser = argparse.ArgumentParser(description="A Flask MCP server behind the guard.")
    parser.add_argument("--issuer", default="http://127.0.0.1:9000")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    resource = f"http://127.0.0.1:{options.port}/mcp"
    guard = Guard(issuer=options.issuer, resource=resource, policy=POLICY, skip=["/healthz"])
    app.wsgi_app = guard.wsgi(app.wsgi_app)  # type: ignore[method-assign]
    app.run(port=options.port)


if __name__ == "__main__":
    main()
