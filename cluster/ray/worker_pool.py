"""Workers as Ray actors: placing them, and replacing those that are lost."""

import contextlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private import worker as ray_worker
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...accumulators.sharded import Coordinator, Owner
from ...actors.mesh import WorkerAddress
from ...actors.ray_adapter import RayActorGroup, start_actor
from ...actors.worker import Worker
from ...core.errors import ClusterError
from ...core.remote import ActorGroup
from ..worker_group import WorkerPool
from .placement import choose_placement, describe_need

_START_DEADLINE_S = 180.0
_POLL_S = 0.05
#: Calls that one worker serves at once: a job's step, the end of that job, and accumulator adds.
_MAX_CONCURRENCY = 8


@dataclass
class _Slot:
    """One position in the pool: a worker, or the actors that are starting to replace it."""

    index: int
    actor: Any = None
    address: WorkerAddress | None = None
    #: Actors that may fill the slot, by their answer to `get_address`. The first to answer does.
    candidates: dict[Any, Any] = field(default_factory=dict)
    #: Nodes that the other workers could not reach.
    avoided_nodes: set[str] = field(default_factory=set)


class _RayLogFilter:
    """Keeps Ray's notices of dead workers and nodes off standard output, which is for results.

    While a pool is open, such notices go to standard error. Those of our own workers are dropped,
    since the job tells of them in its own words.
    """

    def __init__(self) -> None:
        self._print = ray_worker.print_to_stdstream
        #: The pids that each open `RayWorkerPool` has had.
        self._pids: dict[object, set[int]] = {}

    def divert(self, pool: object, pids: set[int]) -> None:
        self._pids[pool] = pids
        vars(ray_worker)["print_to_stdstream"] = self._relay

    def restore(self, pool: object) -> None:
        self._pids.pop(pool, None)
        if not self._pids:
            ray_worker.print_to_stdstream = self._print

    def _relay(self, data: dict[str, Any], ignore_prefix: bool) -> None:
        if data.get("pid") == "raylet":
            match = re.search(r"Worker PID: (\d+)", "".join(data["lines"]))
            if match and any(int(match[1]) in pids for pids in list(self._pids.values())):
                return
            data = data | {"is_err": True}
        self._print(data, ignore_prefix)


_LOG_FILTER = _RayLogFilter()


class RayWorkerPool(WorkerPool):
    """The `WorkerPool` on Ray. An empty slot has a pending actor, which an autoscaler sees."""

    def __init__(
        self, devices: Sequence[str], min_workers: int, threads: int, timeout_s: float
    ) -> None:
        """`devices` has "cpu" or "cuda" for each worker."""
        n_workers, self._devices, self.has_gpus = len(devices), devices, "cuda" in devices
        self._min_workers, self._threads, self._timeout_s = min_workers, threads, timeout_s
        self._placement = choose_placement(n_workers, threads)
        self._slots = [_Slot(index) for index in range(n_workers)]
        self._ranks: list[_Slot] = []
        self._names: list[str] = []
        self._coordinators: list[Any] = []
        self._pids: set[int] = set()
        self._is_closed = False
        _LOG_FILTER.divert(self, self._pids)

    def fill(self) -> None:
        """Start all the workers."""
        n_workers, threads = len(self._slots), self._threads
        n_free = self._placement.count_free_cpus()
        if self.has_gpus:
            self._wait_for_gpus(self._devices.count("cuda"))
        for slot in self._slots:
            self._request_worker(slot, slot.avoided_nodes)
        if not self._wait(self._is_full, self._timeout_s) and n_free < n_workers * threads:
            raise ClusterError(
                f"{describe_need(n_workers, threads)}, but only {n_free} were free in "
                f"{self._placement.name} for {self._timeout_s:g} s"
            )
        if not self._wait(self._is_full, _START_DEADLINE_S):
            raise ClusterError(f"the workers did not start within {_START_DEADLINE_S:g} s")

    def _wait_for_gpus(self, n_gpus: int) -> None:
        count, place = self._placement.count_gpus, self._placement.name
        need = f'{n_gpus} worker(s) with device="cuda" need {n_gpus} GPU(s)'
        if (total := count(ray.cluster_resources())) < n_gpus:
            raise ClusterError(
                f"{need}, but {place} has {total}; ask for fewer, or list each worker's device"
            )
        if not self._wait(lambda: count(ray.available_resources()) >= n_gpus, self._timeout_s):
            n_free = count(ray.available_resources())
            raise ClusterError(
                f"{need}, but only {n_free} were free in {place} for {self._timeout_s:g} s"
            )

    def assign_ranks(self) -> tuple[RayActorGroup[Worker], Sequence[WorkerAddress]]:
        self._poll()
        self._ranks = [slot for slot in self._slots if slot.actor is not None]
        addresses = [slot.address for slot in self._ranks if slot.address]
        self._pids.update(address.pid for address in addresses)
        self._names = [f"worker {rank} {_describe(at)}" for rank, at in enumerate(addresses)]
        actors = [slot.actor for slot in self._ranks]
        return RayActorGroup(actors, self._names, self._timeout_s), addresses

    def has_replacement(self) -> bool:
        return self._poll() > len(self._ranks)

    def find_lost(self, known: Sequence[int]) -> Mapping[int, str]:
        self._check_open()
        answers = {
            rank: slot.actor.get_address.options(concurrency_group="heartbeat").remote()
            for rank, slot in enumerate(self._ranks)
            if rank not in known and slot.actor is not None
        }
        lost, deadline = {}, time.monotonic() + self._timeout_s
        for rank, answer in answers.items():
            try:
                ray.get(answer, timeout=max(_POLL_S, deadline - time.monotonic()))
            except RayError as error:
                how = "does not answer" if isinstance(error, GetTimeoutError) else "died"
                lost[rank] = f"{self._names[rank]} {how}"
        return lost

    def remove(self, rank: int, *, avoid_node: bool = False) -> None:
        """Kill a worker, and ask for a replacement, on other nodes too.

        Ray takes a minute to see that a node is cut off, and would place it there again.
        """
        self._check_open()
        slot = self._ranks[rank]
        if slot.address is None:
            return
        node = slot.address.node
        _kill([slot.actor])
        slot.actor = slot.address = None
        has_other_nodes = any(n["Alive"] and n["NodeID"] != node for n in ray.nodes())
        if avoid_node and has_other_nodes:
            slot.avoided_nodes.add(node)
        elif has_other_nodes:
            self._request_worker(slot, slot.avoided_nodes | {node})
        self._request_worker(slot, slot.avoided_nodes)

    def wait_for_replacements(self) -> None:
        self._wait(
            lambda: self._poll() >= min(len(self._slots), self._placement.count_capacity()),
            self._timeout_s,
        )
        if not self._wait(lambda: self._poll() >= self._min_workers, _START_DEADLINE_S):
            raise ClusterError(
                f"only {self._poll()} worker(s) are left, min_workers is {self._min_workers}, and "
                f"there has been no room for more in {_START_DEADLINE_S:g} s"
            )

    def start_coordinator(self, owners: ActorGroup[Owner]) -> RayActorGroup[Coordinator]:
        """Start the accumulators' coordinator on the first worker's node, which it needs."""
        _kill(self._coordinators)
        first = self._ranks[0].address
        assert first is not None
        beside = NodeAffinitySchedulingStrategy(first.node, soft=False)
        options = {"num_cpus": 0, "scheduling_strategy": beside}
        self._coordinators = [start_actor(options, 1, Coordinator, owners)]
        try:
            address = ray.get(self._coordinators[0].get_address.remote(), timeout=_START_DEADLINE_S)
        except RayError as error:
            raise ClusterError(f"the accumulators' coordinator could not start: {error}") from error
        name = f"the accumulators' coordinator {_describe(address)}"
        return RayActorGroup(self._coordinators, [name], self._timeout_s)

    def close(self) -> None:
        self._is_closed = True
        _LOG_FILTER.restore(self)
        if ray.is_initialized():
            for slot in self._slots:
                _kill([slot.actor, *slot.candidates.values()])
            _kill(self._coordinators)

    def _request_worker(self, slot: _Slot, avoided_nodes: set[str]) -> None:
        """Start a candidate for a slot, on any node but these."""
        options = self._placement.make_options(slot.index, avoided_nodes)
        options["max_concurrency"] = _MAX_CONCURRENCY
        if (device := self._devices[slot.index]) == "cuda":
            options["num_gpus"] = 1
        actor = start_actor(options, self._threads, Worker, self._threads, True, None, device)
        slot.candidates[actor.get_address.remote()] = actor

    def _poll(self) -> int:
        """Fill slots with the candidates that have answered, and return the number of workers."""
        self._check_open()
        for slot in self._slots:
            for answer in ray.wait(list(slot.candidates), timeout=0)[0] if slot.candidates else ():
                actor = slot.candidates.pop(answer)
                try:
                    slot.actor, slot.address = actor, ray.get(answer, timeout=self._timeout_s)
                except RayError as error:
                    if not self._ranks:
                        raise ClusterError(
                            "a worker could not start; is the same Stampflow installed on every "
                            f"node? Ray says: {error}"
                        ) from error
                    self._request_worker(slot, slot.avoided_nodes)
                else:
                    _kill(list(slot.candidates.values()))
                    slot.candidates.clear()
        return sum(slot.actor is not None for slot in self._slots)

    def _is_full(self) -> bool:
        return self._poll() == len(self._slots)

    def _wait(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not (is_met := condition()) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return is_met

    def _check_open(self) -> None:
        if self._is_closed or not ray.is_initialized():
            raise ClusterError("the cluster has been closed")


def _describe(address: WorkerAddress) -> str:
    return f"(pid {address.pid} on {address.host})"


def _kill(actors: Sequence[Any]) -> None:
    for actor in filter(None, actors):
        with contextlib.suppress(RayError):
            ray.kill(actor)
