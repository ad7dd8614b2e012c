"""Training scripts for the two bundled models."""
