"""The OAuth endpoints and grant types, built on Authlib's framework-neutral classes."""
