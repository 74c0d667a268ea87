"""End-user operations: login, second factors, setup links and account changes."""
