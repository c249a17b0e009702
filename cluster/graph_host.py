"""A cluster as the host of a bound graph's parts."""

import contextlib
import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ..core.errors import ClusterError
from ..graph.partition.hosting import Arrays, Runner
from ..graph.runtime.lowered import Lowered
from .worker_group import WorkerGroup


class ClusterHost:
    """A `Host` whose places are the ranks. Each pass is a short job, with links of its own."""

    def __init__(self, find_crew: Callable[[], WorkerGroup]) -> None:
        self._find_crew = find_crew

    def load(self, parts: Mapping[int, Lowered]) -> Runner:
        crew, key, ranks = self._find_crew(), secrets.token_hex(8), list(parts)
        crew.workers.call("host_part", {rank: (key, part) for rank, part in parts.items()})

        places = crew.places

        def run(is_backward: bool, given: Mapping[int, Arrays], _accumulators: Any) -> list[Arrays]:
            if crew.places != places:
                raise ClusterError("the workers have changed since the graph was bound; bind again")
            with self._find_crew().job() as job:
                calls = [(key, is_backward, given.get(rank)) for rank in range(job.size)]
                return job.each("run_part", calls)

        weakref.finalize(run, _unload, crew, key, ranks).atexit = False
        return run


def _unload(crew: WorkerGroup, key: str, ranks: list[int]) -> None:
    with contextlib.suppress(ClusterError):
        crew.workers.post("host_part", dict.fromkeys(ranks, (key, None)))
