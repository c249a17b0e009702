"""One rank's part in one job. The driver calls these methods, in the order in which they stand."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..accumulators.exchange import Exchange
from ..accumulators.registry import AccumulatorRegistry
from ..core.schedule import Commit, Learner, Window
from ..core.stamps import first_stamp
from ..core.tensors import Parcel
from ..core.threads import ThreadPool
from ..tables.index import Piece
from ..tables.schema import Schema
from ..tables.shard import Shard
from ..tables.survey import Roles, Survey
from ..trees.booster import Booster
from ..trees.settings import BoostedTrees
from .mesh import Mesh, Wiring

# Trees do not need the graph library, so it is loaded by the first call that does.
if TYPE_CHECKING:
    from ..graph.partition.hosting import Arrays, HostedPart
    from ..nets.plan import Plan
    from ..nets.scaling import Moments


@dataclass(frozen=True)
class Residents:
    """What a worker keeps from one job to the next."""

    accumulators: AccumulatorRegistry = field(default_factory=AccumulatorRegistry)
    parts: "dict[str, HostedPart]" = field(default_factory=dict)


class Job:
    _learner: Learner

    def __init__(
        self, generation: int, rank: int, threads: int, wiring: Wiring, residents: Residents
    ) -> None:
        self._residents = residents
        self.generation = generation
        self.mesh = Mesh(rank, wiring)
        self._pool = ThreadPool(threads)
        self._shards: dict[str, Shard] = {}

    def connect(self, addresses: Sequence[dict[str, Any]]) -> None:
        self.mesh.connect(addresses)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Do this rank's share of an indexing pass."""
        return self._pool.map(function, items)

    def survey(self, part: str, pieces: Sequence[Piece], roles: Roles) -> Survey:
        """Take on a shard of the "train" or the "valid" table."""
        self._shards[part] = Shard(pieces, self._pool)
        return self._shards[part].survey(roles)

    def describe_arithmetic(self) -> str:
        from ..graph.native import vectors

        return vectors.ARITHMETIC

    def measure_columns(self, schema: Schema) -> "Moments":
        """For a network: sum the training shard's columns, from which the driver scales them."""
        from ..nets.scaling import measure_moments

        shard = self._shards["train"]
        return measure_moments(schema, shard, *shard.read_targets(schema.target))

    def start(self, recipe: "BoostedTrees | Plan", schema: Schema) -> Counter[str]:
        """Stream the shards into the form that the model family trains on."""
        exchange = Exchange(self.mesh.group, first_stamp(self.generation))
        train, valid = self._shards.pop("train"), self._shards.pop("valid", None)
        if isinstance(recipe, BoostedTrees):
            self._learner = Booster(recipe, schema, train, valid, exchange, self._pool)
        else:
            from ..nets.trainer import Trainer

            self._learner = Trainer(recipe, train, valid, exchange, self._pool)
        return self._learner.unseen

    def run(self, window: Window) -> Commit:
        return self._learner.run(window)

    def measure(self) -> dict[str, float]:
        return self._learner.measure()

    def collect(self) -> Parcel | None:
        return self._learner.collect()

    def run_part(self, key: str, is_backward: bool, given: "Arrays | None") -> "Arrays":
        """In a job of another kind: run one pass of a graph, if this rank has a part of it."""
        from ..graph.runtime.signals import GroupPort

        if given is None:
            return {}
        port = GroupPort(self.mesh.group, first_stamp(self.generation))
        return self._residents.parts[key].run(
            is_backward, given, port, self._residents.accumulators
        )

    def close(self) -> None:
        self.mesh.close()
        self._pool.close()
