"""Detect tissue, build the tile grid, and read tiles block by block."""
