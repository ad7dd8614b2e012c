"""Model bundles, networks, labeled datasets and learning algorithms."""
