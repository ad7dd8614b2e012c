"""Labeled image datasets: loading, validation, splitting and synthetic tissue."""
