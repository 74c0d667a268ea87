"""The framework-neutral steps that authenticate and authorize a request."""
