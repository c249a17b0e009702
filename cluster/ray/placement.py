"""Where workers go, and which CPUs they claim: on a private Ray, a joined one, or in a group."""

from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from ...core.errors import ClusterError
from .connection import CONNECTION, WORKER_RESOURCE
from .nodes import has_autoscaler, list_usable_nodes

_NODE_LABEL = "ray.io/node-id"


class Placement:
    """Spreads the workers over the nodes of a joined Ray, where each claims its CPUs."""

    #: What has the CPUs, for messages.
    name = "the cluster"
    #: Whether workers claim the CPUs of nodes, and not those of a group or none.
    _claims_nodes = True

    def __init__(self, n_workers: int, threads: int) -> None:
        self._n_workers, self._threads = n_workers, threads

    def list_cpus(self) -> list[float]:
        """Return the CPUs of each place that is alive. A worker must fit into one."""
        return list(list_usable_nodes().values())

    def can_grow(self) -> bool:
        """Whether more places come when workers wait for them."""
        return self._claims_nodes and has_autoscaler()

    def count_capacity(self) -> int:
        """Return how many workers those places could hold."""
        return int(sum(cpus // self._threads for cpus in self.list_cpus()))

    def count_free_cpus(self) -> int:
        return int(ray.available_resources().get("CPU", 0))

    def count_gpus(self, resources: dict[str, float]) -> int:
        """Return how many GPUs among Ray's resources, all or the free ones, workers can claim."""
        return int(resources.get("GPU", 0))

    def make_options(self, slot: int, avoided_nodes: set[str]) -> dict[str, Any]:
        """Return Ray's options for the actor of a slot, on any node but these."""
        options: dict[str, Any] = {"num_cpus": self._threads, "scheduling_strategy": "SPREAD"}
        if avoided_nodes:
            options["label_selector"] = {_NODE_LABEL: f"!in({','.join(sorted(avoided_nodes))})"}
        return options

    def make_spare_options(self, node: str, claims_cpus: bool) -> dict[str, Any]:
        beside = NodeAffinitySchedulingStrategy(node, soft=False)
        n_cpus = self._threads * (claims_cpus and self._claims_nodes)
        return {"num_cpus": n_cpus, "scheduling_strategy": beside}


class _PrivatePlacement(Placement):
    """The workers of a private Ray share the cores, and leave its CPUs to the user's tasks."""

    _claims_nodes = False

    def count_capacity(self) -> int:
        return self._n_workers

    def count_free_cpus(self) -> int:
        return self._n_workers * self._threads

    def make_options(self, slot: int, avoided_nodes: set[str]) -> dict[str, Any]:
        return {"num_cpus": 0, "resources": {WORKER_RESOURCE: 1}}


class _GroupPlacement(Placement):
    """Keeps the workers in the placement group of this process, such as a trial of Ray Tune.

    Those for which it has no free CPUs use the ones that this process holds, since a driver mostly
    waits.
    """

    name, _claims_nodes = "this process's placement group", False

    def __init__(self, n_workers: int, threads: int, group: Any) -> None:
        super().__init__(n_workers, threads)
        self._group = group
        self._free = [bundle.get("CPU", 0) for bundle in group.bundle_specs]
        self._held = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
        self._own_bundle = next((i for i, cpus in enumerate(self._free) if cpus >= self._held), 0)
        self._free[self._own_bundle] -= self._held

    def list_cpus(self) -> list[float]:
        return [bundle.get("CPU", 0) for bundle in self._group.bundle_specs]

    def count_free_cpus(self) -> int:
        free = ray.available_resources().get(f"CPU_group_{self._group.id.hex()}", 0)
        return int(free + self._held)

    def count_gpus(self, resources: dict[str, float]) -> int:
        return int(resources.get(f"GPU_group_{self._group.id.hex()}", 0))

    def make_options(self, slot: int, avoided_nodes: set[str]) -> dict[str, Any]:
        claims = slot < sum(cpus // self._threads for cpus in self._free)
        strategy = PlacementGroupSchedulingStrategy(self._group, -1 if claims else self._own_bundle)
        return {"num_cpus": self._threads * claims, "scheduling_strategy": strategy}


def choose_placement(n_workers: int, threads: int) -> Placement:
    """Return how to place the workers. Raises `ClusterError` if they cannot all fit."""
    placement = (_PrivatePlacement if CONNECTION.is_private else Placement)(n_workers, threads)
    if group := ray.util.get_current_placement_group():
        inside = _GroupPlacement(n_workers, threads, group)
        is_confined = ray.get_runtime_context().should_capture_child_tasks_in_placement_group
        if is_confined or inside.count_capacity() >= n_workers:
            placement = inside
    if placement.count_capacity() < n_workers and not placement.can_grow():
        cpus = placement.list_cpus()
        raise ClusterError(
            f"{describe_need(n_workers, threads)}, but {placement.name} has {sum(cpus):g} (at most "
            f"{max(cpus, default=0):g} in one place); ask for fewer workers or threads"
        )
    return placement


def describe_need(n_workers: int, threads: int) -> str:
    return f"{n_workers} worker(s) of {threads} thread(s) need {n_workers * threads} CPUs"
