"""Outbound HTTP: client factories, size and time limits, and SSRF-safe fetching."""
