"""Evaluation of the bundled pair on held-out data, never used for selection or tuning."""
