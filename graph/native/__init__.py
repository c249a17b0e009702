"""Compiled tasks, and the threads that run a list of them without returning to Python."""
