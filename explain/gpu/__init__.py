"""One server process per GPU, which resamples and scores for many readers."""
