"""A cluster as the host of a bound graph's parts."""

import contextlib
import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ..actors.job import Job
from ..actors.worker import Worker
from ..core.errors import ClusterError
from ..graph.partition.hosting import Arrays, Runner
from ..graph.runtime.lowered import LoweredGraph
from .worker_group import WorkerGroup


class ClusterHost:
    """A `Host` that puts part `r` on rank `r`. Each pass is a short job, with links of its own."""

    def __init__(self, find_workers: Callable[[], WorkerGroup]) -> None:
        self._find_workers = find_workers

    def load(self, parts: Mapping[int, LoweredGraph]) -> Runner:
        workers, key, ranks = self._find_workers(), secrets.token_hex(8), list(parts)
        workers.actors.call(
            Worker.host_graph_part, {rank: (key, part) for rank, part in parts.items()}
        )
        addresses = workers.addresses

        def run(
            is_backward: bool, inputs: Mapping[int, Arrays], _accumulators: Any
        ) -> list[Arrays]:
            if workers.addresses != addresses:
                raise ClusterError("the workers have changed since the graph was bound; bind again")
            with self._find_workers().job() as job:
                calls = {rank: (key, is_backward, inputs.get(rank)) for rank in range(len(job))}
                return job.call(Job.run_graph_part, calls)

        weakref.finalize(run, _unload, workers, key, ranks).atexit = False
        return run


def _unload(workers: WorkerGroup, key: str, ranks: list[int]) -> None:
    with contextlib.suppress(ClusterError):
        workers.actors.post(Worker.host_graph_part, dict.fromkeys(ranks, (key, None)))
