"""The `Backend` for a CPU. The protocol documents its methods."""

from functools import partial

import numpy as np

from ....accumulators.exchange import Exchange
from ....core.cpu.intrinsics import pointer, shared_range
from ....core.cpu.jit import Floats, Floats2, Indices, Ints, Ints2, Ints3, Out, kernel
from ....core.cpu.threads import ThreadPool
from ....objectives.base import Derivatives, Objective
from ...binning.dataset import BinnedDataset
from ...plan import TreePlan
from ...structure import TreeStructure, make_room
from ..base import HistogramLayout, NodeConstraints, Scale
from .by_columns import ColumnBuilder
from .histograms import HistogramBuilder, add_dense_rows
from .partition import RowPartition, choose_chunk_rows, split_rows
from .quantize import TASK_ROWS, Quantizer
from .sampling import RowSampler
from .splitter import Splitter, search_pairs
from .vector_splitter import VectorSplitter
from .whole_tree import LEAST_CELLS_FOR_THREADS, WholeTreeGrower, fits_one_kernel
from .wide_splitter import WideSplitter, measure_noise

#: The kernels that take longest to compile, and that nearly every fit needs.
SLOW_KERNELS = search_pairs, add_dense_rows, split_rows


class CpuBackend:
    """Holds one fit's buffers, and runs the kernels on a thread pool. It only reads `dataset`."""

    def __init__(
        self,
        plan: TreePlan,
        dataset: BinnedDataset,
        objective: Objective,
        weights: Floats | None,
        exchange: Exchange,
        pool: ThreadPool,
        by_columns: bool = False,
    ) -> None:
        """With `by_columns`, which all ranks must have, they exchange rows and not histograms."""
        self._objective, self._exchange, self._pool = objective, exchange, pool
        self._scores: dict[str, Floats2] = {}
        self._scores_before_preview: Floats2 | None = None
        self._layout: HistogramLayout | None = None
        columns = dataset.shards["train"].columns
        is_alone = exchange.size == 1 and isinstance(columns, np.ndarray)
        is_whole = is_alone and fits_one_kernel(plan, dataset.bins, dataset.n_rows)
        n_rows = sum(shard.columns.shape[1] for shard in dataset.shards.values())
        if is_whole and n_rows * columns.shape[0] < LEAST_CELLS_FOR_THREADS:
            pool = self._pool = ThreadPool(1)
        make_partition = partial(RowPartition, high_rows=dataset.bins.high_rows, pool=pool)
        chunk_rows = choose_chunk_rows(columns.shape[1], pool.threads)
        if by_columns:
            chunk_rows = int(exchange.max(np.array([chunk_rows]))[0])
        self._rows = make_partition(columns, chunk_rows=chunk_rows)
        self._unsampled = make_partition(columns) if plan.settings.subsample < 1 else None
        #: For each row, the position of its leaf among those of the newest tree.
        self._leaf_ids = np.zeros(columns.shape[1], np.uint32)
        #: The rows and the leaf ids of each validation table.
        self._valid = {
            name: (make_partition(shard.columns), np.zeros(shard.columns.shape[1], np.uint32))
            for name, shard in dataset.shards.items()
            if name != "train"
        }
        self._sampler = RowSampler(plan.settings, dataset.row_ids.start, exchange)
        ids, has_outliers = dataset.row_ids, objective.has_outliers
        self._quantizer = Quantizer(ids, dataset.n_rows, weights, has_outliers, exchange, pool)
        self._builder = HistogramBuilder(self._rows, exchange.group, pool)
        self._columns = None
        if by_columns:
            self._columns = ColumnBuilder(self._rows, dataset.bins, exchange, pool)
        self._has_vector_leaves = plan.tree_width > 1
        splitter = VectorSplitter if self._has_vector_leaves else Splitter
        self._splitter = splitter(dataset.bins, plan, exchange.rank, pool)
        self._wide = self._whole = None
        if len(dataset.bins.wide):
            inner = splitter(dataset.bins, plan, exchange.rank, pool)
            self._wide = WideSplitter(inner, dataset.bins, exchange.rank, pool)
        if is_whole:
            parts = self._rows, self._builder, self._splitter, pool
            self._whole = WholeTreeGrower(plan.settings.depth_limit, *parts)

    def write_scores(self, name: str, scores: Floats2) -> None:
        self._scores[name] = scores

    def read_scores(self, name: str) -> Floats2:
        return self._scores[name]

    def copy_scores(self, source: str, target: str) -> None:
        self._scores[target][:] = self._scores[source]

    def compute_loss(self, objective: Objective, name: str) -> float:
        return objective.loss(self._scores[name])

    def compute_gradients(self) -> Floats2:
        self._derivatives = self._objective.differentiate(self._scores["train"])
        return self._derivatives.peaks

    def sample_rows(self, key: int) -> None:
        self._sample = self._sampler.draw(key, self._derivatives)

    def reweight_gradients(self) -> None:
        self._derivatives = self._sampler.reweight(self._derivatives)

    def start_tree(self, outputs: slice, layout: HistogramLayout) -> None:
        self._outputs = outputs
        self._rows.reset(self._sample)
        if layout is not self._layout:
            self._layout = layout
            if self._columns:
                layout = self._columns.set_layout(layout)
            else:
                self._builder.set_layout(layout)
            self._splitter.set_layout(layout)
            if self._wide:
                self._wide.set_layout(layout)
            if self._whole:
                self._whole.set_layout(layout)

    def quantize_gradients(self, key: int) -> tuple[Scale, int]:
        derivatives, outputs = self._derivatives, self._outputs
        if not self._has_vector_leaves:
            gradients, hessians = derivatives.gradients[outputs], derivatives.hessians[outputs]
            derivatives = Derivatives(gradients, hessians, derivatives.peaks[outputs])
        self._quantized, scale = self._quantizer.quantize(derivatives, key)
        self._summed = self._quantized
        if self._columns:
            self._summed = self._columns.share_gradients(self._quantized)
        self._splitter.set_scale(scale, len(self._quantized), key)
        if self._wide:
            noise = measure_noise(derivatives, scale, self._exchange, self._pool)
            self._wide.set_scale(self._splitter, noise)
        return scale, len(self._quantized)

    def grow_whole(self) -> TreeStructure | None:
        return self._whole.grow(self._quantized) if self._whole else None

    def count_rows(self, pairs: Ints2) -> Ints2:
        return self._rows.count(pairs)

    def reserve_slots(self, n_slots: int) -> None:
        self._splitter.cache = make_room(self._splitter.cache, n_slots)

    def build_histograms(self, nodes: Ints, first_slots: Ints) -> list[Ints2]:
        return (self._columns or self._builder).build(self._summed, nodes, first_slots)

    def find_splits(
        self, built: Ints2, slots: Ints3, n_rows: Ints2, constraints: NodeConstraints
    ) -> Ints2:
        best = self._splitter.find_splits(built, slots, n_rows, constraints)
        if self._wide is None:
            return best
        return self._wide.improve(best, built, self._splitter.cache, slots, n_rows, constraints)

    def partition_rows(self, nodes: Ints, lefts: Ints, splits: Ints2) -> None:
        self._rows.split(nodes, lefts, splits)

    def sum_leaves(self, leaves: Ints) -> tuple[Ints2, Scale]:
        if self._unsampled is not None:  # These rows get the id after the last leaf's.
            self._leaf_ids[:] = len(leaves)
        self._rows.write_leaf_ids(leaves, self._leaf_ids)
        return self._quantizer.sum_leaves(self._quantized, self._leaf_ids, len(leaves))

    def refit_leaves(self, n_leaves: int) -> Floats2:
        leaf_ids = np.where(self._leaf_ids < n_leaves, self._leaf_ids.astype(np.int64), -1)
        scores, factors = self._scores["train"], self._sampler.weight_factors
        outputs = range(self._outputs.start, self._outputs.stop)
        steps = [self._objective.refit(scores, k, leaf_ids, n_leaves, factors) for k in outputs]
        return np.stack(steps, axis=1)

    def preview_leaves(self, values: Floats2) -> None:
        scores = self._scores["train"][self._outputs]
        if self._scores_before_preview is None:
            self._scores_before_preview = scores.copy()
        else:
            scores[:] = self._scores_before_preview
        # The rows that are left out of the sample gain 0.
        self._add_leaves("train", self._leaf_ids, np.pad(values, ((0, 1), (0, 0))))

    def add_tree(self, structure: TreeStructure, values: Floats2) -> None:
        if self._scores_before_preview is not None:
            self._scores["train"][self._outputs] = self._scores_before_preview
            self._scores_before_preview = None
        if self._unsampled is not None:
            self._unsampled.reset(self._sample, inside=False)
            self._unsampled.route(structure, self._leaf_ids)
        self._add_leaves("train", self._leaf_ids, values)
        for name, (rows, leaf_ids) in self._valid.items():
            rows.reset()
            rows.route(structure, leaf_ids)
            self._add_leaves(name, leaf_ids, values)

    def _add_leaves(self, name: str, leaf_ids: Indices, values: Floats2) -> None:
        scores = self._scores[name][self._outputs]
        self._pool.run(_add_leaf_values, leaf_ids, np.ascontiguousarray(values.T), scores)


@kernel
def _add_leaf_values(
    thread: int, tickets: Out[Ints], leaf_ids: Indices, values: Floats2, scores: Out[Floats2]
) -> None:
    """Add to each row's scores the values of its leaf. `values` is (outputs, leaves)."""
    for start in shared_range(tickets, len(leaf_ids), TASK_ROWS):
        ids = leaf_ids[start : start + TASK_ROWS]
        for k in range(len(values)):
            leaf_values, out = pointer(values[k], 0), pointer(scores[k], start)
            for i in range(len(ids)):
                out[i] += leaf_values[ids[i]]
