"""The signing-key ring, and encryption at rest."""
