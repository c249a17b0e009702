"""One rank's rows of a table. They are streamed: only labels and weights are held."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, TypeVarTuple

import numpy as np

from ...core.cpu.jit import Array, Floats2, Ints
from ...core.cpu.spill import current_limit
from ...core.cpu.threads import ThreadPool
from ..index import Piece
from ..limits import LARGEST
from ..schema.kinds import Kind
from ..schema.label_stats import LabelStats, TargetColumns, merge_label_stats
from ..schema.schema import Column, Feature, Target, are_plain_numbers, encode_features
from .batch import Batch
from .row_split import RowSplit
from .sparse import SparseRows
from .targets import BatchTargets, Targets, join_targets, read_keys, read_offsets, scan_targets

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

#: The most elements of one tensor column, or of a sparse matrix, that are decoded at a time.
_BLOCK_CELLS = 1 << 18


class Shard:
    """One rank's rows of a table.

    `scan_labels` drops rows that have no label, a weight of 0, or are outside the split. A row's id
    is its position among the rows of the whole table that remain.
    """

    def __init__(self, pieces: Sequence[Piece], pool: ThreadPool) -> None:
        self._pieces = pieces
        self._pool = pool
        self._is_used = [np.broadcast_to(True, piece.stop - piece.start) for piece in pieces]
        #: Each piece's targets, until they are joined. A memory limit has them read again instead.
        self._targets: list[list[BatchTargets]] = []
        self._joined: dict[Target, Targets] = {}
        self._columns = TargetColumns(())
        #: What a model family has made of these rows and a later fit can use, such as their bins.
        self.prepared: dict[str, Any] = {}

    def on_pool(self, pool: ThreadPool) -> "Shard":
        """Return the same rows, and the same `prepared`, to be read on other threads."""
        shard = copy.copy(self)
        shard._pool = pool
        return shard

    @property
    def n_rows(self) -> int:
        return int(sum(map(np.count_nonzero, self._is_used)))

    def scan_labels(self, columns: TargetColumns) -> LabelStats:
        """Read and check all that is not a feature, and count the categories."""
        self._is_used, self._targets, self._joined, self._columns = [], [], {}, columns
        total, step = LabelStats(), self._pool.threads if current_limit() else len(self._pieces) + 1
        for start in range(0, len(self._pieces), step):
            by_piece = self._pool.map(self._scan_targets, self._pieces[start : start + step])
            for mask in (np.concatenate([part.is_used for part in parts]) for parts in by_piece):
                self._is_used.append(np.broadcast_to(True, len(mask)) if mask.all() else mask)
            self._targets += [] if current_limit() else by_piece
            total = merge_label_stats([total, *(p.label_stats for p in itertools.chain(*by_piece))])
        return total

    def _scan_targets(self, piece: Piece) -> list[BatchTargets]:
        shift, columns = piece.position - piece.offset - piece.start, self._columns
        batches = piece.read(columns.list_columns())
        return [scan_targets(batch, columns, batch.rows + shift) for batch in batches]

    def keep(self, rows: RowSplit, query: str | None) -> Ints:
        """In place of `scan_labels`, use all the rows of a split. Return their positions."""
        positions = [piece.position + np.arange(piece.stop - piece.start) for piece in self._pieces]
        ids = positions
        if query is not None and rows.mask is None:
            ids = [read_keys(piece, Column(query, Kind.TEXT)) for piece in self._pieces]
        self._is_used = list(map(rows.keeps, ids))
        return np.concatenate([np.empty(0, int), *map(np.compress, self._is_used, positions)])

    def read_targets(self, target: Target) -> Targets:
        """Return the labels, weights, offsets and queries that `scan_labels` read, to be shared."""
        if (joined := self._joined.get(target)) is None:
            by_piece = self._targets.copy() or map(self._scan_targets, self._pieces)
            parts = itertools.chain.from_iterable(by_piece)
            joined = join_targets(parts, self.n_rows, self._columns, target)
            if not current_limit():
                self._joined.clear()
                self._joined[target] = joined
                self._targets.clear()
        return joined

    def read_offsets(self, names: Sequence[str]) -> Floats2:
        """Return (columns, rows) offsets. This needs no `scan_labels`."""
        blocks = self.scan(names, lambda _, batch: read_offsets(batch, names))
        return np.concatenate([np.empty((len(names), 0)), *blocks], axis=1)

    def is_sparse(self, features: Sequence[Feature]) -> bool:
        """Whether `stream_sparse` can read these."""
        formats = {id(piece.column_formats): piece.column_formats for piece in self._pieces}
        are_plain = (are_plain_numbers(features, used) for used in formats.values())
        return self._has_sparse_pieces() and all(are_plain)

    def _has_sparse_pieces(self) -> bool:
        return {piece.is_sparse for piece in self._pieces} == {True}

    def scan(
        self,
        names: Sequence[str],
        visit: Callable[[int, Batch], _Result],
        wanted: Array | None = None,
    ) -> list[_Result]:
        """Call `visit(start, batch)` from the pool's threads, and return the results in order.

        `wanted` is a mask that picks rows, and `start` counts the picked rows before the batch.
        """
        masks = self._is_used
        if wanted is not None and masks:
            picked = np.concatenate(masks)
            picked[picked] = wanted
            masks = np.split(picked, np.cumsum([len(mask) for mask in masks[:-1]], dtype=int))
        starts = np.cumsum([0, *map(np.count_nonzero, masks)])

        def scan_piece(index: int) -> list[_Result]:
            start, mask, results = int(starts[index]), masks[index], []
            is_skipped = index and wanted is not None and not mask.any()
            for whole in () if is_skipped else self._pieces[index].read(names):
                batch, mask = whole.filter(mask[: len(whole)]), mask[len(whole) :]
                results.append(visit(start, batch))
                start += len(batch)
            return results

        return list(itertools.chain(*self._pool.map(scan_piece, range(len(masks)))))

    def stream(
        self,
        features: Sequence[Feature],
        visit: Callable[[int, Floats2], None],
        wanted: Array | None = None,
        *,
        finite: bool = False,
    ) -> Counter[str]:
        """Visit (features, rows) blocks as `scan` does. Return the unseen categories by column.

        With `finite`, an infinite or enormous value is refused.
        """
        sizes = [feature.size for feature in features]
        step = max(1, _BLOCK_CELLS // (sum if self._has_sparse_pieces() else max)(sizes))

        def stream_batch(start: int, batch: Batch) -> Counter[str]:
            unseen: Counter[str] = Counter()
            for block in _cut(batch, step):
                values, counts = encode_features(features, block)
                if finite:
                    _check_finite(features, block, values)
                visit(start, values)
                start += values.shape[1]
                unseen += counts
            return unseen

        return sum(self.scan([f.name for f in features], stream_batch, wanted), Counter())

    def stream_sparse(
        self,
        features: Sequence[Feature],
        visit: Callable[[int, SparseRows], _Result],
        wanted: Array | None = None,
    ) -> list[_Result]:
        """Visit float64 entries as `scan` does. Their columns are positions in `features`."""
        names = [feature.name for feature in features]
        return self.scan(names, lambda start, batch: visit(start, batch.sparse(names)), wanted)


@dataclass(frozen=True)
class ShardCache:
    """One rank's data, as a model family is given it."""

    pool: ThreadPool
    #: Of the "train" table, and of each validation table.
    shards: dict[str, Shard] = field(default_factory=dict)
    #: What one fit keeps through a recovery that leaves the rank its shards, such as its scores.
    job_state: dict[str, Any] = field(default_factory=dict)
    rank: int = 0
    #: Where trees do their work: "cpu", or a GPU that has passed its check.
    device: str = "cpu"
    #: What the user should be told of how that device is used.
    notices: list[str] = field(default_factory=list)
    #: `Exchange.time_links`, if the ranks are on several hosts.
    time_links: Callable[[], tuple[float, float]] | None = None


class OnWorkers(Protocol):
    """How the driver runs a function on the `ShardCache` of every rank."""

    def __call__(
        self, function: Callable[[ShardCache, *_Arguments], _Result], /, *arguments: *_Arguments
    ) -> list[_Result]:
        """Call a module's function on each rank's data, and return the results in rank order."""


def _cut(batch: Batch, step: int) -> list[Batch]:
    starts = range(0, len(batch), step)
    return [batch.select(slice(at, at + step)) for at in starts] if len(starts) > 1 else [batch]


def _check_finite(features: Sequence[Feature], batch: Batch, values: Floats2) -> None:
    if (is_bad := np.abs(values) > LARGEST).any():
        index, row = np.argwhere(is_bad.T)[0]
        name = [feature.name for feature in features for _ in range(feature.size)][row]
        reason = f"a network cannot take the value {values[row, index]}; make it missing, or finite"
        batch.refuse(name, int(index), reason)
