"""OAuth clients: lookup, metadata validation, caching and the operator's client policy."""
