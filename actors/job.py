"""`Job`: one rank's part in one attempt at a job."""

import functools
import hashlib
import importlib.util
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..accumulators.accumulator import AccumulatorRegistry
from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Array, Floats2, Ints
from ..core.cpu.memory import SPILL_OR_SPREAD, check_memory, machine_memory
from ..core.cpu.spill import MemoryLimit, spilling
from ..core.cpu.threads import ThreadPool, run_cancellable
from ..core.errors import DeviceError, LinkError, SettingError
from ..core.hashing import derive_key, uniforms
from ..core.settings import ObjectiveSettings
from ..core.stamps import first_stamp
from ..core.steps import Commit, Learner, Resume, Scored, Window
from ..core.tensors import Parcel
from ..objectives import make_objective
from ..tables.formats.chunks import ChunkInfo
from ..tables.index import InspectTask, Piece
from ..tables.schema.label_stats import LabelStats, TargetColumns
from ..tables.schema.schema import Column, Schema
from ..tables.shards.digests import digest_shard
from ..tables.shards.row_split import RowSplit
from ..tables.shards.shard import Shard, ShardCache
from ..tables.shards.spans import Span
from ..tables.shards.targets import read_keys
from ..tables.trained_model import score_shard
from ..trees.devices import place_model
from .families import find_family
from .mesh import Mesh, Topology
from .scoring import PackedModel, PredictionRows, Scorer
from .table_store import TableId, TableStore, spool_pieces

# Trees do not need the graph library, so it is loaded by the first call that does.
if TYPE_CHECKING:
    from ..graph.partition.hosting import Arrays, HostedPart

_WORKER_LAYERS = "accumulators", "actors", "core", "graph", "nets", "objectives", "tables", "trees"


@dataclass(frozen=True)
class WorkerState:
    """What a worker keeps from one job to the next."""

    pool: ThreadPool
    tables: TableStore
    device: str = "cpu"
    accumulators: AccumulatorRegistry = field(default_factory=AccumulatorRegistry)
    graph_parts: "dict[str, HostedPart]" = field(default_factory=dict)


class ShardId(NamedTuple):
    """Names the shard that a job needs of a table."""

    table: TableId
    #: "train", "evaluate", or that of a validation table.
    use: str
    #: All that decides its rows and how they are read, given the rank.
    key: Hashable


class Job:
    """The methods that the driver calls on each rank, in about the order in which it does."""

    _exchange: Exchange
    _learner: Learner
    _scorer: Scorer

    def __init__(
        self,
        generation: int,
        rank: int,
        topology: Topology,
        state: WorkerState,
        job_state: dict[str, Any],
    ) -> None:
        """`job_state` is what the job's earlier attempts left on this rank."""
        self.generation, self.mesh = generation, Mesh(rank, topology)
        self._state, self._pool = state, state.pool
        self._is_closed = threading.Event()
        self._memory: MemoryLimit | None = None
        nodes = [address.node for address in topology.addresses]
        self._n_on_node = nodes.count(nodes[rank])
        self._data = ShardCache(state.pool, job_state=job_state, rank=rank)

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Call one of the methods below. If the job is closed meanwhile, its work stops."""
        try:
            with spilling(self._memory):
                return run_cancellable((self._is_closed,), getattr(self, method), *arguments)
        except CancelledError:
            raise LinkError("the worker's job has ended") from None
        except DeviceError as error:
            error.rank = self._data.rank
            raise

    def connect(self, addresses: Sequence[dict[str, Any]]) -> None:
        self.mesh.connect(addresses)
        self._exchange = Exchange(self.mesh.group, first_stamp(self.generation))
        if self._n_on_node < self._exchange.size:
            self._data = replace(self._data, time_links=self._exchange.time_links)

    def limit_memory(self, limit: MemoryLimit) -> None:
        """Keep the later calls within this limit."""
        limit.check_disk(0, "the job")
        self._memory = limit

    def check_room(self, n_bytes: int, what: str) -> None:
        """Refuse rows that take each rank so many bytes, if they fit neither memory nor disk."""
        on_node = n_bytes * self._n_on_node
        if self._memory:
            self._memory.check_disk(on_node - self._memory.n_bytes * self._n_on_node, what)
        else:
            check_memory(n_bytes, what, SPILL_OR_SPREAD)
            check_memory(on_node, what, f"{SPILL_OR_SPREAD}, on other nodes", machine_memory())

    def describe_version(self) -> str:
        return describe_version()

    def describe_arithmetic(self, family: str) -> str:
        return find_family(family).describe_arithmetic()

    def open_device(self, may_use_cpu: bool) -> tuple[str, bool]:
        """Use this worker's GPU, if it has one. Return a notice, and whether it is a warning."""
        worker, device = f"Worker {self._data.rank}", self._state.device
        if device == "cpu":
            return f"{worker} uses its CPUs.", False
        from .devices import open_device

        try:
            description = open_device(device)
        except (DeviceError, SettingError) as error:
            if not may_use_cpu:
                raise
            return f"{worker.lower()} goes on with its CPUs, for the same result: {error}", True
        self._data = replace(self._data, device=device)
        return f"{worker} uses {device} ({description}).", False

    def list_notices(self) -> list[str]:
        return self._data.notices

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return self._pool.map(function, items)

    def inspect(self, table: TableId, tasks: Sequence[InspectTask]) -> list[ChunkInfo]:
        """Inspect chunks for a table's index, and keep what that parses."""
        return self._pool.map(self._state.tables[table].spool.inspect, tasks)

    def spool(self, table: TableId, pieces: Sequence[Piece]) -> None:
        """Keep the parsed rows of these pieces of files. All ranks call it together."""
        spool_pieces(pieces, self._state.tables[table].spool, self._exchange, self._pool)

    def reuse_shard(self, shard_id: ShardId) -> int | None:
        """Reuse the shard of an earlier job or attempt. Return its rows, or None if it is gone."""
        shards = self._state.tables[shard_id.table].shards
        key, shard = shards.get(shard_id.use, (None, None))
        if shard is None or key != self._make_key(shard_id):
            shards.pop(shard_id.use, None)
            return None
        self._data.shards[shard_id.use] = shard.on_pool(self._pool)
        return shard.n_rows

    def load_shard(
        self, shard_id: ShardId, pieces: Sequence[Piece], columns: TargetColumns
    ) -> LabelStats:
        """Make a shard of these pieces, and read and check its labels."""
        table = self._state.tables[shard_id.table]
        shard = Shard(list(map(table.spool.redirect, pieces)), self._pool)
        label_stats = shard.scan_labels(columns)
        if same_rows := self._data.shards.get(shard_id.use):
            shard.prepared = same_rows.prepared
        self._data.shards[shard_id.use] = shard
        table.shards[shard_id.use] = self._make_key(shard_id), shard
        return label_stats

    def _make_key(self, shard_id: ShardId) -> Hashable:
        return shard_id.key, self._exchange.rank, self._exchange.size

    def count_rows(self, use: str) -> int:
        return self._data.shards[use].n_rows

    def digest(self, use: str, schema: Schema, first_id: int) -> Ints:
        """Hash each column of a shard, for a checkpoint."""
        return digest_shard(self._data.shards[use], schema, first_id)

    def apply(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Call a model family's function on this rank's data."""
        return function(self._data, *arguments)

    def start(self, family: str, plan: Any, schema: Schema, resume: Resume) -> Counter[str]:
        """Prepare the shards for training, go to the last commit, and count unseen categories."""
        make_learner = find_family(family).make_learner
        self._learner = make_learner(plan, schema, self._data, self._exchange, resume)
        return self._learner.unseen

    def run(self, window: Window) -> Commit:
        group = self.mesh.group
        began, waited_s, sent_bytes = time.monotonic(), group.waited_s, group.sent_bytes
        commit = self._learner.run(window)
        seconds = time.monotonic() - began, group.waited_s - waited_s
        return replace(commit, seconds=seconds, sent_bytes=group.sent_bytes - sent_bytes)

    def measure(self) -> dict[str, float]:
        return self._learner.measure()

    def measure_constant(self) -> float:
        return self._learner.measure_constant()

    def sample_scored(self, fraction: float) -> Scored:
        """Return a random part of the rows that were last measured, for a report."""
        scores, labels, weights = self._learner.list_scored()
        rows = uniforms(derive_key(self.mesh.group.rank, "report"), 0, scores.shape[1]) < fraction
        return Scored(scores[:, rows], labels[:, rows], None if weights is None else weights[rows])

    def collect(self) -> Parcel | None:
        return self._learner.collect()

    def evaluate(
        self, packed: PackedModel, settings: ObjectiveSettings, use: str = "evaluate"
    ) -> tuple[dict[str, float], Counter[str]]:
        """Return a model's metrics on all ranks' rows, and this rank's unseen categories."""
        shard, target = self._data.shards[use], packed.schema.target
        targets = shard.read_targets(target)
        objective = make_objective(target, settings, targets, self._exchange, self._pool)
        scores, unseen = score_shard(packed.model, packed.schema, shard)
        return objective.measure(scores), unseen

    def read_keys(
        self, table: TableId, pieces: Sequence[Piece], column: Column, allows_missing: bool
    ) -> list[Array]:
        """Return, for each piece, the values of the column that the rows are split by."""
        read = functools.partial(read_keys, column=column, allows_missing=allows_missing)
        return self._pool.map(read, map(self._state.tables[table].spool.redirect, pieces))

    def score_split(
        self,
        packed: PackedModel,
        table: TableId,
        pieces: Sequence[Piece],
        columns: TargetColumns,
        rows: RowSplit,
    ) -> tuple[Ints, Floats2]:
        """Return the positions and the scores of the rows of these pieces that `rows` keeps."""
        shard = Shard(list(map(self._state.tables[table].spool.redirect, pieces)), self._pool)
        positions = shard.keep(rows, columns.query)
        return positions, score_shard(packed.model, packed.schema, shard, columns.offsets)[0]

    def start_scoring(
        self, packed: PackedModel, offsets: Sequence[str], rows: PredictionRows
    ) -> None:
        """Prepare to predict a table, span by span."""
        packed = replace(packed, model=place_model(packed.model, self._data.device))
        self._scorer = Scorer(packed, offsets, rows)

    def score(self, spans: Sequence[Span]) -> list[tuple[Parcel, Counter[str]]]:
        return self._pool.map(lambda task: self._scorer.score(*task), enumerate(spans))

    def run_graph_part(self, key: str, is_backward: bool, inputs: "Arrays | None") -> "Arrays":
        """Run one pass of a placed graph, if this rank has a part of it."""
        from ..graph.runtime.communication import GroupTransport

        if inputs is None:
            return {}
        port = GroupTransport(self.mesh.group, first_stamp(self.generation))
        return self._state.graph_parts[key].run(is_backward, inputs, port, self._state.accumulators)

    def close(self) -> None:
        self._is_closed.set()
        self.mesh.close()


@functools.cache
def describe_version() -> str:
    """Return the release, and a hash of the source, since two checkouts can share a release."""
    package = importlib.import_module(__name__.partition(".")[0])
    digest = hashlib.sha256()
    for layer in _WORKER_LAYERS:
        spec = importlib.util.find_spec(f"{package.__name__}.{layer}")
        assert spec is not None
        folder = Path(str(spec.origin)).parent
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.cu")]):
            digest.update(path.read_bytes())
    return f"{package.__version__} (source {digest.hexdigest()[:8]})"
