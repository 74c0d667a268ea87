"""A reverse proxy that applies the guard to MCP servers written in any language."""
