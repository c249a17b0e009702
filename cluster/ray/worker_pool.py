"""Workers as Ray actors: placing them, and replacing those that are lost."""

import contextlib
import secrets
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...accumulators.sharded import Coordinator, Owner
from ...actors.mesh import WorkerAddress
from ...actors.ray_adapter import RayActorGroup, start_actor
from ...actors.worker import Worker
from ...core.errors import ClusterError
from ...core.remote import ActorGroup
from ...core.steps import Commit
from ..worker_group import WorkerPool
from .log_filter import LOG_FILTER
from .metrics import JobMetrics
from .nodes import list_draining_nodes, list_usable_nodes
from .placement import choose_placement, describe_need
from .spares import Spare

_START_DEADLINE_S = 180.0
#: How often a first worker may die as it starts, as it does if an autoscaler takes its node back.
_MAX_STARTS = 5
_POLL_S, _PROGRESS_S = 0.05, 15.0
#: How often Ray is asked which nodes are draining.
_NOTICE_S = 0.5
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
    #: Whether its actor claims CPUs. One that was a spare may not.
    claims_cpus: bool = True
    n_failed_starts: int = 0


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
        self._spares: dict[str, Spare] = {}
        self._metrics, self._asked_at = JobMetrics(secrets.token_hex(4)), 0.0
        self._pids: set[int] = set()
        self._is_closed = False
        LOG_FILTER.divert(self, self._pids)

    def fill(self, deadline_s: float) -> None:
        """Start all the workers, or if an autoscaler must first add nodes, the fewest that do."""
        n_workers, threads = len(self._slots), self._threads
        n_free = self._placement.count_free_cpus()
        n_gpus = self._devices.count("cuda")
        lacks_gpus = n_gpus and self._placement.count_gpus(ray.available_resources()) < n_gpus
        must_grow = (n_free < n_workers * threads or lacks_gpus) and self._placement.can_grow()
        if n_gpus and not must_grow:
            self._wait_for_gpus(n_gpus)
        for slot in self._slots:
            self._request_worker(slot, slot.avoided_nodes)
        if must_grow:
            self._wait_for_autoscaler(deadline_s)
            return
        if not self._wait(self._is_full, self._timeout_s) and n_free < n_workers * threads:
            raise ClusterError(
                f"{describe_need(n_workers, threads)}, but only {n_free} were free in "
                f"{self._placement.name} for {self._timeout_s:g} s"
            )
        if not self._wait(self._is_full, deadline_s):
            raise ClusterError(f"the workers did not start within {deadline_s:g} s")

    def _wait_for_autoscaler(self, deadline_s: float) -> None:
        began, n_workers = time.monotonic(), len(self._slots)
        while (n_started := self._poll()) < self._min_workers:
            if (waited_s := time.monotonic() - began) >= deadline_s:
                raise ClusterError(
                    f"{describe_need(n_workers, self._threads)}, and in {deadline_s:g} s the "
                    f"autoscaler has made room for {n_started}, where min_workers is "
                    f"{self._min_workers}; see `ray status`, or raise start_timeout_s"
                )
            progress = f"{n_started} of {n_workers} worker(s) after {waited_s:.0f} s"
            print(f"Waiting for the autoscaler: {progress}.", file=sys.stderr, flush=True)
            self._wait(
                lambda: self._poll() >= self._min_workers, min(_PROGRESS_S, deadline_s - waited_s)
            )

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

    def is_draining(self) -> bool:
        if time.monotonic() < self._asked_at + _NOTICE_S:
            return False
        self._asked_at = time.monotonic()
        return bool(self.find_leaving())

    def find_leaving(self) -> Mapping[int, str]:
        draining = list_draining_nodes()
        return {
            rank: f"the node of {self._names[rank]} is being drained"
            for rank, slot in enumerate(self._ranks)
            if slot.address and slot.address.node in draining
        }

    def record(self, commits: Sequence[Commit], start: int, n_steps: int) -> None:
        addresses = [slot.address for slot in self._ranks if slot.address]
        self._metrics.record(commits, addresses, start, n_steps)

    def start_spares(self) -> None:
        slots = [(slot.address.node, slot) for slot in self._ranks if slot.address]
        for node, slot in slots:
            if node not in self._spares and self._devices[slot.index] == "cpu":
                claims = any(at == node and not other.claims_cpus for at, other in slots)
                actor = self._start_worker(self._placement.make_spare_options(node, claims))
                loaded = slot.actor.call.remote(Worker.list_modules.__name__, ())
                actor.call_with.remote(Worker.warm_up.__name__, loaded)
                self._spares[node] = Spare(actor, claims)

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
        """Kill a worker. Take its node's spare, or else ask for a replacement, on other nodes too.

        Ray takes a minute to see that a node is cut off, and would place it there again.
        """
        self._check_open()
        slot = self._ranks[rank]
        if slot.address is None:
            return
        node = slot.address.node
        _kill([slot.actor])
        slot.actor = slot.address = None
        if spare := self._spares.pop(node, None):
            can_serve = not avoid_node and self._devices[slot.index] == "cpu"
            if can_serve and (address := spare.find_address()):
                slot.actor, slot.address, slot.claims_cpus = spare.actor, address, spare.claims_cpus
                return
            _kill([spare.actor])
        slot.claims_cpus, has_other_nodes = True, bool(list_usable_nodes().keys() - {node})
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
        LOG_FILTER.restore(self)
        if ray.is_initialized():
            for slot in self._slots:
                _kill([slot.actor, *slot.candidates.values()])
            _kill([*self._coordinators, *(spare.actor for spare in self._spares.values())])

    def _request_worker(self, slot: _Slot, avoided_nodes: set[str]) -> None:
        """Start a candidate for a slot, on any node but these."""
        options = self._placement.make_options(slot.index, avoided_nodes)
        actor = self._start_worker(options, self._devices[slot.index])
        slot.candidates[actor.get_address.remote()] = actor

    def _start_worker(self, options: dict[str, Any], device: str = "cpu") -> Any:
        options = options | {"max_concurrency": _MAX_CONCURRENCY}
        if device == "cuda":
            options["num_gpus"] = 1
        return start_actor(options, self._threads, Worker, self._threads, True, None, device)

    def _poll(self) -> int:
        """Fill slots with the candidates that have answered, and return the number of workers."""
        self._check_open()
        for slot in self._slots:
            for answer in ray.wait(list(slot.candidates), timeout=0)[0] if slot.candidates else ():
                actor = slot.candidates.pop(answer)
                try:
                    slot.actor, slot.address = actor, ray.get(answer, timeout=self._timeout_s)
                except RayError as error:
                    slot.n_failed_starts += 1
                    is_lost = isinstance(error, RayActorError) and not error.actor_init_failed
                    if not self._ranks and not (is_lost and slot.n_failed_starts < _MAX_STARTS):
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
