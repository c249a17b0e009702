"""Stamped accumulators: sums that count each contribution once, in the round it was meant for."""

from ..core.public import publish_classes
from .accumulator import Accumulator, StatsAccumulator, add_many
from .histogram import Histogram, HistogramAccumulator
from .registry import AccumulatorRegistry
from .stats import Stats
from .summary import make_summary

__all__ = [
    "Accumulator",
    "AccumulatorRegistry",
    "Histogram",
    "HistogramAccumulator",
    "Stats",
    "StatsAccumulator",
    "add_many",
    "make_summary",
]

publish_classes(globals())
