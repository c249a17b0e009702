"""Turning feature values into bins, once, before any tree is grown."""
