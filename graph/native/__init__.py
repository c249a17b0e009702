"""Compiled forms of the ops, and running a list of them on threads without returning to Python.

A `plan_*` function returns the loops that compute an op, or None if it cannot handle the dtypes.
"""
