"""The graph of a `TabularNet`.

Its members share no weight, so a row that one holds out is new to it. They run as one stack of
matrix products: values are (members, features, rows), which gives every loop a long last axis.

A weight that is multiplied by a constant learns that many times as fast, since Adam's steps have
one size.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .. import graph
from ..core.cpu.jit import Array, Ints
from ..graph import Symbol
from .calendar_parts import split_time
from .initializers import Constant, Normal, Uniform
from .inputs import Inputs
from .layers import embedding, parameter
from .model.scaling import TIMES, Scaling
from .planning.profile import Profile
from .settings import TabularNet

_BINS, _WAVES = 32, 8
#: The width of a column's embedding, and the most that those of one kind of column have together.
_WIDTH, _TOTAL_WIDTH = 8, 512
#: A column with more categories than this has many. It also gives their rank by frequency.
_FEW_CATEGORIES = 32
#: A part of a time is spread evenly over this many deviations to each side.
_PART_RANGE = 1.5
#: Many ramps move with each row, so each learns slowly.
_RAMP_GAIN = 0.35
#: The deviation that a category's vector starts with.
_CATEGORY_SIZE = 0.25


class _EmbeddingStyle(NamedTuple):
    name: str
    width: int
    gain: float
    #: The chance that a member loses a whole column of a row, in training.
    dropout: float


_FEW = _EmbeddingStyle("categories", _WIDTH, gain=0.3, dropout=0.0)
#: These overfit long before the rest has been learned, unless they are held back.
_MANY = _EmbeddingStyle("ids", 2 * _WIDTH, gain=0.05, dropout=0.25)


@dataclass
class _Columns:
    """A table's columns by how they are read. One column may be read in several ways."""

    #: (values, rows) blocks that the first layer takes as they are.
    plain: list[Symbol] = field(default_factory=list)
    #: (numbers, rows) blocks that are embedded, and the edges of each number's bins.
    numbers: list[Symbol] = field(default_factory=list)
    edges: list[Array] = field(default_factory=list)
    #: (rows,) of ids, each with the number that it stays below: those with few, and with many.
    few: list[tuple[Symbol, int]] = field(default_factory=list)
    many: list[tuple[Symbol, int]] = field(default_factory=list)

    def add_numbers(self, numbers: Symbol, samples: list[Array]) -> None:
        """Add (rows, numbers and flags), given the numbers' scaled samples."""
        self.plain.append(_squash(x := graph.transpose(numbers)))
        edges = {i: row for i, row in enumerate(map(find_edges, samples)) if len(row) > 2}
        if edges:
            self.numbers.append(graph.gather(x, list(edges), 0))
            self.edges += edges.values()

    def add_time(self, seconds: Symbol) -> None:
        for part, count in split_time(seconds):
            x = graph.expand_dims(graph.cast((part * (2 / count) - 1) * _PART_RANGE, "float32"), 0)
            self.plain.append(x)
            self.numbers.append(x)
            self.edges.append(np.linspace(-_PART_RANGE, _PART_RANGE, min(count, _BINS) + 1))
            ids = graph.cast(graph.clip(part, 0, count - 1), "int32")
            (self.many if count > _FEW_CATEGORIES else self.few).append((ids, count))

    def add_category(self, ids: Symbol, counts: Ints) -> None:
        """Add a categorical column. A category seen once gets the id of new ones, to train it."""
        size = int((counts > 1).sum()) + 1
        ids = graph.where(ids < size, ids, 0)
        (self.many if len(counts) > _FEW_CATEGORIES else self.few).append((ids, size))
        if len(counts) > _FEW_CATEGORIES:
            ranks = graph.cast(graph.where(ids == 0, size, ids), "float32")
            self.plain.append(graph.expand_dims(graph.log(ranks) * (4 / size.bit_length()) - 2, 0))


def build_members(settings: TabularNet, scaling: Scaling, profile: Profile) -> Symbol:
    """Return each member's scores, as (rows, members, outputs)."""
    columns, n_members, parts = _read_columns(scaling, profile), settings.members, []
    if columns.plain:
        x = graph.concat(columns.plain, 0)
        parts.append(x * (1 + parameter("input_scale", (n_members, _size(x, 0), 1), Constant())))
    if 0 < len(columns.edges) <= _TOTAL_WIDTH:
        parts.append(_embed_numbers(graph.concat(columns.numbers, 0), columns.edges, n_members))
    if columns.few:
        parts.append(_embed_categories(columns.few, n_members, _FEW))
    if columns.many:
        parts.append(_embed_categories(columns.many, n_members, _MANY))
    x = graph.concat(parts, 1)
    for i, width in enumerate(settings.hidden):
        x = _dense(x, width, f"hidden{i}")
        x = x * graph.clip(0.25 * x + 0.5, 0.0, 1.0)  # Shaped like GELU, and far cheaper.
        x = graph.dropout(x, settings.dropout) if settings.dropout else x
    scores = _dense(x, scaling.schema.target.n_outputs, "output", gain=0.1)
    return graph.transpose(scores, (2, 0, 1))


def _read_columns(scaling: Scaling, profile: Profile) -> _Columns:
    columns, inputs, features = _Columns(), Inputs(scaling), scaling.schema.features
    if scaling.numbers:
        samples = [scaling.scale_values(i, profile.samples[i]) for i in scaling.numbers]
        columns.add_numbers(inputs.numbers, samples)
    times = graph.variable(TIMES, (None, len(scaling.times)), "float64")
    for i in range(len(scaling.times)):
        columns.add_time(graph.gather(times, i, 1))
    for i in scaling.categories:
        columns.add_category(inputs[features[i].name], profile.counts[i])
    for i in scaling.tensors:
        columns.plain.append(_squash(graph.transpose(graph.flatten(inputs[features[i].name]))))
    return columns


def find_edges(sample: Array) -> Array:
    """Return the edges of bins that hold about equally many rows. A common value fills just one."""
    values, counts = np.unique(sample, return_counts=True)
    if len(values) <= _BINS + 1:
        return values
    most = len(sample)
    while (share := -(-int(np.minimum(counts, most).sum()) // _BINS)) < most:
        most = share
    totals = np.cumsum(np.minimum(counts, most))
    inner = np.searchsorted(totals, np.arange(1, _BINS) * totals[-1] // _BINS)
    return np.unique(values[[0, *inner, -1]])


def _squash(x: Symbol) -> Symbol:
    """Clip smoothly, to within 3 of 0."""
    return x / graph.sqrt(1 + x * x / 9)


def _embed_numbers(x: Symbol, edges: list[Array], n_members: int) -> Symbol:
    """Return for each of (numbers, rows) a learned mix of ramps and waves.

    A ramp rises across one bin, and so can mark a threshold. Waves of learned lengths suit a
    smooth effect.
    """
    n, x = len(edges), graph.expand_dims(x, 1)
    width = min(_WIDTH, _TOTAL_WIDTH // n)
    middles, slopes = np.zeros((2, n, _BINS, 1), np.float32)
    for i, row in enumerate(edges):
        middles[i, : len(row) - 1, 0] = (row[:-1] + row[1:]) / 2
        slopes[i, : len(row) - 1, 0] = 1 / np.maximum(np.diff(row), 1e-20)
    ramps = (
        graph.clip((x - graph.constant(middles)) * graph.constant(slopes), -0.5, 0.5) * _RAMP_GAIN
    )
    by_ramps = parameter("ramps_weight", (n, n_members * width, _BINS), Constant()) @ ramps
    by_ramps = graph.transpose(graph.reshape(by_ramps, (n, n_members, width, -1)), (1, 0, 2, 3))

    shape = n_members, n, _WAVES, 1
    turns = _squash(x) * parameter("waves_frequency", shape, Normal(0.5))
    turns += parameter("waves_phase", shape, Uniform(0.5))
    turns -= graph.create("round", turns)
    waves = turns * (4 - 8 * graph.abs(turns))  # Two parabolas, close to half a sine.
    mix = parameter("waves_weight", (n_members, n, width, _WAVES), Uniform(math.sqrt(1 / _WAVES)))
    return graph.reshape(by_ramps + mix @ waves, (n_members, n * width, -1))


def _embed_categories(
    columns: list[tuple[Symbol, int]], n_members: int, style: _EmbeddingStyle
) -> Symbol:
    """Look all these columns up in one table, which has every member's vectors side by side."""
    (ids, sizes), n = zip(*columns, strict=True), len(columns)
    width = max(1, min(style.width, _TOTAL_WIDTH // n))
    rows = graph.stack(ids, 0) + graph.constant(np.cumsum([0, *sizes[:-1]])[:, None])
    init = Normal(_CATEGORY_SIZE / style.gain)
    x = embedding(rows, sum(sizes), n_members * width, init=init, name=style.name)
    x = graph.transpose(graph.reshape(x, (n, -1, n_members, width)), (2, 0, 3, 1))
    gains = graph.create("broadcast_like", style.gain, graph.slice(x, 0, 1, axis=2))
    return graph.reshape(x * graph.dropout(gains, style.dropout), (n_members, n * width, -1))


def _dense(x: Symbol, units: int, name: str, gain: float = 1.0) -> Symbol:
    n_members, n_inputs = _size(x, 0), _size(x, 1)
    limit = gain / math.sqrt(n_inputs)
    weight = parameter(
        f"{name}_weight", (n_members, units, n_inputs), Uniform(math.sqrt(3) * limit)
    )
    return weight @ x + parameter(f"{name}_bias", (n_members, units, 1), Uniform(limit))


def _size(x: Symbol, axis: int) -> int:
    size = (x.shape or ())[axis]
    assert size is not None
    return size
