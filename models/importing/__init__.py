"""Import third-party classifiers and foundation model encoders."""
