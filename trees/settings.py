"""The settings of a boosted-tree model."""

from dataclasses import dataclass

from ..core.checks import check_fields, check_integer, check_number
from ..tables.schema import check_objective

MAX_BINS = 255
MAX_DEPTH = 64


@dataclass(frozen=True, kw_only=True)
class BoostedTrees:
    """Gradient-boosted trees, grown level by level on histograms.

    With G and H the sums of a node's gradients and hessians, and T(G) being G shrunk towards 0 by
    `l1`, a leaf's value is `-learning_rate * T(G) / (H + l2)`. A split's gain is the sum of
    `T(G)**2 / (H + l2)` over its children, less that of the node.

    Attributes:
        objective: "binary", "multiclass" or "squared_error". "auto" classifies text, boolean and
            two-valued labels, and regresses on other numbers.
        rounds: Boosting rounds. A multiclass model grows a tree per class in each.
        max_bins: The most bins for one feature's values. Missing values have one more.
        min_child_weight: The least H of a child.
        min_split_gain: A split's gain must exceed this.
        subsample: The share of rows that each round trains on.
        colsample: The share of features that each tree may split on.
        seed: Seeds all sampling, and the rounding of gradients.
        early_stopping: Stop once the validation loss has not fallen for this many rounds, and
            keep the rounds up to the best one.
    """

    objective: str = "auto"
    rounds: int = 100
    learning_rate: float = 0.1
    max_depth: int = 6
    max_bins: int = MAX_BINS
    l2: float = 1.0
    l1: float = 0.0
    min_child_weight: float = 1.0
    min_split_gain: float = 0.0
    subsample: float = 1.0
    colsample: float = 1.0
    seed: int = 0
    early_stopping: int | None = None

    def __post_init__(self) -> None:
        check_objective(self.objective)
        check_fields(self, check_integer, "rounds", "seed", low=0)
        check_fields(self, check_integer, "max_depth", low=1, high=MAX_DEPTH)
        check_fields(self, check_integer, "max_bins", low=2, high=MAX_BINS)
        check_fields(self, check_integer, "early_stopping", or_none=True, low=1)
        check_fields(self, check_number, "learning_rate", zero=False)
        check_fields(
            self, check_number, "l2", "l1", "min_child_weight", "min_split_gain", zero=True
        )
        check_fields(self, check_number, "subsample", "colsample", zero=False, high=1)
