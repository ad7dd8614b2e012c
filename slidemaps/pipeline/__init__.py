"""Resolve input slides, and run each through its stages on the workers."""
