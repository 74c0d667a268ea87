"""One replica of a guarded MCP SDK server. Usage: approval_server.py ISSUER RESOURCE PORT"""

import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.request_state import RequestStateSecurity
from mcp.types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult

from authz.guard import Guard, Policy, Rule

issuer, resource, port = sys.argv[1:]
server = MCPServer("Notes", request_state_security=RequestStateSecurity(keys=[b"k" * 32]))


@server.tool()
def delete_note(note_id: str) -> str:
    print(f"deleted {note_id}.")
    return "Deleted."


@server.tool()
def delete_directory(name: str, context: Context) -> str | InputRequiredResult:
    if context.request_state != "elicited":
        schema = {"type": "object", "properties": {}}
        params = ElicitRequestFormParams(
            message="Also delete the notes in the directory?", requested_schema=schema
        )
        input_requests = {"delete_notes": ElicitRequest(params=params)}
        return InputRequiredResult(input_requests=input_requests, request_state="elicited")
    print(f"deleted {name}.")
    return f"Deleted: {context.input_responses['delete_notes'].action}."


guard = Guard(issuer, resource, Policy([Rule(tools=["delete_*"], approval="user")]))
app = guard.asgi(server.streamable_http_app(stateless_http=True))
uvicorn.run(app, port=int(port), log_level="warning")
