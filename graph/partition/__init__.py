"""Cutting a graph into parts that run on different threads or workers."""
