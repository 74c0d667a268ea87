"""Human approval of a single call."""
