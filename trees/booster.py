"""One rank's side of boosting: setting up, going back to a commit, and running windows."""

import math
from collections import Counter
from dataclasses import fields, replace

import numpy as np
import pyarrow as pa

from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Bytes, Floats
from ..core.steps import Commit, Point, Resume, Scored, Window
from ..core.tensors import Parcel, hash_table
from ..objectives import make_objective
from ..objectives.classification import sum_classes
from ..tables.schema.schema import Schema
from ..tables.shards.shard import ShardCache
from ..tables.shards.targets import Targets
from .binning import Bins, fit_bins
from .categories import Groups, assign_folds, count_grouped, fit_groups
from .model.ensemble import Ensemble, describe_start
from .model.nodes import to_table
from .plan import TreePlan
from .quantize import Quantizer
from .rounds import Ground, Rounds
from .rows import BinnedRows


class Booster:
    """A `Learner` whose steps are boosting rounds. Making one bins the shards."""

    def __init__(
        self, plan: TreePlan, schema: Schema, held: ShardCache, exchange: Exchange, resume: Resume
    ) -> None:
        self._plan, self._settings, self._schema, self._held = plan, plan.settings, schema, held
        self._exchange, self._progress = exchange, resume.progress
        self._earlier = plan.earlier and Ensemble(*(part.table for part in plan.earlier))
        self._n_earlier = self._earlier.n_rounds if self._earlier else 0
        sizes = np.concatenate(exchange.gather(np.array([held.shards["train"].n_rows])))
        first_id = int(sizes[: exchange.rank].sum())
        self._ids, self._n_rows = range(first_id, first_id + sizes[exchange.rank]), int(sizes.sum())

        targets = {part: shard.read_targets(schema.target) for part, shard in held.shards.items()}
        weighed = self._weigh_classes(targets["train"])
        tools = schema.target, plan.settings
        self._objective = self._judge = make_objective(*tools, weighed, exchange, held.pool)
        if (judged := targets.get("valid", targets["train"])) is not weighed:
            self._judge = make_objective(*tools, judged, exchange, held.pool)
        base_scores = self._earlier.base_scores if self._earlier else self._objective.base_score()

        ground = self._prepare_ground(base_scores)
        self._bins, self._watched = ground.bins, ground.valid or ground.train
        self._tables = list(dict.fromkeys([ground.train, self._watched]))
        self.unseen: Counter[str] = sum((rows.unseen for rows in self._tables), Counter())
        nodes = [self._earlier.nodes] if self._earlier else []
        ensemble = Ensemble(self._start, pa.concat_tables([*nodes, resume.learned.table]))
        for rows in self._tables:
            rows.go_to(self._n_earlier + resume.progress.step, ensemble)
        self._kept_scores = self._watched.scores
        if plan.settings.early_stopping is not None:
            best = self._n_earlier + resume.progress.best_step
            self._kept_scores = self._watched.find_scores(best, ensemble)
        rounding = self._ids, self._n_rows, weighed.weights, self._objective.has_outliers
        quantizer = Quantizer(*rounding, exchange, held.pool)
        self._rounds = Rounds(plan, ground, self._objective, quantizer, exchange, held.pool)

    def run(self, window: Window) -> Commit:
        assert window.start == self._progress.step
        patience, judge, scores = self._settings.early_stopping, self._judge, self._watched.scores
        trees, curve = [], []
        for step in range(window.start, window.stop):
            trees += self._rounds.boost(self._n_earlier + step)
            curve += self._trace(step + 1) if window.traces else []
            loss = None if patience is None else judge.loss_sign * judge.loss(scores)
            self._progress = self._progress.advance(loss)
            if patience is not None and self._progress.best_step == self._progress.step:
                self._kept_scores[:] = scores
            if self._progress.is_exhausted(patience):
                break
        for rows in self._tables if window.saves else ():
            rows.remember(self._n_earlier + window.start, self._n_earlier + self._progress.step)
        nodes = to_table(trees, self._bins)
        return Commit(
            self._progress,
            self._progress.is_exhausted(patience),
            {judge.loss_name: judge.loss(scores)},
            hash_table(nodes),
            Parcel(nodes) if self._exchange.rank == 0 else None,
            curve,
        )

    def measure(self) -> dict[str, float]:
        del self._rounds  # No round follows, and the metrics can use the room.
        self._objective.free_buffers()
        return self._judge.measure(self._kept_scores)

    def list_scored(self) -> Scored:
        return self._judge.list_scored(self._kept_scores)

    def collect(self) -> Parcel | None:
        return Parcel(self._start) if self._exchange.rank == 0 else None

    def _trace(self, step: int) -> list[Point]:
        tables = zip(("train", "valid"), self._tables, (self._objective, self._judge), strict=False)
        return [
            Point(step, name, own.loss_name, own.loss(rows.scores)) for name, rows, own in tables
        ]

    def _weigh_classes(self, rows: Targets) -> Targets:
        if self._settings.class_weight is None:
            return rows
        classes, factors = rows.labels[0].astype(np.int64), self._plan.class_weights
        weights = np.ones(rows.n_rows) if rows.weights is None else rows.weights
        if factors is None:
            totals = sum_classes(rows, len(self._schema.target.classes), self._exchange)
            factors = math.fsum(totals) / (len(totals) * np.where(totals > 0, totals, 1.0))
        return replace(rows, weights=weights * factors[classes])

    def _prepare_ground(self, base_scores: Floats) -> Ground:
        """Bin the shards, unless they are still there from before a recovery."""
        held, features, settings = self._held, self._schema.features, self._settings
        earlier_sizes = self._earlier.groups.sizes if self._earlier else None
        sizes = (
            count_grouped(features, settings.max_bins) if earlier_sizes is None else earlier_sizes
        )
        folds = (
            assign_folds(settings.seed, self._ids.start, len(self._ids)) if sizes.any() else None
        )
        if (coding := self._borrow_coding()) is None:
            groups = self._find_groups(base_scores, folds)
            levels = self._earlier.levels if self._earlier else groups.count_levels(features)
            sample = features, levels, held.shards["train"], self._ids, self._n_rows
            coding = fit_bins(*sample, settings, self._exchange, held.pool), groups
        held.kept["coding"], self._start = coding, describe_start(base_scores, *coding)
        for part, shard in held.shards.items():
            if part not in held.kept:
                own_folds = folds if part == "train" else None
                held.kept[part] = BinnedRows(shard, self._schema, *coding, own_folds, held.pool)
        return Ground(coding[0], held.kept["train"], held.kept.get("valid"), self._ids.start)

    def _find_groups(self, base_scores: Floats, folds: Bytes | None) -> Groups:
        """An earlier model keeps its groups. Their folds come back only with the same table."""
        features, max_bins = self._schema.features, self._settings.max_bins
        groups = Groups(np.zeros(len(features), np.int64), np.empty((1, 0), np.uint8))
        if folds is not None and count_grouped(features, max_bins).any():
            scores = np.repeat(base_scores[:, None], len(folds), axis=1)
            start, shard = self._objective.differentiate(scores), self._held.shards["train"]
            groups = fit_groups(features, shard, folds, start, max_bins, self._exchange)
        if self._earlier and not np.array_equal(groups.levels[:1], self._earlier.groups.levels):
            return self._earlier.groups
        return groups

    def _borrow_coding(self) -> tuple[Bins, Groups] | None:
        """Return those that any rank still has from before a recovery."""
        own, exchange = self._held.kept.get("coding"), self._exchange
        holders = np.flatnonzero(np.concatenate(exchange.gather(np.array([own is not None]))))
        if not len(holders):
            return None
        arrays = [np.empty(0)] * 5
        if own is not None and exchange.rank == holders[0]:
            arrays = [getattr(part, field.name) for part in own for field in fields(part)]
        found = [exchange.gather(array)[holders[0]].copy() for array in arrays]
        return Bins(*found[:3]), Groups(*found[3:])
