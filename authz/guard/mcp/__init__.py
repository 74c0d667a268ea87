"""The MCP wire format: JSON-RPC messages, headers, server-sent events and errors."""
