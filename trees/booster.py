"""One rank's side of boosting."""

from collections import Counter

import numpy as np
import pyarrow as pa

from ..accumulators.exchange import Exchange
from ..accumulators.metrics import Metrics
from ..core.errors import TrainingError
from ..core.hashing import derive_key, uniforms
from ..core.jit import Floats, Ints, Ints2
from ..core.schedule import Commit, Resume, Window
from ..core.tensors import Parcel, hash_table
from ..tables.schema import Schema
from ..tables.shard import Holding
from .binning import borrow_bins, fit_bins
from .ensemble import Ensemble, describe_start
from .grower import Grower, Shape
from .nodes import NODE_SCHEMA, list_levels, to_batch
from .objectives import Gradients, starting_scores
from .partition import RowPartition
from .quantize import Quantizer, Scale
from .rows import BinnedRows
from .settings import BoostedTrees
from .splits import GAIN

#: Beyond this a squared error would overflow. Only a diverging job gets there.
_LARGEST_STEP = 1e102


class Booster:
    """A `Learner` whose steps are boosting rounds. Making one bins the shards."""

    def __init__(
        self,
        settings: BoostedTrees,
        schema: Schema,
        held: Holding,
        exchange: Exchange,
        resume: Resume,
    ) -> None:
        self._settings, self._exchange, self._progress = settings, exchange, resume.progress
        train, pool, target = held.shards["train"], held.pool, schema.target
        sizes = np.concatenate(exchange.gather(np.array([train.n_rows])))
        self._first_id, n_rows = int(sizes[: exchange.rank].sum()), int(sizes.sum())
        ids = range(self._first_id, self._first_id + train.n_rows)
        self._bins = bins = held.kept["bins"] = borrow_bins(
            held.kept.get("bins"), exchange
        ) or fit_bins(schema.features, train, ids, n_rows, settings, exchange, pool)
        for part, shard in held.shards.items():
            held.kept[part] = held.kept.get(part) or BinnedRows(shard, schema, bins, pool)
        rows: BinnedRows = held.kept["train"]
        self._train, self._valid = rows, held.kept.get("valid")
        self._watched: BinnedRows = self._valid or rows
        self.unseen: Counter[str] = self._watched.unseen
        watched = self._watched.labels, self._watched.weights
        self._metrics = Metrics(bool(target.classes), *watched, exchange, pool)

        self._base_scores = starting_scores(target, rows.labels, rows.weights, exchange)
        ensemble = Ensemble(describe_start(self._base_scores, bins), resume.learned.table)
        for own in dict.fromkeys([rows, self._watched]):
            own.go_to(resume.progress.step, ensemble)
        self._kept_scores = self._watched.scores
        if settings.early_stopping is not None:
            self._kept_scores = self._watched.find_scores(resume.progress.best_step, ensemble)
        self._gradients = Gradients(target, rows.labels, rows.weights, pool)
        self._quantizer = Quantizer(ids, n_rows, rows.weights, not target.classes, exchange, pool)
        self._grower = Grower(rows.columns, bins, settings, exchange, pool)
        self._left_out = RowPartition(rows.columns, pool) if settings.subsample < 1 else None

    def run(self, window: Window) -> Commit:
        assert window.start == self._progress.step
        patience, metrics = self._settings.early_stopping, self._metrics
        trees = []
        for round_index in range(window.start, window.stop):
            trees += self._boost(round_index)
            loss = None if patience is None else metrics.loss(self._watched.scores)
            self._progress = self._progress.advance(loss)
            if patience is not None and self._progress.best_step == self._progress.step:
                self._kept_scores[:] = self._watched.scores
            if self._progress.is_exhausted(patience):
                break
        for rows in dict.fromkeys([self._train, self._watched] if window.saves else []):
            rows.remember(window.start, self._progress.step)
        nodes = pa.Table.from_batches(trees, NODE_SCHEMA).combine_chunks()
        return Commit(
            self._progress,
            self._progress.is_exhausted(patience),
            {metrics.loss_name: metrics.loss(self._watched.scores)},
            hash_table(nodes),
            Parcel(nodes) if self._exchange.rank == 0 else None,
        )

    def measure(self) -> dict[str, float]:
        return self._metrics.measure(self._kept_scores)

    def collect(self) -> Parcel | None:
        is_first = self._exchange.rank == 0
        return Parcel(describe_start(self._base_scores, self._bins)) if is_first else None

    def _boost(self, round_index: int) -> list[pa.RecordBatch]:
        peaks = self._exchange.max(self._gradients.update(self._train.scores))
        return [self._add_tree(round_index, output, own) for output, own in enumerate(peaks)]

    def _add_tree(self, round_index: int, output: int, peaks: Floats) -> pa.RecordBatch:
        settings, train = self._settings, self._train
        rounded = self._gradients.gradients[output], self._gradients.hessians[output], peaks
        key = derive_key(settings.seed, "rounding", round_index, output)
        words, scale = self._quantizer.quantize(*rounded, key)
        sample = self._first_id, derive_key(settings.seed, "subsample", round_index)
        train.partition.reset(*sample, high=settings.subsample)
        features = self._sample_features(round_index, output)
        shape = self._grower.grow(train.partition, words, scale, features)

        leaves, levels = np.flatnonzero(shape.lefts == 0), list_levels(shape.lefts)
        leaf_sums, wide = self._quantizer.sum_leaves(*rounded, train.partition, leaves)
        covers, values = self._fit_values(_sum_upwards(shape, levels, leaves, leaf_sums), wide)
        if not np.abs(values).max() < _LARGEST_STEP:
            raise TrainingError(
                f"training diverged in round {round_index + 1}; lower learning_rate or raise l2"
            )

        train.partition.add_to_scores(leaves, values, train.scores[output])
        if self._left_out is not None:
            self._left_out.reset(*sample, low=settings.subsample)
            shape.route(self._left_out)
            self._left_out.add_to_scores(leaves, values, train.scores[output])
        if self._valid is not None:
            self._valid.partition.reset()
            shape.route(self._valid.partition)
            self._valid.partition.add_to_scores(leaves, values, self._valid.scores[output])

        gains = shape.records[:, GAIN].view(np.float64) / scale.gradient
        figures = [gains * (scale.hessian / scale.gradient), covers, values]
        tree = round_index * len(self._base_scores) + output
        return to_batch(tree, output, shape, self._bins, np.concatenate(levels), figures)

    def _sample_features(self, round_index: int, output: int) -> Ints:
        n_features = len(self._bins.widths)
        if self._settings.colsample == 1:
            return np.arange(n_features)
        key = derive_key(self._settings.seed, "colsample", round_index, output)
        count = max(1, round(self._settings.colsample * n_features))
        return np.sort(np.argsort(uniforms(key, 0, n_features), kind="stable")[:count])

    def _fit_values(self, sums: Ints2, scale: Scale) -> tuple[Floats, Floats]:
        """Return each node's cover, and its Newton step times the learning rate."""
        settings = self._settings
        gradients, covers = sums[:, 0] / scale.gradient, sums[:, 1] / scale.hessian
        shrunk = np.clip(gradients, -settings.l1, settings.l1) - gradients
        weights = covers + settings.l2
        with np.errstate(over="ignore"):
            steps = np.divide(shrunk, weights, out=np.zeros(len(sums)), where=weights > 0)
            return covers, settings.learning_rate * steps + 0.0  # Adding 0 gives zero one sign.


def _sum_upwards(shape: Shape, levels: list[Ints], leaves: Ints, leaf_sums: Ints2) -> Ints2:
    sums = np.zeros((len(shape.lefts), 2), np.int64)
    sums[leaves] = leaf_sums
    for level in reversed(levels):
        parents = level[shape.lefts[level] > 0]
        sums[parents] = sums[shape.lefts[parents]] + sums[shape.lefts[parents] + 1]
    return sums
