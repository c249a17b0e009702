"""What each effort tries, and how much work it may spend. No budget counts seconds."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

_LEAST_SAMPLE_ROWS = 1 << 13


@dataclass(frozen=True)
class Portfolio:
    """The candidate models and the budgets of one effort."""

    #: Settings of trees, by name. Features are chosen with the first.
    shapes: Mapping[str, Mapping[str, Any]]
    #: Settings of `TabularNet`, by name.
    networks: Mapping[str, Mapping[str, Any]]
    #: A table with more rows or cells than these is searched on a sample.
    sample_rows: int
    sample_cells: int
    #: Up to five fifths of the rows are held out in turn, until about this many have been.
    held_out_rows: int
    #: For a trial on 10,000 rows: the learning rate, and the most rounds.
    rate: float
    rounds: int
    #: About how many models of trees are refitted, and the rounds that each aims for.
    members: int
    member_rounds: int
    least_rate: float
    #: The rounds that the one fit to a table that was sampled aims for.
    large_rounds: int

    def count_sample_rows(self, features: Sized) -> int:
        return min(self.sample_rows, max(self.sample_cells // len(features), _LEAST_SAMPLE_ROWS))


def _trees(depth: int, l2: float, **more: Any) -> dict[str, Any]:
    return {"max_depth": depth, "l2": l2, "min_child_weight": 0.1, **more}


_SHAPES = {
    "medium trees": _trees(6, 1, random_cuts=4, subsample=0.6),
    "deep trees": _trees(9, 3, random_cuts=1, colsample=0.7),
    "shallow trees": _trees(4, 10, colsample=0.5, min_child_weight=1),
}
_MORE_SHAPES = {
    "very deep trees": _trees(11, 1, random_cuts=1, colsample=0.5, subsample=0.8),
    "exact trees": _trees(7, 10, colsample=0.7, subsample=0.8, min_child_weight=3),
    "very shallow trees": _trees(3, 3, random_cuts=8, subsample=0.5),
}
PORTFOLIOS = {
    "default": Portfolio(
        _SHAPES, {}, sample_rows=1 << 17, sample_cells=1 << 24, held_out_rows=800,
        rate=0.16, rounds=300, members=3, member_rounds=350, least_rate=0.03, large_rounds=600,
    ),
    "best": Portfolio(
        _SHAPES | _MORE_SHAPES, {"network": {}}, sample_rows=1 << 19, sample_cells=1 << 25,
        held_out_rows=10000, rate=0.1, rounds=600, members=8, member_rounds=1000, least_rate=0.015,
        large_rounds=3000,
    ),
}  # fmt: skip
