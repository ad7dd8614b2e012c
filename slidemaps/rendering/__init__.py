"""Render slides and their maps as images and figures."""
