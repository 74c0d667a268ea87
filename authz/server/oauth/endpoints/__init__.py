"""The OAuth endpoints and their routes."""
