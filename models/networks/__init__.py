"""Network architectures, each an encoder with a classification head."""
