"""`predict` and `evaluate`, which score each image as a small slide."""
