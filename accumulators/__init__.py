"""Stamped accumulators: sums that count each contribution once, in the round it was meant for."""

from ..core.public import publish_names
from .accumulator import Accumulator, AccumulatorRegistry, StatsAccumulator, add_many
from .histogram import Histogram, HistogramAccumulator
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

publish_names(globals())
