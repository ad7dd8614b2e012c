"""The stored formats of a run: the tile store, the map store and the summary."""
