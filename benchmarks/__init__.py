"""Benchmarks behind the numbers in the docs. Run as `python -m benchmarks.NAME DATA WORK`."""
