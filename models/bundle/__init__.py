"""The model bundle format, and the interpretation of outputs. Never imports torch."""
