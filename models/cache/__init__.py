"""The per-user cache: verified entries, their locks, and eviction."""
