"""Which rows are in which node.

`order` has three regions of a place for each row. The last lists the sampled rows, which are the
root of each of a round's trees. The depths below take turns in the other two:

    region 2    | root                      |
    region 0    | node 1        | node 2    |
    region 1    | 3     | 4     | 5   | 6   |
    region 0    | 7 | 8 |

So a partition reads one region and writes another, at the same places. The host keeps each node's
place and size.
"""

from typing import NamedTuple

import numpy as np

from ....core.cpu.jit import Array, Ints, Ints2
from ...structure import make_room
from ..cpu.sampling import RowSample
from .device import Device, DeviceArray
from .source import SPLIT, TILE_ROWS

#: The columns of the table of nodes. `_N_LEFT` is -1 until a node's rows have been partitioned.
_START, _SIZE, _DEPTH, _N_LEFT = range(4)


class Columns(NamedTuple):
    """A table's bins on the device, as kernels take them."""

    bins: DeviceArray
    n_rows: int
    high_rows: DeviceArray


class RowPartition:
    """The sampled rows, spread over the nodes of one tree. Node 0 is the root."""

    def __init__(self, device: Device, columns: Columns, depth_limit: int) -> None:
        self._device, self.columns, self._depth_limit = device, columns, depth_limit
        self.order = device.empty((3, columns.n_rows), np.uint32)
        self._marks = device.empty((columns.n_rows,), np.uint8)
        #: 1 for each row of the sample, unless that has them all.
        self.is_sampled: DeviceArray | None = None
        self._n_sampled = -1

    def draw(self, sample: RowSample) -> None:
        if sample.chance >= 1 and self._n_sampled >= 0:
            return
        device, n_rows = self._device, self.columns.n_rows
        sizes = device.zeros((2,), np.int64)
        chances = device.upload(sample.chances) if len(sample.chances) else None
        inputs = n_rows, sample.first_id, sample.key, float(sample.chance), chances
        grid = (-(-n_rows // TILE_ROWS),)
        device.launch("draw_rows", grid, *inputs, self._marks, sizes, self.order[2:])
        self._n_sampled = int(device.download(sizes)[0])
        self.is_sampled = self._marks if sample.chance < 1 else None

    def reset(self) -> None:
        """Put the sampled rows into the root."""
        self._nodes: Array = np.array([[0, self._n_sampled, 0, -1]])

    def count(self, nodes: Array) -> Array:
        """Return the size of each node. The node -1 has 0."""
        return np.where(nodes < 0, 0, self._nodes[nodes, _SIZE])

    def list_tasks(self, nodes: Ints, sizes: Ints, tile_rows: int) -> tuple[Ints2, int]:
        """Return a `Task` for the first `sizes` rows of each node, and the number of tiles."""
        starts, _, depths, _ = self._nodes[nodes].T
        n_tiles, n_rows = -(-sizes // tile_rows), self.columns.n_rows
        sources = np.where(depths > 0, (depths - 1) & 1, 2) * n_rows + starts
        ends = np.cumsum(n_tiles)
        tasks = np.stack([ends - n_tiles, sources, sizes, (depths & 1) * n_rows + starts], axis=1)
        return tasks, int(ends[-1])

    def move_rows(self, nodes: Ints, records: DeviceArray) -> Ints2:
        """Partition nodes by the splits in their records, and return those splits.

        A node that is not split in the end is none the worse for it. Nodes whose children will not
        be searched are left alone, since leaves find their rows by routing.
        """
        sizes = self.count(nodes) * self._has_searched_children(nodes)
        tasks, n_tiles = self.list_tasks(nodes, sizes, TILE_ROWS)
        arguments = tasks, len(tasks), *self.columns, records, records.shape[1], self.order
        self._device.launch("partition_rows", (n_tiles,), *arguments)
        found = self._device.download(records)
        self._nodes[nodes[nodes >= 0], _N_LEFT] = found[nodes >= 0, 0]
        return np.ascontiguousarray(found[:, SPLIT:])

    def split(self, nodes: Ints, lefts: Ints, splits: Ints2) -> None:
        """`Backend.partition_rows`. It moves the rows that `move_rows` has not."""
        self._nodes = make_room(self._nodes, len(lefts))
        waiting = nodes[(self._nodes[nodes, _N_LEFT] < 0) & self._has_searched_children(nodes)]
        if len(waiting):
            records = np.pad(splits[waiting], ((0, 0), (SPLIT, 0)))
            self.move_rows(waiting, self._device.upload(records))
        starts, sizes, depths, n_left = self._nodes[nodes].T
        below = depths + 1, np.full(len(nodes), -1)
        self._nodes[lefts[nodes]] = np.stack([starts, n_left, *below], axis=1)
        self._nodes[lefts[nodes] + 1] = np.stack([starts + n_left, sizes - n_left, *below], axis=1)

    def _has_searched_children(self, nodes: Ints) -> Array:
        return np.asarray(self._nodes[nodes, _DEPTH] + 1 < self._depth_limit)
