"""The `Backend` for an NVIDIA GPU. The protocol documents its methods.

It makes the collective calls that the CPU's backend makes, so the two can share a job. A rank with
no peers partitions each node as soon as it is searched. A level is then four launches, and one copy
back of the nodes' splits and sizes.
"""

import numpy as np

from ....accumulators.exchange import Exchange
from ....core.cpu.jit import Floats, Floats2, Ints, Ints2, Ints3
from ....core.cpu.threads import ThreadPool
from ....core.errors import SettingError
from ....objectives.base import Derivatives, Objective
from ...binning.dataset import BinnedDataset
from ...plan import TreePlan
from ...structure import Tree, TreeStructure, make_room
from ..base import HistogramLayout, NodeConstraints, Scale
from ..cpu.sampling import RowSample, RowSampler
from ..cpu.splitter import Splitter
from ..cpu.two_byte_splitter import TwoByteSplitter, measure_noise
from ..cpu.vector_splitter import VectorSplitter
from ..precision import Precision
from .device import Device, DeviceArray, count_blocks
from .gradients import DeviceGradients
from .histograms import HistogramBuilder
from .partition import Columns, RowPartition
from .source import SPLIT, STRIP
from .splitter import DeviceSplitter, explain_host_search


class CudaBackend:
    """Holds one fit's buffers on a device. It only reads `dataset`, whose bins must be dense."""

    def __init__(
        self,
        plan: TreePlan,
        dataset: BinnedDataset,
        objective: Objective,
        weights: Floats | None,
        exchange: Exchange,
        pool: ThreadPool,
        device_name: str,
    ) -> None:
        settings, bins = plan.settings, dataset.bins
        self._device = device = Device(device_name)
        _check_memory(device, plan, dataset, objective)
        self._objective, self._exchange, self._first_id = objective, exchange, dataset.row_ids.start
        self._scores: dict[str, DeviceArray] = {}
        self._scores_before_preview: DeviceArray | None = None
        self._layout: HistogramLayout | None = None
        high_rows = device.upload(bins.high_rows)
        self._columns = {
            name: Columns(device.upload(np.asarray(s.columns)), s.columns.shape[1], high_rows)
            for name, s in dataset.shards.items()
        }
        #: For each row of each table, the position of its leaf among those of the newest tree.
        self._leaf_ids = {
            name: device.empty((columns.n_rows,), np.uint32)
            for name, columns in self._columns.items()
        }
        self._rows = RowPartition(device, self._columns["train"], settings.depth_limit)
        self._builder = HistogramBuilder(device, self._rows, exchange.group)
        precision = Precision(dataset.n_rows, weights, exchange)
        self._gradients = DeviceGradients(device, objective, precision, exchange)
        self._sampler = RowSampler(settings, self._first_id, exchange)
        self._share = settings.subsample

        for_gradients = _explain_host_gradients(plan, objective)
        for_search = explain_host_search(plan, bins)
        #: What runs on the CPU, for the user.
        self.notices = [
            f"With {reason}, {stage} on the CPU. The model is the same."
            for stage, reason in (
                ("gradients are computed", for_gradients),
                ("splits are searched", for_search),
                ("leaves are refitted", objective.refits and f"the objective {objective.name}"),
            )
            if reason
        ]
        self._derives_on_host = bool(for_gradients)
        self._host_derivatives: Derivatives | None = None
        self._splitter: Splitter
        self._two_byte: TwoByteSplitter | None = None
        if for_search is None:
            self._splitter = DeviceSplitter(device, bins, plan, exchange.rank, pool)
            return
        splitter = VectorSplitter if plan.tree_width > 1 else Splitter
        self._splitter, inner = (splitter(bins, plan, exchange.rank, pool) for _ in range(2))
        if len(bins.two_byte_features):
            self._two_byte, self._pool = TwoByteSplitter(inner, bins, exchange.rank, pool), pool

    def write_scores(self, name: str, scores: Floats2) -> None:
        self._scores[name] = self._device.upload(scores)

    def read_scores(self, name: str) -> Floats2:
        return self._device.download(self._scores[name])

    def copy_scores(self, source: str, target: str) -> None:
        self._device.copy(self._scores[source], self._scores[target])

    def compute_loss(self, objective: Objective, name: str) -> float:
        return objective.loss(self.read_scores(name))

    def boost_whole(self, rounds: range) -> list[list[Tree]]:
        return []

    def compute_gradients(self) -> Floats2:
        if self._derives_on_host:
            self._host_derivatives = self._objective.differentiate(self.read_scores("train"))
            return self._host_derivatives.peaks
        self._gradients.differentiate(self._scores["train"])
        return self._gradients.peaks

    def sample_rows(self, key: int) -> None:
        if self._host_derivatives is None:
            self._rows.draw(RowSample(self._first_id, key, self._share, np.empty(0)))
        else:
            self._rows.draw(self._sampler.draw(key, self._host_derivatives))

    def reweight_gradients(self) -> None:
        if self._host_derivatives is not None:
            self._gradients.upload(self._sampler.reweight(self._host_derivatives))

    def start_tree(self, outputs: slice, layout: HistogramLayout) -> None:
        self._outputs, self._tree = outputs, (np.zeros(1, np.int64), np.zeros((1, 0), np.int64))
        self._rows.reset()
        if layout is not self._layout:
            self._layout = layout
            self._builder.set_layout(layout)
            self._splitter.set_layout(layout)
            if self._two_byte:
                self._two_byte.set_layout(layout)

    def quantize_gradients(self, key: int) -> tuple[Scale, int]:
        scale = self._gradients.quantize(self._outputs, key, self._first_id)
        n_channels = len(self._gradients.quantized)
        self._splitter.set_scale(scale, n_channels, key)
        if self._two_byte:
            derivatives = self._gradients.download(self._outputs)
            noise = measure_noise(derivatives, scale, self._exchange, self._pool)
            self._two_byte.set_scale(self._splitter, noise)
        return scale, n_channels

    def grow_whole(self) -> TreeStructure | None:
        return None

    def count_rows(self, pairs: Ints2) -> Ints2:
        self._pair_sums = pairs[:, 0] + pairs[:, 1]
        return self._rows.count(pairs[:, :2])

    def reserve_slots(self, n_slots: int) -> None:
        if isinstance(self._splitter, DeviceSplitter):
            self._splitter.reserve_slots(n_slots)
        else:
            self._splitter.cache = make_room(self._splitter.cache, n_slots)

    def build_histograms(self, nodes: Ints, first_slots: Ints) -> list[Ints2]:
        #: Each pair's node and sibling in turn.
        self._searched = np.stack([nodes, self._pair_sums - nodes], axis=1).reshape(-1)
        self._built = self._builder.build(self._gradients.quantized, nodes, first_slots)
        if self._exchange.size == 1 and isinstance(self._splitter, DeviceSplitter):
            return [np.empty((len(self._built), 0), np.int64)]
        return self._builder.download_shares(self._built)

    def find_splits(
        self, built: Ints2, slots: Ints3, n_rows: Ints2, constraints: NodeConstraints
    ) -> Ints2:
        splitter, nodes = self._splitter, (slots, n_rows, constraints)
        if not isinstance(splitter, DeviceSplitter):
            best = splitter.find_splits(built, *nodes)
            if self._two_byte is None:
                return best
            return self._two_byte.improve(best, built, splitter.cache, *nodes)
        if self._exchange.size == 1:
            return self._rows.move_rows(self._searched, splitter.search(self._built, *nodes))
        records = splitter.search(self._device.upload(built), *nodes)
        return np.ascontiguousarray(self._device.download(records)[:, SPLIT:])

    def partition_rows(self, nodes: Ints, lefts: Ints, splits: Ints2) -> None:
        self._rows.split(nodes, lefts, splits)
        n_nodes = lefts[nodes].max() + 2
        self._tree = lefts[:n_nodes], splits[:n_nodes]

    def sum_leaves(self, leaves: Ints) -> tuple[Ints2, Scale]:
        self._route("train", *self._tree, leaves)
        scale, sources, scales = self._gradients.list_precise_channels(self._outputs)
        sums = self._device.zeros((len(sources), len(leaves)), np.int64)
        n_rows = self._rows.columns.n_rows
        values = self._gradients.values, n_rows, sources, scales
        rows = self._leaf_ids["train"], self._rows.is_sampled
        grid = count_blocks(n_rows), len(sources)
        self._device.launch("sum_leaves", grid, *values, *rows, len(leaves), sums)
        return self._device.download(sums).T.copy(), scale

    def refit_leaves(self, n_leaves: int) -> Floats2:
        leaf_ids = self._device.download(self._leaf_ids["train"]).astype(np.int64)
        if self._rows.is_sampled is not None:
            leaf_ids[self._device.download(self._rows.is_sampled) == 0] = -1
        inputs = leaf_ids, n_leaves, self._sampler.weight_factors
        scores = self.read_scores("train")
        outputs = range(len(scores))[self._outputs]
        return np.stack([self._objective.refit(scores, k, *inputs) for k in outputs], axis=1)

    def preview_leaves(self, values: Floats2) -> None:
        self._undo_preview()
        self._scores_before_preview = self._device.copy(self._scores["train"][self._outputs])
        self._add_leaves("train", values, self._rows.is_sampled)

    def add_tree(self, structure: TreeStructure, values: Floats2) -> None:
        self._undo_preview()
        for name in self._columns:
            if name != "train":  # Its rows were routed for their sums.
                self._route(name, structure.lefts, structure.splits, structure.leaves)
            self._add_leaves(name, values, None)

    def _undo_preview(self) -> None:
        if self._scores_before_preview is not None:
            self._device.copy(self._scores_before_preview, self._scores["train"][self._outputs])
            self._scores_before_preview = None

    def _route(self, name: str, lefts: Ints, splits: Ints2, leaves: Ints) -> None:
        """Write the leaf id of each row of a table."""
        columns, links = self._columns[name], lefts.copy()
        links[leaves] = ~np.arange(len(leaves))
        arguments = *columns, links, splits, splits.shape[1], self._leaf_ids[name]
        self._device.launch("route_rows", (count_blocks(columns.n_rows),), *arguments)

    def _add_leaves(self, name: str, values: Floats2, is_sampled: DeviceArray | None) -> None:
        scores, leaf_ids = self._scores[name][self._outputs], self._leaf_ids[name]
        grid = count_blocks(len(leaf_ids)), len(scores)
        rows = leaf_ids, is_sampled, len(leaf_ids)
        self._device.launch("add_leaf_values", grid, values, *rows, scores)


def _explain_host_gradients(plan: TreePlan, objective: Objective) -> str | None:
    """Return what keeps the gradients on the CPU, if anything does."""
    if plan.settings.sampling == "gradient":
        return 'sampling="gradient"'
    if objective.has_formula:
        return None
    is_full = plan.tree_width > 1 and plan.settings.multiclass == "full_hessian"
    return 'multiclass="full_hessian"' if is_full else f"the objective {objective.name}"


def _check_memory(
    device: Device, plan: TreePlan, dataset: BinnedDataset, objective: Objective
) -> None:
    """Refuse a fit whose rows cannot fit, by the least that they take."""
    bins, rows, n_rows = dataset.bins, objective.rows, len(dataset.row_ids)
    if n_rows >> 32:
        raise SettingError(f"a GPU takes under 2**32 rows, not {n_rows:,}; use more workers")
    n_outputs, n_features = objective.n_outputs, len(bins.n_bins)
    n_strips = -(-max(1, round(plan.settings.colsample * n_features)) // STRIP)
    n_targets = sum(a.size for a in (rows.labels, rows.weights, rows.offsets) if a is not None)
    # Any row has bins, scores and a leaf. A training row also has strips, derivatives, what those
    # are rounded to, three places in the order, and a mark.
    n_all = sum(shard.columns.shape[1] for shard in dataset.shards.values())
    n_bytes = n_all * (n_features + len(bins.two_byte_features) + 8 * n_outputs + 4) + 8 * n_targets
    n_bytes += n_rows * (n_strips * STRIP + 16 * n_outputs + 8 * (2 * plan.tree_width - 1) + 13)
    device.check_memory(n_bytes, f"{n_all:,} rows of {n_features:,} features")
