"""Compute tile tables, regions and statistics from stored scores."""
