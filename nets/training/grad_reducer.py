"""The all-reduce of one stage's dense gradients, with the update between its two halves.

Each replica owns a share of every bucket. It is sent the others' sums for that share, as whole
subtrees of the `PairwiseSum` over micro-batches (the reduce-scatter). It updates the share, whose
optimizer state it alone holds, and sends the new weights back (the all-gather). So it sends about
twice the gradient's size.

Peers read both in place. A peer is done with our sums before it sends its weights, and with our
weights before it sends its next sums; and we wait for those before we write either again.
"""

import numpy as np

from ...accumulators.pairwise import PairwiseSum
from ...core.cpu.jit import Array, Ints
from ...core.group import Group
from ...core.tensors import allocate
from ..parameter_groups import ParameterOptions
from ..planning.grid import Grid
from ..planning.layout import BLOCK, Bucket, Layout
from .optimizer_step import OptimizerStep, Update, sum_squares
from .snapshots import Fragment
from .tags import tag_gradients, tag_weights


class GradientReducer:
    """Sums the dense gradients over micro-batches and replicas, and updates the weights.

    A step is `begin`, an `add` per micro-batch and bucket, `collect` and `apply` per bucket, and
    `gather`.
    """

    def __init__(
        self, layout: Layout, weights: Array, grid: Grid, group: Group, optimizer: OptimizerStep
    ) -> None:
        self._buckets, self._weights, self._grid, self._group = layout.buckets, weights, grid, group
        replica, stage = divmod(group.rank, grid.n_stages)
        self._last_micro_batch = grid.find_micro_batches(replica)[-1]
        replicas = range(grid.n_replicas)
        shares = [[b.find_share(i, grid.n_replicas) for b in layout.buckets] for i in replicas]
        self._shares = shares[replica]
        #: The other replicas' ranks, with their subtrees and their share of each bucket.
        self._peers = [
            (rank, grid.list_subtrees(other), shares[other])
            for other, rank in enumerate(grid.list_stage_ranks(stage))
            if other != replica
        ]
        # A micro-batch writes its gradients behind the sums of the subtrees that wait for it.
        depths = grid.count_waiting_sums(replica)
        buffers = [group.allocate(len(weights), "float32") for _ in range(max(depths.values()) + 1)]
        #: The flat buffer into which each micro-batch writes its gradients.
        self.targets = {micro_batch: buffers[depth] for micro_batch, depth in depths.items()}
        self._sums = [buffers[0][share] for share in self._shares]
        #: The optimizer's states of this replica's shares.
        self.states: list[Fragment] = []
        self._updates = [self._bind_update(layout, i, optimizer) for i in range(len(self._buckets))]
        self._stamp, self._accumulators = 0, list[PairwiseSum]()

    def _bind_update(self, layout: Layout, index: int, optimizer: OptimizerStep) -> Update:
        """Return the call that updates this replica's share of a bucket. States are just copied."""
        bucket, share, sums = self._buckets[index], self._shares[index], self._sums[index]
        weights = self._weights[share]
        if bucket.is_state or not len(sums):
            return lambda: np.copyto(weights, sums)
        states = [allocate(sums.shape, "float32") for _ in range(optimizer.n_states)]
        runs: list[tuple[ParameterOptions, int]] = []
        for parameter in (p for p in reversed(layout.parameters) if p.name in bucket.names):
            first = layout.offsets[parameter.name] - share.start
            start, stop = max(first, 0), min(first + parameter.size, len(sums))
            for slot, state in enumerate(states if start < stop else (), 1):
                self.states.append(Fragment(parameter.name, slot, start - first, state[start:stop]))
            if start < stop and (not runs or runs[-1][0] != parameter.options):
                runs.append((parameter.options, start))
        ends = [start for _, start in runs[1:]] + [len(sums)]
        updates = [
            optimizer.bind(weights[a:b], sums[a:b], [state[a:b] for state in states], options)
            for (options, a), b in zip(runs, ends, strict=False)
        ]
        return lambda: [update() for update in updates]

    def begin(self, stamp: int) -> None:
        self._stamp = stamp
        self._accumulators = [PairwiseSum(self._grid.n_micro_batches) for _ in self._buckets]

    def add(self, micro_batch: int, fraction: float, index: int) -> None:
        """Take a bucket that a micro-batch has written. After the last one, send it to peers.

        `fraction` is the micro-batch's part of the batch, by which its states count.
        """
        bucket, accumulator = self._buckets[index], self._accumulators[index]
        values = self.targets[micro_batch][bucket.start : bucket.stop]
        if bucket.is_state:
            values *= fraction
        accumulator.add(range(micro_batch, micro_batch + 1), values)
        for rank, _, shares in self._peers if micro_batch == self._last_micro_batch else ():
            for subtree, sums in accumulator.sums.items():
                part = _slice_share(sums, bucket, shares[index])
                tag = tag_gradients(index, subtree.start)
                self._group.send(rank, self._stamp, part, tag, lend=True)

    def skip(self, micro_batch: int) -> None:
        """Count a micro-batch that has no rows in this step."""
        self.targets[micro_batch].fill(0)
        for index in range(len(self._buckets)):
            self.add(micro_batch, 0.0, index)

    def collect(self, index: int) -> None:
        """Complete the sums of this replica's share of a bucket."""
        bucket, stamp, share = self._buckets[index], self._stamp, self._shares[index]
        owner = PairwiseSum(self._grid.n_micro_batches)
        for subtree, sums in self._accumulators[index].sums.items():
            owner.add(subtree, _slice_share(sums, bucket, share))
        for rank, subtrees, _ in self._peers:
            for subtree in subtrees:
                tag = tag_gradients(index, subtree.start)
                owner.add(subtree, self._group.receive(rank, stamp, tag))
        total = owner.flush()
        if not np.may_share_memory(total, self._sums[index]):
            np.copyto(self._sums[index], total)

    def measure(self, index: int) -> Ints:
        """Return the sum of the squared gradients in this replica's share of a bucket."""
        return sum_squares(self._sums[index][: 0 if self._buckets[index].is_state else None], BLOCK)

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


def _slice_share(sums: Array, bucket: Bucket, share: slice) -> Array:
    return sums[share.start - bucket.start : share.stop - bucket.start]
