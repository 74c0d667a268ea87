"""User consent to authorization requests and device authorization requests."""
