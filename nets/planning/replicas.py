"""Choosing how many replicas make a network's step fastest. Their number changes no result."""

from typing import NamedTuple

from ...tables.shards.shard import ShardCache
from .plan import Plan
from .plan_summary import list_work

#: What one thread does in a second, in the unit of `estimate_work`.
_WORK_PER_S = 4e9
#: What a step's waits cost on one host, and its messages to each peer.
_WAITING_S, _PEER_S = 3e-4, 1.5e-4
#: The share of the sending that the backward pass does not hide.
_EXPOSED = 0.75


class Speeds(NamedTuple):
    """The seconds to send a byte between hosts, to exchange a message, and for a unit of work."""

    byte_s: float
    exchange_s: float
    work_s: float


def measure_speeds(data: ShardCache) -> Speeds:
    exchange_s, byte_s = data.time_links() if data.time_links else (0.0, 0.0)
    return Speeds(byte_s, exchange_s, 1 / (_WORK_PER_S * data.pool.threads))


def count_paying_replicas(plan: Plan, speeds: Speeds, worker_limit: int) -> int:
    """Return the replicas that a step is fastest on, or all if the rows need their memory."""
    grid, row_bytes = plan.grid, sum(kind.nbytes for kind in plan.stage_inputs[0].values())
    if 8 * row_bytes * plan.batching.n_rows > worker_limit:
        return grid.n_replicas
    micro_batch_s = max(list_work(plan)) * speeds.work_s
    n_bytes = 4 * max(stage.layout.size for stage in plan.stages.values())

    def estimate_step_s(n_replicas: int) -> float:
        waiting_s = (_WAITING_S + 2 * speeds.exchange_s) * (n_replicas > 1)
        sending_s = _EXPOSED * 2 * (1 - 1 / n_replicas) * n_bytes * speeds.byte_s
        computing_s = micro_batch_s * -(-grid.n_micro_batches // n_replicas)
        return computing_s + waiting_s + sending_s + _PEER_S * (n_replicas - 1)

    return min(range(1, grid.n_replicas + 1), key=estimate_step_s)
