"""One rank's side of boosting: setting up, going back to a commit, and running windows."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Floats, Floats2
from ..core.cpu.memory import SPILL_OR_SPREAD, check_memory
from ..core.cpu.spill import current_limit
from ..core.errors import SettingError
from ..core.steps import VALID, Commit, Point, Resume, Scored, Window
from ..core.tensors import Parcel, hash_table
from ..objectives import make_objective
from ..objectives.base import Derivatives
from ..objectives.classification import sum_classes
from ..objectives.monitor import Monitor, find_watched, name_losses
from ..tables.schema.schema import Schema
from ..tables.shards.shard import ShardCache
from ..tables.shards.sparse import SparseRows
from ..tables.shards.targets import Targets
from .backends.base import Backend
from .backends.cpu.backend import CpuBackend
from .backends.cpu.by_columns import pays_by_columns
from .binning.categories import count_grouped
from .binning.dataset import SparseBins, load_dataset
from .boosting_loop import BoostingLoop
from .model.ensemble import (
    Ensemble,
    list_one_byte,
    make_start_table,
    make_training_table,
    to_node_table,
)
from .plan import TreePlan
from .rerouting import count_rerouted


class Booster:
    """A `Learner` whose steps are boosting rounds. Making one bins the shards, if need be."""

    def __init__(
        self, plan: TreePlan, schema: Schema, cache: ShardCache, exchange: Exchange, resume: Resume
    ) -> None:
        settings, target, pool = plan.settings, schema.target, cache.pool
        self._plan, self._schema, self._cache = plan, schema, cache
        self._exchange, self._progress = exchange, resume.progress
        init_model = plan.init_model and Ensemble(*(part.table for part in plan.init_model))
        self._first_round = init_model.n_rounds if init_model else 0

        self._check_memory(n_bins=0)

        #: The table that the metrics are from, and that early stopping watches.
        self._eval_part = VALID if VALID in cache.shards else "train"
        targets = {part: shard.read_targets(target) for part, shard in cache.shards.items()}
        bind = partial(make_objective, target, settings, exchange=exchange, pool=pool)
        factors = self._find_class_factors(targets["train"])
        weighted = _weigh_classes(targets["train"], factors)
        self._objective, own_loss = bind(weighted), None
        valid = {part: bind(rows) for part, rows in targets.items() if part != "train"}
        unweighted = self._objective if factors is None or valid else bind(targets["train"])
        self._evaluator = valid.get(VALID, unweighted)
        if factors is not None and valid:
            own_loss = "weighted_log_loss", bind(_weigh_classes(targets[VALID], factors)).loss
        stops_early = settings.early_stopping is not None
        self._monitor = Monitor(valid, stops_early=stops_early, own_loss=own_loss)
        base_scores = init_model.base_scores if init_model else self._objective.base_score()

        def compute_base_gradients() -> Derivatives:
            return self._objective.differentiate_constant(base_scores)

        #: By round and table: the scores that a recovery may go back to.
        self._saved: dict[int, dict[str, Floats2]] = cache.job_state.setdefault("scores", {})
        inherited = (init_model.levels, init_model.groups) if init_model else None
        #: The trees so far. Each window adds a table.
        self.nodes = [*([init_model.nodes] if init_model else []), resume.learned.table]
        nodes = pa.concat_tables(self.nodes)
        grouped = np.flatnonzero(count_grouped(schema.features, settings.category_bins))
        one_byte = list_one_byte(nodes, grouped)
        self._dataset = dataset = load_dataset(
            schema.features, settings, inherited, one_byte, compute_base_gradients, cache, exchange
        )
        self._check_memory(int(dataset.bins.n_bins.sum()))
        self.unseen = sum((shard.unseen for shard in dataset.shards.values()), Counter[str]())
        self._start = make_start_table(base_scores, dataset.bins, dataset.groups)
        objective, weights = self._objective, weighted.weights
        if exchange.max(np.array([weights is not None]))[0] and settings.rounds:
            self._check_weights(np.empty(0) if weights is None else weights, compute_base_gradients)
        self._backend = self._make_backend(weights)
        self._restore_scores(Ensemble(self._start, nodes))
        self._rounds = BoostingLoop(plan, dataset, objective, self._backend, exchange)

    def run(self, window: Window) -> Commit:
        """Boost the rounds of a window, unless early stopping ends it sooner."""
        assert window.start == self._progress.step
        patience = self._plan.settings.early_stopping
        backend, evaluator, part = self._backend, self._evaluator, self._eval_part
        trees, curve, points = [], [], []
        rounds = range(self._first_round + window.start, self._first_round + window.stop)
        is_watched = window.traces or len(self._dataset.shards) > 1
        for step, grown in enumerate(self._rounds.run(rounds, is_watched=is_watched), window.start):
            trees += grown
            if window.traces:
                loss = backend.compute_loss(self._objective, "train")
                curve.append(Point(step + 1, "train", evaluator.loss_name, loss))
            curve += (points := self._monitor.measure(step + 1, backend.read_scores))
            self._progress = self._progress.advance(patience and find_watched(points))
            if patience is not None and self._progress.best_step == self._progress.step:
                backend.copy_scores(part, "best")
            if self._progress.is_exhausted(patience):
                break
        if window.saves:
            self._save_scores(committed=self._first_round + window.start)
        self.nodes.append(nodes := to_node_table(trees, self._dataset.bins))
        losses = name_losses(points) or {evaluator.loss_name: backend.compute_loss(evaluator, part)}
        return Commit(
            progress=self._progress,
            stopped=self._progress.is_exhausted(patience),
            loss=losses,
            digest=hash_table(nodes),
            learned=Parcel(nodes) if self._exchange.rank == 0 else None,
            curve=curve,
        )

    def measure(self) -> dict[str, float]:
        """Return the metrics of the best round if stopping early, and else of the last."""
        stops_early = self._plan.settings.early_stopping is not None
        self._final_scores = self._backend.read_scores("best" if stops_early else self._eval_part)
        del self._rounds, self._backend  # No round follows, and the metrics can use the room.
        self._objective.free_buffers()
        return self._evaluator.measure(self._final_scores)

    def measure_constant(self) -> float:
        constant = self._objective.base_score()
        return self._evaluator.loss(constant[:, None].repeat(self._final_scores.shape[1], 1))

    def list_scored(self) -> Scored:
        return self._evaluator.list_scored(self._final_scores)

    def assemble(self) -> Ensemble:
        """Return the trees up to the best round if stopping early, and else all."""
        ensemble = Ensemble(self._start, pa.concat_tables(self.nodes))
        if self._plan.settings.early_stopping is None:
            return ensemble
        return ensemble.keep_rounds(self._first_round + self._progress.best_step)

    def collect(self) -> Parcel | None:
        """Return one row with the columns of the start, and of `make_training_table`."""
        ensemble = self.assemble()
        shard, features = self._cache.shards["train"], self._schema.features
        exchange = self._exchange
        is_sparse = bool(exchange.max(np.array([shard.is_sparse(features)]))[0])
        marked = self._dataset.shards["train"].unstable > 0
        counts = count_rerouted(replace(ensemble, is_sparse=is_sparse), features, shard, marked)
        training = make_training_table(exchange.sum(counts) / self._dataset.n_rows, is_sparse)
        schema = pa.unify_schemas([self._start.schema, training.schema])
        row = pa.table(self._start.columns + training.columns, schema=schema)
        return Parcel(row) if exchange.rank == 0 else None

    def _make_backend(self, weights: Floats | None) -> Backend:
        cache, dataset = self._cache, self._dataset
        parts = self._plan, dataset, self._objective, weights, self._exchange, cache.pool
        has_gpus = self._exchange.max(np.array([cache.device != "cpu"]))[0]
        if cache.device == "cpu":
            by_columns = not has_gpus and pays_by_columns(self._plan, dataset, self._exchange)
            return CpuBackend(*parts, by_columns)
        if any(isinstance(shard.columns, SparseBins) for shard in dataset.shards.values()):
            cache.notices.append("A sparse table is trained on the CPU. The model is the same.")
            return CpuBackend(*parts)
        from .backends.cuda.backend import CudaBackend

        backend = CudaBackend(*parts, cache.device)
        cache.notices.extend(backend.notices)
        return backend

    def _check_weights(self, weights: Floats, compute_gradients: Callable[[], Derivatives]) -> None:
        """Refuse weights so small that no tree could split, such as those that sum to 1."""
        least = self._plan.settings.min_child_weight
        total = self._exchange.sum_floats([weights])[0]
        if total < min(2 * least, self._dataset.n_rows / 10):
            hessians = compute_gradients().hessians[: self._schema.target.n_outputs]
            if self._exchange.sum_floats([hessians.reshape(-1)])[0] < 2 * least:
                raise SettingError(
                    f"the weights sum to {total:.3g}, so no split could leave min_child_weight="
                    f"{least:g} on each side; scale them to a mean of 1, or lower min_child_weight "
                    "and l2 in proportion"
                )

    def _check_memory(self, n_bins: int) -> None:
        """Refuse a job that cannot fit, by the least that its rows and its histograms take."""
        settings, features = self._plan.settings, self._schema.features
        train = self._cache.shards["train"]
        n_outputs, width = self._schema.target.n_outputs, self._plan.tree_width
        is_full = width > 1 and settings.multiclass == "full_hessian"
        n_hessians = n_outputs * (n_outputs + 1) // 2 if is_full else n_outputs
        n_channels = n_outputs + n_hessians if width > 1 else 1
        row_bytes = 8 * (2 * n_outputs + n_hessians + n_channels - 4)  # Beyond one output's.
        n_dense = 0 if train.is_sparse(features) else len(features)
        row_bytes += settings.count_row_bytes(n_dense, spills=False)
        n_bytes = 0 if current_limit() else train.n_rows * row_bytes
        n_bytes += 8 * n_channels * int(settings.colsample * n_bins)
        what = f"{train.n_rows:,} rows of {len(features):,} features and {n_outputs:,} output(s)"
        remedy = f"{SPILL_OR_SPREAD}, or fewer classes, quantiles or labels"
        check_memory(n_bytes, what, remedy + ', or multiclass="tree_per_class"' * (width > 1))

    def _find_class_factors(self, targets: Targets) -> Floats | None:
        if self._plan.settings.class_weight != "balanced":
            return self._plan.class_weights
        totals = sum_classes(targets, len(self._schema.target.classes), self._exchange)
        total = math.fsum(totals)  # A class that only validation rows have gets the factor 1.
        return np.asarray(total / np.where(totals > 0, len(totals) * totals, total))

    def _save_scores(self, committed: int) -> None:
        """Save the present scores, which may never be committed, beside the last commit's."""
        for n_rounds in self._saved.keys() - {committed}:
            del self._saved[n_rounds]
        self._saved[self._first_round + self._progress.step] = {
            part: self._backend.read_scores(part).copy() for part in self._dataset.shards
        }

    def _restore_scores(self, ensemble: Ensemble) -> None:
        """Give the backend the scores of the last commit, whose trees `ensemble` has."""
        n_rounds = self._first_round + self._progress.step
        for part in self._dataset.shards:
            self._backend.write_scores(part, self._find_scores(part, n_rounds, ensemble))
        if n_rounds:
            self._save_scores(committed=n_rounds)
        if self._plan.settings.early_stopping is not None:
            best = self._first_round + self._progress.best_step
            self._backend.write_scores("best", self._find_scores(self._eval_part, best, ensemble))
        if self._progress.best_step:  # A checkpoint of 0.1.0 has the loss without class weights.
            read = self._backend.read_scores
            points = self._monitor.measure(0, lambda part: read("best" if part == VALID else part))
            self._progress = replace(self._progress, best_loss=find_watched(points))

    def _find_scores(self, part: str, n_rounds: int, ensemble: Ensemble) -> Floats2:
        """Return a table's scores after that many rounds: a copy of saved ones, or predictions.

        Predicting adds the same numbers in the same order as training did.
        """
        if n_rounds in self._saved:
            return self._saved[n_rounds][part].copy()
        shard, features = self._cache.shards[part], self._schema.features
        model = ensemble.keep_rounds(n_rounds)
        scores = np.repeat(model.base_scores[:, None], shard.n_rows, axis=1)

        def score_block(start: int, values: Floats2) -> None:
            self._dataset.groups.to_levels(values, self._dataset.shards[part].folds, start)
            scores[:, start : start + values.shape[1]] = model.score_levels(values)

        def score_sparse_block(start: int, rows: SparseRows) -> None:
            scores[:, start : start + len(rows)] = model.score_sparse(rows)

        if n_rounds and shard.is_sparse(features):
            shard.stream_sparse(features, score_sparse_block)
        elif n_rounds:
            shard.stream(features, score_block)
        return scores


def _weigh_classes(targets: Targets, factors: Floats | None) -> Targets:
    if factors is None:
        return targets
    weights = factors[targets.labels[0].astype(np.int64)]
    return replace(targets, weights=weights * (1.0 if targets.weights is None else targets.weights))
