"""Read-only diagnostics that report configuration problems and how to fix them."""
