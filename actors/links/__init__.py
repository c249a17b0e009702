"""Links: ways to carry messages between two ranks, in one process, on one host, or further.

A new link is one module with a `Transport` and a `Channel`, and one line in `mesh._TRANSPORTS`.
"""
