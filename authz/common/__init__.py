"""Utilities with no OAuth or MCP knowledge."""
