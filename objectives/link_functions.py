"""Link functions: how a model's raw scores relate to its predictions."""

from typing import TYPE_CHECKING

import numpy as np

from ..core.cpu.jit import Floats, Floats2
from ..core.cpu.portable import exps, logs, to_probabilities

if TYPE_CHECKING:
    from ..core.onnx_graph import OnnxGraph


class Identity:
    """The link function whose scores are the predictions. The others override what differs."""

    #: The prediction that a score of 0 stands for.
    neutral = 0.0

    def inverse(self, scores: Floats2) -> Floats2:
        """Turn (outputs, rows) scores into predictions, or into (classes, rows) probabilities."""
        return scores

    def inverse_in_onnx(self, graph: "OnnxGraph", scores: str, n_outputs: int) -> str:
        """Add `inverse` to an ONNX graph, in which the rows are the first axis."""
        return scores

    def choose_score_scaling(self, mean: float, deviation: float) -> tuple[float, float]:
        """Return the center and the scale of a network's scores, given those of a label."""
        return mean, deviation

    def scale_labels(self, labels: Floats2, centers: Floats, scales: Floats) -> Floats2:
        """Return the (labels, rows) that go with scores of this center and scale."""
        return (labels - centers[:, None]) / scales[:, None]

    def remove_offsets(self, labels: Floats2, offsets: Floats2) -> Floats2:
        """Return the labels as they would be with offsets of 0."""
        return labels - offsets


class Sorted(Identity):
    """Each row's scores in ascending order, which keeps quantiles from crossing.

    Sorting never raises their summed loss.
    """

    def inverse(self, scores: Floats2) -> Floats2:
        return np.sort(scores, axis=0) if len(scores) > 1 else scores

    def inverse_in_onnx(self, graph: "OnnxGraph", scores: str, n_outputs: int) -> str:
        if n_outputs == 1:
            return scores
        return graph.add("TopK", scores, [n_outputs], n_outputs=2, largest=0)


class Log(Identity):
    """Scores are the logarithms of the predictions."""

    neutral = 1.0

    def inverse(self, scores: Floats2) -> Floats2:
        return exps(scores.reshape(-1)).reshape(scores.shape)

    def inverse_in_onnx(self, graph: "OnnxGraph", scores: str, n_outputs: int) -> str:
        return graph.add("Exp", scores)

    def choose_score_scaling(self, mean: float, deviation: float) -> tuple[float, float]:
        return float(logs(np.array([max(mean, 1e-100)]))[0]), 1.0

    def scale_labels(self, labels: Floats2, centers: Floats, scales: Floats) -> Floats2:
        return labels * exps(-centers)[:, None]

    def remove_offsets(self, labels: Floats2, offsets: Floats2) -> Floats2:
        return labels * self.inverse(-np.clip(offsets, -100, 100))


class Logit(Identity):
    """Scores are logits: one for each class, or with two classes one for the second."""

    neutral = 0.5

    def inverse(self, scores: Floats2) -> Floats2:
        return to_probabilities(scores)

    def inverse_in_onnx(self, graph: "OnnxGraph", scores: str, n_outputs: int) -> str:
        logits = graph.add("Mul", scores, [0.0, 1.0]) if n_outputs == 1 else scores
        return graph.add("Softmax", logits, axis=1)

    def choose_score_scaling(self, mean: float, deviation: float) -> tuple[float, float]:
        return 0.0, 1.0
