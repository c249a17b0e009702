"""Metrics. Each is exact over the rows of all ranks, however those are spread."""
