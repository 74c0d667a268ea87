"""The storage layer: tables, queries and migrations. No other package contains SQL."""
