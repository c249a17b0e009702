"""Losses and their metrics, for trees and networks alike. Each is one subclass of `Objective`."""

from .base import Objective
from .registry import find_objective, make_objective

__all__ = ["Objective", "find_objective", "make_objective"]
