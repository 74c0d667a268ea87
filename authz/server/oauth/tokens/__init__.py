"""Issuance and verification of access tokens and refresh tokens."""
