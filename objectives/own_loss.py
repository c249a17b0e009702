"""The objective of a network whose graph has the whole loss. A row's one score is its loss."""

import numpy as np

from ..core.cpu.jit import Floats, Floats2, Ints3
from ..tables.schema.schema import OWN_LOSS
from .base import Objective


class OwnLoss(Objective):
    name = OWN_LOSS
    loss_name = "loss"
    predicts_labels = False

    def base_score(self) -> Floats:
        """No constant is known to compare the network with, so any loss is better."""
        return np.array([float(np.finfo(np.float32).max)])

    def _derive(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        raise AssertionError("only trees ask for derivatives")

    def _compute_loss(self, scores: Floats2) -> float:
        return self._weighted.mean(lambda rows: scores[0, rows])
