"""Supply data to `models.training`, and save, import and resolve model bundles."""
