"""Compiler passes. Each takes a graph's outputs and returns new ones. None changes its input."""
