"""Table definitions, with their record types and queries."""
