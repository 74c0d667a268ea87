"""Verification of access tokens and DPoP proofs."""
