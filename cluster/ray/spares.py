"""A spare worker on each node, started ahead, so that a job need not wait for a replacement.

A spare claims no CPUs at first. When it takes a lost worker's place, the next spare claims the CPUs
that that one had. So a node always claims those of its workers, whichever processes they are.
"""

from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from ...actors.mesh import WorkerAddress

#: A spare that does not answer as soon as this is on a node that has failed.
_ANSWER_S = 0.5


@dataclass(frozen=True)
class Spare:
    """A worker that has been started and has no rank yet."""

    actor: Any
    claims_cpus: bool

    def find_address(self) -> WorkerAddress | None:
        """Return where it runs, if it has started and still answers."""
        try:
            call = self.actor.get_address.options(concurrency_group="heartbeat")
            address: WorkerAddress = ray.get(call.remote(), timeout=_ANSWER_S)
        except RayError:
            return None
        return address
