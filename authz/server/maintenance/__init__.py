"""Tasks that affect the entire installation: setup, backup, migration and periodic cleanup."""
