"""Policy rules and their evaluation."""
