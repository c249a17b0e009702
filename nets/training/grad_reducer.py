"""The all-reduce of one stage's dense gradients, with the update between its two halves.

Each replica owns a share of every bucket. It is sent the others' sums for that share, as whole
subtrees of lanes (the reduce-scatter). It updates the share, whose optimizer state it alone holds,
and sends the new weights back (the all-gather). So it sends about twice the gradient's size.

Both are lent. A peer is done with our sums before it sends its weights, and with our weights before
it sends its next sums; and we wait for those before we write either again.
"""

from collections.abc import Callable

import numpy as np

from ...accumulators.pairwise import PairwiseSum, list_subtrees
from ...core.cpu.jit import Array, Ints
from ...core.group import Group
from ...core.tensors import allocate
from ..planning.grid import Grid
from ..planning.layout import BLOCK, Bucket, Layout
from .optimizer_step import Updater, sum_squares
from .snapshots import Fragment
from .tags import tag_gradients, tag_weights


class Reducer:
    """A step is `begin`, an `add` per lane and bucket, `collect`, and `apply`."""

    def __init__(
        self, layout: Layout, weights: Array, grid: Grid, group: Group, updater: Updater
    ) -> None:
        self._buckets, self._weights, self._grid, self._group = layout.buckets, weights, grid, group
        replica, stage = divmod(group.rank, grid.n_stages)
        self._lanes = lanes = grid.find_lanes(replica)
        #: The other replicas' ranks, with their subtrees and their share of each bucket.
        self._peers = [
            (
                rank,
                list_subtrees(grid.find_lanes(other), grid.n_lanes),
                [bucket.find_share(other, grid.n_replicas) for bucket in layout.buckets],
            )
            for other, rank in enumerate(grid.list_copies(stage))
            if other != replica
        ]
        self._shares = [bucket.find_share(replica, grid.n_replicas) for bucket in layout.buckets]
        # A lane writes its gradients behind the sums of the subtrees that are waiting for it.
        depths = [count_waiting(lanes, lane, grid.n_lanes) for lane in lanes]
        self._buffers = [group.allocate(len(weights), "float32") for _ in range(max(depths) + 1)]
        self.targets = {
            lane: self._buffers[depth] for lane, depth in zip(lanes, depths, strict=True)
        }
        self._sums = [self._buffers[0][share] for share in self._shares]
        #: The optimizer's states of this replica's shares.
        self.states: list[Fragment] = []
        self._updates = [self._bind_update(layout, i, updater) for i in range(len(self._buckets))]
        self._stamp, self._accumulators = 0, list[PairwiseSum]()

    def _bind_update(self, layout: Layout, number: int, updater: Updater) -> Callable[[], object]:
        bucket, share, sums = self._buckets[number], self._shares[number], self._sums[number]
        weights = self._weights[share]
        if bucket.is_state or not len(sums):
            return lambda: np.copyto(weights, sums)
        states = [allocate(sums.shape, "float32") for _ in range(updater.n_states)]
        for parameter in (p for p in layout.parameters if p.name in bucket.names):
            first = layout.offsets[parameter.name] - share.start
            start, stop = max(first, 0), min(first + parameter.size, len(sums))
            for slot, state in enumerate(states if start < stop else (), 1):
                self.states.append(Fragment(parameter.name, slot, start - first, state[start:stop]))
        return updater.bind(weights, sums, states)

    def begin(self, stamp: int) -> None:
        self._stamp = stamp
        self._accumulators = [PairwiseSum(stamp, self._grid.n_lanes) for _ in self._buckets]

    def add(self, lane: int, fraction: float, number: int) -> None:
        """Take a bucket that a lane has written. After the last lane it leaves at once.

        `fraction` is the lane's part of the batch, by which its states count.
        """
        bucket, accumulator = self._buckets[number], self._accumulators[number]
        values = self.targets[lane][bucket.start : bucket.stop]
        if bucket.is_state:
            values *= fraction
        accumulator.add(self._stamp, range(lane, lane + 1), values)
        for rank, _, shares in self._peers if lane == self._lanes[-1] else ():
            for lanes, sums in accumulator.sums.items():
                part = _within(sums, bucket, shares[number])
                self._group.send(
                    rank, self._stamp, part, tag_gradients(number, lanes.start), lend=True
                )

    def skip(self, lane: int) -> None:
        """Count a lane that has no rows in this step."""
        self.targets[lane].fill(0)
        for number in range(len(self._buckets)):
            self.add(lane, 0.0, number)

    def collect(self, number: int) -> None:
        """Complete the sums of this replica's share of a bucket."""
        bucket, stamp, share = self._buckets[number], self._stamp, self._shares[number]
        owner = PairwiseSum(stamp, self._grid.n_lanes)
        for lanes, sums in self._accumulators[number].sums.items():
            owner.add(stamp, lanes, _within(sums, bucket, share))
        for rank, subtrees, _ in self._peers:
            for lanes in subtrees:
                tag = tag_gradients(number, lanes.start)
                owner.add(stamp, lanes, self._group.receive(rank, stamp, tag))
        total = owner.flush(stamp, stamp + 1)
        if not np.may_share_memory(total, self._sums[number]):
            np.copyto(self._sums[number], total)

    def measure(self, number: int) -> Ints:
        is_counted = not self._buckets[number].is_state
        return sum_squares(self._sums[number][: None if is_counted else 0], BLOCK)

    def apply(self, number: int) -> None:
        self._updates[number]()
        for rank, _, _ in self._peers:
            weights = self._weights[self._shares[number]]
            self._group.send(rank, self._stamp, weights, tag_weights(number), lend=True)

    def gather(self) -> None:
        """Take the new weights of the other replicas' shares."""
        for rank, _, shares in self._peers:
            for number, share in enumerate(shares):
                self._weights[share] = self._group.receive(rank, self._stamp, tag_weights(number))


def count_waiting(lanes: range, lane: int, n_lanes: int) -> int:
    return len(list_subtrees(range(lanes.start, lane), n_lanes))


def _within(sums: Array, bucket: Bucket, share: slice) -> Array:
    return sums[share.start - bucket.start : share.stop - bucket.start]
