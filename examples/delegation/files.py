"""The downstream Files server, which needs no delegation code.

`caller()` identifies the user, and `caller().actors` lists the servers that act for the user.
"""

import argparse

import uvicorn
from mcp.server.mcpserver import MCPServer

from authz.guard import Guard, Policy, caller

server = MCPServer("Files")


@server.tool()
def list_files() -> str:
    """List your files."""
    actors = [actor.get("resource", actor["sub"]) for actor in caller().actors]
    return f"plan.txt, for {caller().username}, through {', '.join(actors) or 'no other server'}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--issuer", default="http://127.0.0.1:9000")
    parser.add_argument("--port", type=int, default=8002)
    options = parser.parse_args()
    resource = f"http://127.0.0.1:{options.port}/mcp"
    guard = Guard(options.issuer, resource, Policy(scopes=["files:read"]))
    app = guard.create_app(server, stateless_http=True)
    uvicorn.run(app, port=options.port, log_level="warning")
