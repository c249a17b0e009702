"""One rank's part in one job. The driver calls these methods, in the order in which they stand."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ..accumulators.exchange import Exchange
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


class Job:
    _learner: Learner

    def __init__(self, generation: int, rank: int, threads: int, wiring: Wiring) -> None:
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

    def start(self, settings: BoostedTrees, schema: Schema) -> tuple[Parcel, Counter[str]]:
        """Stream the shards into the form that the model family trains on."""
        exchange = Exchange(self.mesh.group, first_stamp(self.generation))
        train, valid = self._shards.pop("train"), self._shards.pop("valid", None)
        self._learner = Booster(settings, schema, train, valid, exchange, self._pool)
        return self._learner.describe_start()

    def run(self, window: Window) -> Commit:
        return self._learner.run(window)

    def measure(self) -> dict[str, float]:
        return self._learner.measure()

    def close(self) -> None:
        self.mesh.close()
        self._pool.close()
