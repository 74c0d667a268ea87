"""User accounts, passwords, second factors, login sessions and federated login."""
