"""The `Backend` for a CPU. The protocol documents its methods."""

import itertools
from functools import partial

import numpy as np

from ....accumulators.exchange import Exchange
from ....core.cpu.jit import Floats, Floats2, Ints, Ints2, Ints3
from ....core.cpu.threads import ThreadPool
from ....objectives.base import Derivatives, Objective
from ...binning.dataset import BinnedDataset
from ...plan import TreePlan
from ...structure import Tree, TreeStructure, make_room
from ..base import HistogramLayout, NodeConstraints, Scale
from .by_columns import ColumnBuilder
from .dense_histograms import add_dense_rows
from .histograms import HistogramBuilder
from .leaves import add_leaves, find_leaf_ids, sum_leaves
from .partition import RowPartition, choose_chunk_rows, split_rows
from .quantize import Quantizer
from .sampling import RowSampler
from .splitter import Splitter, search_pairs
from .two_byte_splitter import TwoByteSplitter, measure_noise
from .vector_splitter import VectorSplitter
from .whole_rounds import WholeRoundBooster, count_rounds_per_call
from .whole_tree import WholeTreeGrower, fits_one_kernel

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
        make_partition = partial(RowPartition, high_rows=dataset.bins.high_rows, pool=pool)
        chunk_rows = choose_chunk_rows(columns.shape[1], pool.threads)
        if by_columns:
            chunk_rows = int(exchange.max(np.array([chunk_rows]))[0])
        self._rows = make_partition(columns, chunk_rows=chunk_rows)
        self._unsampled = make_partition(columns) if plan.settings.subsample < 1 else None
        self._valid = {
            name: make_partition(shard.columns)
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
        self._two_byte = self._whole = self._rounds = None
        if len(dataset.bins.two_byte_features):
            inner = splitter(dataset.bins, plan, exchange.rank, pool)
            self._two_byte = TwoByteSplitter(inner, dataset.bins, exchange.rank, pool)
        is_alone = exchange.size == 1 and isinstance(columns, np.ndarray)
        if is_alone and fits_one_kernel(plan, dataset.bins, dataset.n_rows):
            parts = self._rows, self._builder, self._splitter, pool
            self._whole = WholeTreeGrower(plan.settings.depth_limit, *parts)
            precision = self._quantizer.precision
            if precision.may_pack and count_rounds_per_call(plan, objective, self._rows):
                self._rounds = WholeRoundBooster(
                    plan, objective, precision, self._rows, self._splitter, self._whole, pool
                )

    def write_scores(self, name: str, scores: Floats2) -> None:
        self._scores[name] = scores

    def read_scores(self, name: str) -> Floats2:
        return self._scores[name]

    def copy_scores(self, source: str, target: str) -> None:
        self._scores[target][:] = self._scores[source]

    def compute_loss(self, objective: Objective, name: str) -> float:
        return objective.loss(self._scores[name])

    def boost_whole(self, rounds: range) -> list[list[Tree]]:
        if self._rounds is None or self._layout is None:  # The first round sets the buffers up.
            return []
        by_row = self._scores["train"], self._derivatives, self._quantized[:1]
        done = self._rounds.boost(rounds, *by_row)
        for tree in itertools.chain(*done) if self._valid else ():
            values = tree.values.take(tree.structure.leaves, axis=0)
            self._add_to_valid(tree.structure, values, slice(tree.output, tree.output + 1))
        return done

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
            if self._two_byte:
                self._two_byte.set_layout(layout)
            if self._whole:
                self._whole.set_layout(layout)

    def quantize_gradients(self, key: int) -> tuple[Scale, int]:
        derivatives, outputs = self._derivatives, self._outputs
        if not self._has_vector_leaves:
            gradients, hessians = derivatives.gradients[outputs], derivatives.hessians[outputs]
            derivatives = Derivatives(gradients, hessians, derivatives.peaks[outputs])
        self._tree_derivatives = derivatives
        self._quantized, scale = self._quantizer.quantize(derivatives, key)
        self._summed = self._quantized
        if self._columns:
            self._summed = self._columns.share_gradients(self._quantized)
        self._splitter.set_scale(scale, len(self._quantized), key)
        if self._two_byte:
            noise = measure_noise(derivatives, scale, self._exchange, self._pool)
            self._two_byte.set_scale(self._splitter, noise)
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
        if self._two_byte is None:
            return best
        return self._two_byte.improve(best, built, self._splitter.cache, slots, n_rows, constraints)

    def partition_rows(self, nodes: Ints, lefts: Ints, splits: Ints2) -> None:
        self._rows.split(nodes, lefts, splits)

    def sum_leaves(self, leaves: Ints) -> tuple[Ints2, Scale]:
        self._leaves, derivatives = leaves, self._tree_derivatives
        scale = self._quantizer.precision.fit_scale(derivatives.peaks, is_packed=False)
        return sum_leaves(self._rows, leaves, derivatives, self._quantized, scale), scale

    def refit_leaves(self, n_leaves: int) -> Floats2:
        leaf_ids = find_leaf_ids(self._rows, self._leaves)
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
        add_leaves(self._rows, self._leaves, values, scores)

    def add_tree(self, structure: TreeStructure, values: Floats2) -> None:
        scores, leaves = self._scores["train"][self._outputs], structure.leaves
        if self._scores_before_preview is not None:
            scores[:], self._scores_before_preview = self._scores_before_preview, None
        add_leaves(self._rows, leaves, values, scores)
        if self._unsampled is not None:
            self._unsampled.reset(self._sample, inside=False)
            self._unsampled.route(structure)
            add_leaves(self._unsampled, leaves, values, scores)
        self._add_to_valid(structure, values, self._outputs)

    def _add_to_valid(self, structure: TreeStructure, values: Floats2, outputs: slice) -> None:
        for name, rows in self._valid.items():
            rows.reset()
            rows.route(structure)
            add_leaves(rows, structure.leaves, values, self._scores[name][outputs])
