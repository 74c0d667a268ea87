"""The pages for end users, one Flask blueprint per module."""
