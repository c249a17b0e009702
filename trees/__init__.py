"""Boosted trees: what a worker computes in a round, and the trained ensemble."""

from .settings import BoostedTrees

__all__ = ["BoostedTrees"]
