"""Revocation IDs, the revocation feed and issuance suspensions."""
