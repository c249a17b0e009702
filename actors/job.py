"""One rank's part in one job. The driver calls these methods, in the order in which they stand."""

import functools
import hashlib
import importlib.util
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..accumulators.exchange import Exchange
from ..accumulators.registry import AccumulatorRegistry
from ..core.cpu.jit import Ints
from ..core.hashing import derive_key, uniforms
from ..core.stamps import first_stamp
from ..core.steps import Commit, Learner, Resume, Scored, Window
from ..core.tensors import Parcel
from ..tables.formats.files import File, find_sizes
from ..tables.index import Piece
from ..tables.results import Results
from ..tables.schema.label_stats import LabelStats, TargetColumns
from ..tables.schema.schema import Schema
from ..tables.shards.digests import digest_shard
from ..tables.shards.shard import Shard, ShardCache
from ..tables.shards.spans import Span
from ..trees.booster import Booster
from ..trees.plan import TreePlan
from .mesh import Mesh, Topology
from .scoring import PackedModel, Scorer

# Trees do not need the graph library, so it is loaded by the first call that does.
if TYPE_CHECKING:
    from ..graph.partition.hosting import Arrays, HostedPart
    from ..nets.model.scaling import Moments
    from ..nets.planning.plan import Plan


@dataclass(frozen=True)
class WorkerState:
    """What a worker keeps from one job to the next."""

    accumulators: AccumulatorRegistry = field(default_factory=AccumulatorRegistry)
    parts: "dict[str, HostedPart]" = field(default_factory=dict)


class Job:
    _learner: Learner
    _scorer: Scorer

    def __init__(
        self, generation: int, rank: int, wiring: Topology, held: ShardCache, residents: WorkerState
    ) -> None:
        self.generation, self.mesh = generation, Mesh(rank, wiring)
        self._held, self._residents = held, residents

    def connect(self, addresses: Sequence[dict[str, Any]]) -> None:
        self.mesh.connect(addresses)

    def preflight(self, files: Sequence[File]) -> tuple[str, list[int | None]]:
        return describe_version(), find_sizes(files)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Do this rank's share of an indexing pass."""
        return self._held.pool.map(function, items)

    def survey(
        self, part: str, pieces: Sequence[Piece] | None, roles: TargetColumns
    ) -> LabelStats | None:
        """Take on a shard of the "train" or the "valid" table. With None, keep the one held."""
        if pieces is None:
            return None
        shard = Shard(pieces, self._held.pool)
        survey, self._held.shards[part] = shard.survey(roles), shard
        return survey

    def count_rows(self, part: str) -> int | None:
        return self._held.shards[part].n_rows if part in self._held.shards else None

    def digest(self, part: str, schema: Schema, first_id: int) -> Ints:
        return digest_shard(self._held.shards[part], schema, first_id)

    def describe_arithmetic(self) -> str:
        from ..graph.native import vectors

        return vectors.ARITHMETIC

    def measure_columns(self, schema: Schema) -> "Moments":
        """For a network: sum the training shard's columns, from which the driver scales them."""
        from ..nets.model.scaling import measure_moments

        shard = self._held.shards["train"]
        targets = shard.read_targets(schema.target)
        return measure_moments(schema, shard, targets.labels[0], targets.weights)

    def start(self, recipe: "TreePlan | Plan", schema: Schema, resume: Resume) -> Counter[str]:
        """Put the shards in the form that the family trains on, and go to the last commit."""
        exchange = Exchange(self.mesh.group, first_stamp(self.generation))
        if isinstance(recipe, TreePlan):
            self._learner = Booster(recipe, schema, self._held, exchange, resume)
        else:
            from ..nets.training.learner import Trainer

            self._learner = Trainer(recipe, self._held, exchange, resume)
        return self._learner.unseen

    def run(self, window: Window) -> Commit:
        group = self.mesh.group
        began, waited_s = time.monotonic(), group.waited_s
        commit = self._learner.run(window)
        return replace(commit, seconds=(time.monotonic() - began, group.waited_s - waited_s))

    def measure(self) -> dict[str, float]:
        return self._learner.measure()

    def sample_scored(self, share: float) -> Scored:
        scores, labels, weights = self._learner.list_scored()
        rows = uniforms(derive_key(self.mesh.group.rank, "report"), 0, scores.shape[1]) < share
        return Scored(scores[:, rows], labels[:, rows], None if weights is None else weights[rows])

    def collect(self) -> Parcel | None:
        return self._learner.collect()

    def start_scoring(self, model: PackedModel, offsets: Sequence[str], results: Results) -> None:
        """In a job that predicts a table, this and `score` follow `map`."""
        self._scorer = Scorer(model, offsets, results)

    def score(self, spans: Sequence[Span]) -> list[tuple[Parcel, Counter[str]]]:
        return self._held.pool.map(lambda task: self._scorer.score(*task), enumerate(spans))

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


@functools.cache
def describe_version() -> str:
    """Return the release, and a hash of the source, since two checkouts can share a release."""
    package = importlib.import_module(__name__.partition(".")[0])
    digest = hashlib.sha256()
    for layer in ("accumulators", "actors", "core", "graph", "nets", "tables", "trees"):
        spec = importlib.util.find_spec(f"{package.__name__}.{layer}")
        assert spec is not None
        for path in sorted(Path(str(spec.origin)).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{package.__version__} (source {digest.hexdigest()[:8]})"
