"""Placing actors on Ray."""

import contextlib
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..accumulators.sharded import Coordinator
from ..actors.mesh import Place
from ..actors.ray_adapter import RayCallees, start_host
from ..actors.worker import Worker
from ..core.errors import ClusterError
from .ray_adapter import CONNECTION, SEAT

_START_DEADLINE_S = 180.0
#: Calls that one worker serves at once: a job's step, the end of that job, and accumulator adds.
_WORKER_CALLS = 8


def free_cpus() -> int:
    return int(ray.available_resources().get("CPU", 0))


class Placement:
    """One actor for each worker, in a placement group, and later one for the coordinator."""

    def __init__(self, n_workers: int, threads: int, timeout_s: float) -> None:
        self._n_workers, self._threads, self._timeout_s = n_workers, threads, timeout_s
        self._group: Any = None
        self._actors: list[Any] = []

    def start_workers(self) -> tuple[RayCallees, list[Place]]:
        is_private = CONNECTION.is_private
        claim = {"resources": {SEAT: 1}} if is_private else {}
        if not is_private:
            self._check_capacity()
        bundle = {SEAT: 1.0} if is_private else {"CPU": float(self._threads)}
        self._group = placement_group([bundle] * self._n_workers, strategy="SPREAD")
        if not self._group.wait(self._timeout_s):
            raise ClusterError(
                f"{self._describe_need()}, but only {free_cpus()} were free in the cluster for "
                f"{self._timeout_s:g} s"
            )
        options = {**claim, "num_cpus": bundle.get("CPU", 0), "max_concurrency": _WORKER_CALLS}
        actors = [
            self._start(rank, options, self._threads, Worker, rank, self._threads)
            for rank in range(self._n_workers)
        ]
        places = _locate(actors)
        names = [f"worker {rank} (pid {at.pid} on {at.host})" for rank, at in enumerate(places)]
        return RayCallees(actors, names, self._timeout_s), places

    def start_coordinator(self, owners: RayCallees) -> RayCallees:
        actor = self._start(0, {"num_cpus": 0}, 1, Coordinator, owners)
        (place,) = _locate([actor])
        name = f"the accumulators' coordinator (pid {place.pid} on {place.host})"
        return RayCallees([actor], [name], self._timeout_s)

    def close(self) -> None:
        if ray.is_initialized():
            with contextlib.suppress(RayError):
                for actor in self._actors:
                    ray.kill(actor)
                if self._group is not None:
                    remove_placement_group(self._group)

    def _start(self, bundle: int, options: dict[str, Any], *hosted: Any) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
        self._actors.append(start_host({**options, "scheduling_strategy": strategy}, *hosted))
        return self._actors[-1]

    def _check_capacity(self) -> None:
        nodes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
        if sum(cpus // self._threads for cpus in nodes) < self._n_workers:
            raise ClusterError(
                f"{self._describe_need()}, but the cluster has {sum(nodes):g} (at most "
                f"{max(nodes):g} on one node); ask for fewer workers or threads"
            )

    def _describe_need(self) -> str:
        workers, threads = self._n_workers, self._threads
        return f"{workers} worker(s) of {threads} thread(s) need {workers * threads} CPUs"


def _locate(actors: list[Any]) -> list[Place]:
    try:
        return ray.get([actor.locate.remote() for actor in actors], timeout=_START_DEADLINE_S)
    except GetTimeoutError:
        raise ClusterError(f"the workers did not start within {_START_DEADLINE_S:g} s") from None
    except RayError as error:
        raise ClusterError(
            f"a worker could not start; is Stampflow installed on every node? Ray says: {error}"
        ) from error
