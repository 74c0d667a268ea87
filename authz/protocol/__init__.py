"""Formats and validation rules shared by the server and the guard, with no network I/O."""
