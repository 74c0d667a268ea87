"""Human approval of individual MCP calls."""
