"""The bins of a sparse shard. Only those are stored that differ from the bin of 0."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.cpu.jit import Bytes, Indices, Ints, Out, kernel
from ...tables.schema.schema import Feature
from ...tables.shards.shard import Shard
from ...tables.shards.sparse import SparseRows
from .bins import BinMapper


@dataclass(frozen=True, eq=False)
class SparseBins:
    """A sparse matrix of bins, stored twice: as CSR for histograms, and as CSC for partitions."""

    #: Each feature's bin for 0.
    zero_bins: Bytes
    #: Feature `f` has the cells `offsets[f]` to `offsets[f + 1]`, one for each bin.
    offsets: Ints
    row_starts: Ints
    cells: Indices
    column_starts: Ints
    #: Ascending within a feature.
    rows: Indices
    #: Each is XORed with its feature's bin for 0.
    flipped_bins: Bytes

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.zero_bins), len(self.row_starts) - 1


def bin_sparse_shard(features: Sequence[Feature], shard: Shard, bins: BinMapper) -> SparseBins:
    """Bin every entry, in one pass over the shard."""
    zero_bins, offsets = bins.find_zero_bins(), np.concatenate([[0], np.cumsum(bins.n_bins)])

    def bin_batch(_start: int, rows: SparseRows) -> tuple[Ints, Indices, Ints]:
        entry_bins = bins.transform_entries(rows.columns, rows.values)
        is_stored = entry_bins != zero_bins[rows.columns]
        columns = rows.columns[is_stored]
        sizes = np.diff(np.concatenate([[0], np.cumsum(is_stored)])[rows.starts])
        cells = (offsets[columns] + entry_bins[is_stored]).astype(np.uint32)
        return sizes, cells, np.bincount(columns, minlength=len(features))

    sizes, cells, counts = zip(*shard.stream_sparse(features, bin_batch), strict=True)
    row_starts = np.concatenate([[0], np.cumsum(np.concatenate(sizes))])
    column_starts = np.concatenate([[0], np.cumsum(sum(counts))])
    joined = np.concatenate(cells)
    rows, flipped = np.empty(len(joined), np.uint32), np.empty(len(joined), np.uint8)
    cell_features = np.repeat(np.arange(len(features), dtype=np.uint32), bins.n_bins)
    _transpose(
        row_starts, joined, cell_features, offsets, zero_bins, column_starts.copy(), rows, flipped
    )
    return SparseBins(zero_bins, offsets, row_starts, joined, column_starts, rows, flipped)


@kernel
def _transpose(
    row_starts: Ints,
    cells: Indices,
    cell_features: Indices,
    offsets: Ints,
    zero_bins: Bytes,
    ends: Out[Ints],
    rows: Out[Indices],
    flipped_bins: Out[Bytes],
) -> None:
    """Fill the CSC arrays from the CSR ones. `ends` comes in as a copy of the columns' starts."""
    for row in range(len(row_starts) - 1):
        for cell in cells[row_starts[row] : row_starts[row + 1]]:
            feature = cell_features[cell]
            rows[ends[feature]] = row
            flipped_bins[ends[feature]] = (cell - offsets[feature]) ^ zero_bins[feature]
            ends[feature] += 1
