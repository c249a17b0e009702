"""The all-reduce of one stage's dense gradients, with the update between its two halves.

Each replica owns a share of every bucket. It is sent the others' sums for that share, as whole
subtrees of the `PairwiseSum` over micro-batches (the reduce-scatter). It updates the share, whose
optimizer state it alone holds, and sends the new weights back (the all-gather). So it sends about
twice the gradient's size.

Peers read both in place. A peer is done with our sums before it sends its weights, and with our
weights before it sends its next sums; and we wait for those before we write either again.
"""

from collections.abc import Callable

import numpy as np

from ...accumulators.pairwise import PairwiseSum, list_subtrees
from ...core.cpu.jit import Array, Ints
from ...core.group import Group
from ...core.tensors import allocate
from ..planning.grid import Grid
from ..planning.layout import BLOCK, Bucket, Layout
from .optimizer_step import OptimizerStep, sum_squares
from .snapshots import Fragment
from .tags import tag_gradients, tag_weights


class Reducer:
    """Sums the dense gradients over micro-batches and replicas, and updates the weights.

    A step is `begin`, an `add` per micro-batch and bucket, `collect` and `apply` per bucket, and
    `gather`.
    """

    def __init__(
        self, layout: Layout, weights: Array, grid: Grid, group: Group, optimizer: OptimizerStep
    ) -> None:
        self._buckets, self._weights, self._grid, self._group = layout.buckets, weights, grid, group
        replica, stage = divmod(group.rank, grid.n_stages)
        self._micro_batches = micro_batches = grid.find_micro_batches(replica)
        #: The other replicas' ranks, with their subtrees and their share of each bucket.
        self._peers = [
            (
                rank,
                list_subtrees(grid.find_micro_batches(other), grid.n_micro_batches),
                [bucket.find_share(other, grid.n_replicas) for bucket in layout.buckets],
            )
            for other, rank in enumerate(grid.list_stage_ranks(stage))
            if other != replica
        ]
        self._shares = [bucket.find_share(replica, grid.n_replicas) for bucket in layout.buckets]
        # A micro-batch writes its gradients behind the sums of the subtrees that wait for it.
        depths = {
            micro_batch: count_waiting(micro_batches, micro_batch, grid.n_micro_batches)
            for micro_batch in micro_batches
        }
        buffers = [group.allocate(len(weights), "float32") for _ in range(max(depths.values()) + 1)]
        #: The flat buffer into which each micro-batch writes its gradients.
        self.targets = {micro_batch: buffers[depth] for micro_batch, depth in depths.items()}
        self._sums = [buffers[0][share] for share in self._shares]
        #: The optimizer's states of this replica's shares.
        self.states: list[Fragment] = []
        self._updates = [self._bind_update(layout, i, optimizer) for i in range(len(self._buckets))]
        self._stamp, self._accumulators = 0, list[PairwiseSum]()

    def _bind_update(
        self, layout: Layout, index: int, optimizer: OptimizerStep
    ) -> Callable[[], object]:
        """Return the call that updates this replica's share of a bucket. States are just copied."""
        bucket, share, sums = self._buckets[index], self._shares[index], self._sums[index]
        weights = self._weights[share]
        if bucket.is_state or not len(sums):
            return lambda: np.copyto(weights, sums)
        states = [allocate(sums.shape, "float32") for _ in range(optimizer.n_states)]
        for parameter in (p for p in layout.parameters if p.name in bucket.names):
            first = layout.offsets[parameter.name] - share.start
            start, stop = max(first, 0), min(first + parameter.size, len(sums))
            for slot, state in enumerate(states if start < stop else (), 1):
                self.states.append(Fragment(parameter.name, slot, start - first, state[start:stop]))
        return optimizer.bind(weights, sums, states)

    def begin(self, stamp: int) -> None:
        self._stamp = stamp
        self._accumulators = [PairwiseSum(stamp, self._grid.n_micro_batches) for _ in self._buckets]

    def add(self, micro_batch: int, fraction: float, index: int) -> None:
        """Take a bucket that a micro-batch has written. After the last one, send it to peers.

        `fraction` is the micro-batch's part of the batch, by which its states count.
        """
        bucket, accumulator = self._buckets[index], self._accumulators[index]
        values = self.targets[micro_batch][bucket.start : bucket.stop]
        if bucket.is_state:
            values *= fraction
        accumulator.add(self._stamp, range(micro_batch, micro_batch + 1), values)
        for rank, _, shares in self._peers if micro_batch == self._micro_batches[-1] else ():
            for micro_batches, sums in accumulator.sums.items():
                part = _slice_share(sums, bucket, shares[index])
                tag = tag_gradients(index, micro_batches.start)
                self._group.send(rank, self._stamp, part, tag, lend=True)

    def skip(self, micro_batch: int) -> None:
        """Count a micro-batch that has no rows in this step."""
        self.targets[micro_batch].fill(0)
        for index in range(len(self._buckets)):
            self.add(micro_batch, 0.0, index)

    def collect(self, index: int) -> None:
        """Complete the sums of this replica's share of a bucket."""
        bucket, stamp, share = self._buckets[index], self._stamp, self._shares[index]
        owner = PairwiseSum(stamp, self._grid.n_micro_batches)
        for micro_batches, sums in self._accumulators[index].sums.items():
            owner.add(stamp, micro_batches, _slice_share(sums, bucket, share))
        for rank, subtrees, _ in self._peers:
            for micro_batches in subtrees:
                tag = tag_gradients(index, micro_batches.start)
                owner.add(stamp, micro_batches, self._group.receive(rank, stamp, tag))
        total = owner.flush(stamp, stamp + 1)
        if not np.may_share_memory(total, self._sums[index]):
            np.copyto(self._sums[index], total)

    def measure(self, index: int) -> Ints:
        """Return the sum of the squared gradients in this replica's share of a bucket."""
        is_counted = not self._buckets[index].is_state
        return sum_squares(self._sums[index][: None if is_counted else 0], BLOCK)

    def apply(self, index: int) -> None:
        """Update this replica's share of a bucket, and send its new weights to the others."""
        self._updates[index]()
        for rank, _, _ in self._peers:
            weights = self._weights[self._shares[index]]
            self._group.send(rank, self._stamp, weights, tag_weights(index), lend=True)

    def gather(self) -> None:
        """Take the new weights of the other replicas' shares."""
        for rank, _, shares in self._peers:
            for index, share in enumerate(shares):
                self._weights[share] = self._group.receive(rank, self._stamp, tag_weights(index))


def count_waiting(micro_batches: range, micro_batch: int, n_micro_batches: int) -> int:
    """Return how many partial sums a replica holds when it comes to this micro-batch."""
    return len(list_subtrees(range(micro_batches.start, micro_batch), n_micro_batches))


def _slice_share(sums: Array, bucket: Bucket, share: slice) -> Array:
    return sums[share.start - bucket.start : share.stop - bucket.start]
