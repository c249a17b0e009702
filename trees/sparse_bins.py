"""The bins of a sparse shard. Only those are held that differ from the bin of 0."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.cpu.jit import Bytes, Indices, Ints, Out, kernel
from ..tables.schema.schema import Feature
from ..tables.shards.shard import Shard
from ..tables.shards.sparse import SparseRows
from .binning import Bins


@dataclass(frozen=True, eq=False)
class SparseBins:
    """The same entries twice: by row for histograms, and by feature for partitions."""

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


def bin_sparse_shard(features: Sequence[Feature], shard: Shard, bins: Bins) -> SparseBins:
    zero_bins, offsets = bins.find_zero_bins(), np.concatenate([[0], np.cumsum(bins.widths)])

    def bin_batch(_start: int, rows: SparseRows) -> tuple[Ints, Indices, Ints]:
        found = bins.assign_entries(rows.columns, rows.values)
        is_kept = found != zero_bins[rows.columns]
        columns = rows.columns[is_kept]
        sizes = np.diff(np.concatenate([[0], np.cumsum(is_kept)])[rows.starts])
        cells = (offsets[columns] + found[is_kept]).astype(np.uint32)
        return sizes, cells, np.bincount(columns, minlength=len(features))

    sizes, cells, counts = zip(*shard.stream_sparse(features, bin_batch), strict=True)
    row_starts = np.concatenate([[0], np.cumsum(np.concatenate(sizes))])
    column_starts = np.concatenate([[0], np.cumsum(sum(counts))])
    joined = np.concatenate(cells)
    rows, flipped = np.empty(len(joined), np.uint32), np.empty(len(joined), np.uint8)
    owners = np.repeat(np.arange(len(features), dtype=np.uint32), bins.widths)
    _transpose(row_starts, joined, owners, offsets, zero_bins, column_starts.copy(), rows, flipped)
    return SparseBins(zero_bins, offsets, row_starts, joined, column_starts, rows, flipped)


@kernel
def _transpose(
    row_starts: Ints,
    cells: Indices,
    owners: Indices,
    offsets: Ints,
    zero_bins: Bytes,
    ends: Out[Ints],
    rows: Out[Indices],
    flipped_bins: Out[Bytes],
) -> None:
    for row in range(len(row_starts) - 1):
        for cell in cells[row_starts[row] : row_starts[row + 1]]:
            feature = owners[cell]
            rows[ends[feature]] = row
            flipped_bins[ends[feature]] = (cell - offsets[feature]) ^ zero_bins[feature]
            ends[feature] += 1
