"""One round of boosting: from the scores to new trees, and back to the scores."""

from dataclasses import dataclass

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Floats, Floats2
from ..core.cpu.threads import ThreadPool
from ..core.errors import TrainingError
from ..core.hashing import derive_key
from ..objectives.base import Derivatives, Objective
from .binning import Bins
from .grower import Grower
from .leaves import average_upwards, find_newton_steps, make_monotone
from .model.nodes import Figures, Tree
from .partition import RowPartition
from .plan import TreePlan
from .quantize import Quantizer, Words
from .records import GAIN
from .rows import BinnedRows
from .sampling import Sampler
from .shape import Shape

#: Beyond this a squared error would overflow. Only a diverging job gets there.
_LARGEST_STEP = 1e102


@dataclass(frozen=True, eq=False)
class Ground:
    """What a rank's trees grow on."""

    bins: Bins
    train: BinnedRows
    valid: BinnedRows | None
    #: The id of this rank's first row.
    first_id: int


class Rounds:
    def __init__(
        self,
        plan: TreePlan,
        ground: Ground,
        objective: Objective,
        quantizer: Quantizer,
        exchange: Exchange,
        pool: ThreadPool,
    ) -> None:
        self._plan, self._settings, self._ground = plan, plan.settings, ground
        self._train, self._objective, self._quantizer = ground.train, objective, quantizer
        columns = ground.train.columns
        self._sampler = Sampler(plan.settings, ground.first_id, exchange)
        self._grower = Grower(columns, ground.bins, plan, exchange, pool)
        self._left_out = RowPartition(columns, pool) if plan.settings.subsample < 1 else None

    def boost(self, round_index: int) -> list[Tree]:
        self._round, train, width = round_index, self._train, self._plan.tree_width
        found = self._differentiate()
        sample = self._sampler.draw(round_index, found)
        found, trees = self._sampler.reweigh(found), []
        for output in range(0, len(train.scores), width):
            self._outputs = slice(output, output + width)
            train.partition.reset(sample)
            key = derive_key(self._settings.seed, "colsample", round_index, output)
            self._grower.plant(train.partition, key)
            by_layers = self._settings.layer_by_layer
            shape, figures = self._grow_by_layers() if by_layers else self._grow(found)
            if self._plan.directions.any():
                make_monotone(shape, self._plan.directions, figures.values[:, 0])
            figures.values[:] += 0.0  # So that zero has one sign.

            if self._left_out is not None:
                self._left_out.reset(sample, inside=False)
                shape.route(self._left_out)
                self._left_out.locate(shape.leaves, train.places)
            train.add_leaves(figures.values[shape.leaves], self._outputs)
            if (valid := self._ground.valid) is not None:
                valid.partition.reset()
                shape.route(valid.partition)
                valid.partition.locate(shape.leaves, valid.places)
                valid.add_leaves(figures.values[shape.leaves], self._outputs)
            tree = (round_index * len(train.scores) + output) // width
            trees.append(Tree(tree, output, shape, figures))
        return trees

    def _differentiate(self) -> Derivatives:
        found = self._objective.differentiate(self._train.scores)
        self._check(found.peaks, 1e300)
        return found

    def _grow(self, found: Derivatives) -> tuple[Shape, Figures]:
        words = self._quantize(found)
        self._grower.grow(words)
        shape = self._grower.shape
        return shape, Figures(_read_gains(shape, words), *self._fit(shape, found, words))

    def _grow_by_layers(self) -> tuple[Shape, Figures]:
        """A child's value is its parent's, plus a step on the gradients that that has left."""
        scores, shape = self._train.scores, self._grower.shape
        before, gains, values = scores[self._outputs].copy(), np.zeros(1), np.zeros((1, 1))
        for depth in range(self._settings.depth_limit):
            found = self._sampler.reweigh(self._differentiate())
            words = self._quantize(found, depth)
            parents = self._grower.add_layer(words)
            if depth and not len(parents):
                break
            shape = self._grower.shape
            covers, steps = self._fit(shape, found, words)
            if depth:
                steps[: len(values)] = values
                steps[len(values) :] += np.repeat(values[parents], 2, axis=0)
            gains, values = np.pad(gains, (0, len(steps) - len(gains))), steps
            gains[parents] = _read_gains(shape, words)[parents]
            if not len(parents):
                break
            scores[self._outputs] = before
            # The rows that are left out of the sample gain 0.
            self._train.add_leaves(np.pad(values[shape.leaves], ((0, 1), (0, 0))), self._outputs)
        scores[self._outputs] = before
        return shape, Figures(gains, covers, values)

    def _quantize(self, found: Derivatives, *layer: int) -> Words:
        counters = self._round, self._outputs.start, *layer
        key = derive_key(self._settings.seed, "rounding", *counters)
        return self._quantizer.quantize(self._select(found), key)

    def _select(self, found: Derivatives) -> Derivatives:
        if self._plan.tree_width > 1:
            return found
        own = self._outputs
        return Derivatives(found.gradients[own], found.hessians[own], found.peaks[own])

    def _fit(self, shape: Shape, found: Derivatives, words: Words) -> tuple[Floats, Floats2]:
        """Return each node's cover, and its step times the learning rate."""
        train, leaves = self._train, shape.leaves
        if self._left_out is not None:
            train.places[:] = len(leaves)
        train.partition.locate(leaves, train.places)
        sums, scale = self._quantizer.sum_leaves(
            self._select(found), words, train.places, len(leaves)
        )
        covers, steps = find_newton_steps(shape.sum_upwards(sums), scale, self._plan)
        if self._objective.refits:
            places = np.where(train.places < len(leaves), train.places.astype(np.int64), -1)
            refitted = [
                self._objective.refit(train.scores, k, places, len(leaves), self._sampler.factors)
                for k in range(self._outputs.start, self._outputs.stop)
            ]
            steps = average_upwards(shape, covers, np.stack(refitted, axis=1))
        limit = self._objective.largest_step
        with np.errstate(over="ignore"):
            values = self._settings.learning_rate * np.clip(steps, -limit, limit)
        self._check(values, _LARGEST_STEP)
        return covers, values

    def _check(self, values: Floats2, limit: float) -> None:
        if not np.abs(values).max() < limit:
            raise TrainingError(
                f"training diverged in round {self._round + 1}; lower learning_rate or raise l2"
            )


def _read_gains(shape: Shape, words: Words) -> Floats:
    gains = shape.records[:, GAIN].view(np.float64) / words.scale.gradient
    return gains * (words.scale.hessian / words.scale.gradient)
