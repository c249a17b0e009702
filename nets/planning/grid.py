"""How rows are divided into steps and micro-batches, and workers into replicas and stages."""

from dataclasses import dataclass
from typing import Self

from ...accumulators.pairwise import list_subtrees
from ..settings import NetworkSettings, TabularNet

#: The default batch leaves an epoch at least this many steps, within these sizes.
_STEPS_PER_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH = 128, 32, 4096
#: A `TabularNet` on a small table has about this many steps in an epoch.
_FEWEST_STEPS = 24
#: A micro-batch costs a pass over the weights and their gradients, which its rows must outweigh.
_LEAST_MICRO_ROWS, _MOST_MICRO_ROWS, _USUAL_MICRO_BATCHES = 128, 512, 4
_MOST_IMBALANCE = 1.125


@dataclass(frozen=True)
class Batching:
    """Which rows make each micro-batch of each step.

    The table is shuffled once into M fixed subsets, and subset `m` supplies micro-batch `m` of
    every step. An epoch is the positions 0 to `n_rows`, of which each step takes the next
    `batch_size`. Position `p` is row `p // M` of subset `p % M`, in that epoch's order.
    """

    n_rows: int
    batch_size: int
    n_micro_batches: int

    @classmethod
    def choose(
        cls, n_rows: int, settings: NetworkSettings, least_rows: int, positions: int = 1
    ) -> Self:
        """Fill in the sizes that the settings leave open, by the table and never by the workers.

        A default batch has at least `least_rows` for each micro-batch. A row that has many
        `positions`, such as tokens or pixels, counts as that many rows.
        """
        batch_size, micro_batches = settings.batch_size, settings.micro_batches
        if batch_size is None:
            fitting = 1 << max(n_rows // _STEPS_PER_EPOCH, 1).bit_length() - 1
            least = max(_SMALLEST_BATCH, (micro_batches or 1) * least_rows)
            if isinstance(settings, TabularNet):  # Its steps cost more, so it takes fewer.
                least = max(min(n_rows // _FEWEST_STEPS // 8 * 8, _LEAST_MICRO_ROWS), 8)
                least = max(least, micro_batches or 1)
            batch_size = max(min(fitting, _LARGEST_BATCH), least)
        batch_size = min(batch_size, n_rows)
        usual = min(batch_size * positions // _LEAST_MICRO_ROWS, _USUAL_MICRO_BATCHES)
        n_micro_batches = micro_batches or max(1, usual, batch_size // _MOST_MICRO_ROWS)
        return cls(n_rows, batch_size, min(n_micro_batches, batch_size))

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.n_rows // self.batch_size)

    def list_subset_starts(self) -> list[int]:
        """Return where each micro-batch's subset starts if they lie end to end, then the end."""
        size, n_longer = divmod(self.n_rows, self.n_micro_batches)
        return [i * size + min(i, n_longer) for i in range(self.n_micro_batches + 1)]

    def find_rows(self, micro_batch: int, step: int) -> slice:
        """Return the part of a micro-batch's subset that a step of an epoch takes."""
        n, start = self.n_micro_batches, step * self.batch_size
        stop = start + self.count_batch_rows(step)
        return slice((start - micro_batch + n - 1) // n, (stop - micro_batch + n - 1) // n)

    def count_batch_rows(self, step: int) -> int:
        return min(self.batch_size, self.n_rows - step * self.batch_size)

    def list_sizes(self) -> list[int]:
        """Return the sizes that a micro-batch can have, other than 0, the largest first."""
        n, last_size = self.n_micro_batches, self.count_batch_rows(self.steps_per_epoch - 1)
        sizes = {self.batch_size // n, -(-self.batch_size // n), last_size // n, -(-last_size // n)}
        return sorted(sizes - {0}, reverse=True)


@dataclass(frozen=True)
class Grid:
    """The workers as replicas of a pipeline of stages.

    Rank `r` is stage `r % n_stages` of replica `r // n_stages`. Ranks beyond the grid idle.
    """

    n_replicas: int
    n_stages: int
    n_micro_batches: int

    @classmethod
    def choose(cls, n_workers: int, stages: int, n_micro_batches: int) -> Self:
        n_stages = min(stages, n_workers)
        return cls(min(n_workers // n_stages, n_micro_batches), n_stages, n_micro_batches)

    @property
    def size(self) -> int:
        return self.n_replicas * self.n_stages

    def find_micro_batches(self, replica: int) -> range:
        """Return the micro-batches of each step that a replica computes."""
        grain = self._find_grain()
        run = split_evenly(-(-self.n_micro_batches // grain), replica, self.n_replicas)
        return range(*(min(at * grain, self.n_micro_batches) for at in (run.start, run.stop)))

    def _find_grain(self) -> int:
        """Return how many micro-batches are dealt together, as a whole subtree.

        A replica sends a sum for each subtree, so larger ones are worth a little imbalance.
        """
        count, n_replicas, grain = self.n_micro_batches, self.n_replicas, 1
        most = _MOST_IMBALANCE * -(-count // n_replicas)
        while (n_runs := -(-count // (2 * grain))) >= max(n_replicas, 2):
            if 2 * grain * -(-n_runs // n_replicas) > most:
                break
            grain *= 2
        return grain

    def list_subtrees(self, replica: int) -> list[range]:
        """Return the runs of micro-batches whose gradients a replica can sum by itself."""
        return list_subtrees(self.find_micro_batches(replica), self.n_micro_batches)

    def count_waiting_sums(self, replica: int) -> dict[int, int]:
        """Return how many partial sums a replica holds as it comes to each of its micro-batches."""
        run = self.find_micro_batches(replica)
        return {i: len(list_subtrees(range(run.start, i), self.n_micro_batches)) for i in run}

    def list_stage_ranks(self, stage: int) -> range:
        """Return the ranks of one stage, in the order of their replicas."""
        return range(stage, self.size, self.n_stages)


def split_evenly(count: int, index: int, n_parts: int) -> range:
    """Return one of `n_parts` runs of about equal length that make up `range(count)`."""
    return range(count * index // n_parts, count * (index + 1) // n_parts)
