"""Ways to carry messages between two ranks: in one process, on one host, or over a network."""
