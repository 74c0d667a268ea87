"""The Reports server, whose tool calls the Files server for the user with an exchanged token.

Set AUTHZ_CLIENT_ID and AUTHZ_CLIENT_SECRET to the output of `authz clients create --for-resource`.
"""

import argparse

import uvicorn
from mcp import Client
from mcp.server.mcpserver import MCPServer

from authz.guard import Guard


def create_server(guard: Guard, files_url: str) -> MCPServer:
    server = MCPServer("Reports")

    @server.tool()
    async def write_report() -> str:
        """Write a report on your files."""
        async with Client(files_url, auth=await guard.exchange(files_url)) as files_client:
            listing = await files_client.call_tool("list_files")
        return f"A report on {listing.content[0].text}"

    return server


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--issuer", default="http://127.0.0.1:9000")
    parser.add_argument("--port", type=int, default=8001)
    parser.add_argument("--files", default="http://127.0.0.1:8002/mcp")
    options = parser.parse_args()
    guard = Guard(options.issuer, f"http://127.0.0.1:{options.port}/mcp")
    app = guard.create_app(create_server(guard, options.files), stateless_http=True)
    uvicorn.run(app, port=options.port, log_level="warning")
