"""Passes: functions from a symbol to one that computes the same. None changes its input."""
