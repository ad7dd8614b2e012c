"""Slides, models and clusters that the tests and the benchmarks build."""
