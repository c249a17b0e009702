"""Importing PyTorch modules. Only this package imports PyTorch, and only the driver imports it."""
