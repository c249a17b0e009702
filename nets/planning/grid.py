"""Who does what: how rows fall into lanes and steps, and workers into replicas and stages."""

from dataclasses import dataclass
from typing import Self

#: The default batch leaves an epoch at least this many steps, within these sizes.
_STEPS_PER_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH = 128, 32, 4096
#: A lane costs a pass over the weights and their gradients, which its rows must outweigh.
_LEAST_LANE_ROWS, _MOST_LANE_ROWS, _USUAL_LANES = 128, 512, 4


@dataclass(frozen=True)
class Batching:
    """An epoch is the positions 0 to `n_rows`, of which each step takes the next `batch_size`.

    Position `p` is row `p // n_lanes` of lane `p % n_lanes`, in that epoch's order of the lane.
    """

    n_rows: int
    batch_size: int
    n_lanes: int

    @classmethod
    def choose(
        cls, n_rows: int, batch_size: int | None, micro_batches: int | None, lane_rows: int = 1
    ) -> Self:
        """The defaults follow the table's size, never the workers, and give each lane its rows."""
        if batch_size is None:
            fitting = 1 << max(n_rows // _STEPS_PER_EPOCH, 1).bit_length() - 1
            least = max(_SMALLEST_BATCH, (micro_batches or 1) * lane_rows)
            batch_size = max(min(fitting, _LARGEST_BATCH), least)
        batch_size = min(batch_size, n_rows)
        usual = min(batch_size // _LEAST_LANE_ROWS, _USUAL_LANES)
        n_lanes = micro_batches or max(1, usual, batch_size // _MOST_LANE_ROWS)
        return cls(n_rows, batch_size, min(n_lanes, batch_size))

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.n_rows // self.batch_size)

    def count_before(self, lane: int, position: int) -> int:
        """Return how many of a lane's rows come before a position."""
        return (min(position, self.n_rows) - lane + self.n_lanes - 1) // self.n_lanes

    def find_rows(self, lane: int, step: int) -> slice:
        """Return a lane's part of a step, counted within the epoch."""
        start = step * self.batch_size
        return slice(*(self.count_before(lane, p) for p in (start, start + self.batch_size)))

    def count_batch(self, step: int) -> int:
        return min(self.batch_size, self.n_rows - step * self.batch_size)

    def list_sizes(self) -> list[int]:
        """Return the sizes that a micro-batch can have, other than 0, the largest first."""
        batches = self.batch_size, self.count_batch(self.steps_per_epoch - 1)
        sizes = {n for rows in batches for n in (rows // self.n_lanes, -(-rows // self.n_lanes))}
        return sorted(sizes - {0}, reverse=True)


@dataclass(frozen=True)
class Grid:
    """Rank `r` is stage `r % n_stages` of replica `r // n_stages`. Ranks beyond the grid idle."""

    n_replicas: int
    n_stages: int
    n_lanes: int

    @classmethod
    def choose(cls, n_workers: int, stages: int, n_lanes: int) -> Self:
        n_stages = min(stages, n_workers)
        return cls(min(n_workers // n_stages, n_lanes), n_stages, n_lanes)

    @property
    def size(self) -> int:
        return self.n_replicas * self.n_stages

    def find_lanes(self, replica: int) -> range:
        return share(self.n_lanes, replica, self.n_replicas)

    def list_copies(self, stage: int) -> range:
        """Return the ranks of one stage, in the order of their replicas."""
        return range(stage, self.size, self.n_stages)


def share(count: int, index: int, n_shares: int) -> range:
    return range(count * index // n_shares, count * (index + 1) // n_shares)
