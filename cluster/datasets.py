"""The driver's side of a `Dataset`: its indexes, and the shards that the workers keep of it.

The driver sees headers, row counts, vocabularies and classes. It never sees a file's rows.
"""

import itertools
import os
import secrets
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..actors.job import Job, ShardId
from ..actors.mesh import WorkerAddress
from ..actors.scoring import PackedModel
from ..actors.table_store import LOCAL_TABLES, TableId
from ..core.cpu.jit import Array, Floats2, Ints
from ..core.cpu.spill import current_limit
from ..core.errors import DataError
from ..core.storage import map_requests
from ..tables.formats.chunks import ChunkInfo, FileChunk
from ..tables.formats.files import File
from ..tables.index import InspectTask, Scanner, TableIndex
from ..tables.matching import covers_schema, index_for_schema
from ..tables.schema.label_stats import LabelStats, TargetColumns, merge_label_stats
from ..tables.schema.schema import Schema
from ..tables.shards.row_split import RowSplit
from ..tables.table_spec import TableSpec
from .preflight import check_nodes
from .schemas import OpenedTable
from .worker_group import JobProxy, WorkerGroup


@dataclass(frozen=True, eq=False)
class TableView:
    """A table's index and columns as one model reads them, from which workers load shards."""

    id: TableId
    index: TableIndex
    columns: TargetColumns
    #: Tells its shards from those of another view that shares the workers' parsed rows.
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    #: The result of each scan of the labels so far, which does not depend on the workers.
    _label_stats: dict[TargetColumns, LabelStats] = field(default_factory=dict)

    def load(self, job: JobProxy, use: str, columns: TargetColumns, name: str) -> LabelStats:
        """Leave each rank with its shard of the rows that `columns` select, and return their stats.

        A rank that still has the shard from an earlier job or attempt reads nothing.
        """
        label_stats, unchecked = self._label_stats.get(columns), replace(columns, categorical=())
        shard_id = ShardId(self.id, use, (self.token, replace(unchecked, label_range=None)))
        sizes = job.call_all(Job.reuse_shard, shard_id)
        ranks = [rank for rank, size in enumerate(sizes) if size is None or label_stats is None]
        if ranks and not self._is_read_directly(use):
            _spool_table(job, self.id, self.index)
        scanned = columns if label_stats is None else unchecked
        shards = {rank: (shard_id, self.index.shard(rank, len(job)), scanned) for rank in ranks}
        loaded = job.call(Job.load_shard, shards)
        if label_stats is None:
            return self._label_stats.setdefault(columns, merge_label_stats(loaded))
        n_rows = sum(filter(None, sizes)) + sum(stats.n_rows for stats in loaded)
        if n_rows != label_stats.n_rows:
            raise DataError(
                f"{name} has changed while the job ran: it had {label_stats.n_rows:,} rows, and "
                f"has {n_rows:,}"
            )
        return label_stats

    def _is_read_directly(self, use: str) -> bool:
        """Whether its files are Parquet, and cost less to read again than to keep parsed.

        To evaluate is to read each column once. Under a limit of memory, no spool stays cached.
        """
        sources = self.index.sources
        chunks = (chunk for source in sources for chunk in source.chunks[:1])
        is_local = all(isinstance(chunk, FileChunk) and chunk.file.is_local for chunk in chunks)
        is_cheap = use == "evaluate" or (is_local and current_limit() is not None)
        return is_cheap and all(source.format == "parquet" for source in sources)

    def score(self, job: JobProxy, packed: PackedModel, rows: RowSplit) -> tuple[Ints, Floats2]:
        """After `load`, return the positions of some rows in the table, and their scores."""
        shards = (self.index.shard(rank, len(job)) for rank in range(len(job)))
        calls = {r: (packed, self.id, own, self.columns, rows) for r, own in enumerate(shards)}
        positions, scores = zip(*job.call(Job.score_split, calls), strict=True)
        return np.concatenate(positions), np.concatenate(scores, axis=1)


def _spool_table(job: JobProxy, table: TableId, index: TableIndex) -> None:
    """Have each rank keep the parsed rows of its shard, if the table is in files."""
    if any(piece.spooled_names for piece in index.pieces):
        bare, size = replace(index, attached={}), len(job)
        job.call(Job.spool, {rank: (table, bare.shard(rank, size)) for rank in range(size)})


class DatasetHandle:
    """The driver's record of a `Dataset`. It is read once for each way in which models read it.

    The workers keep its rows until `close` is called or it is garbage. Nothing is read before a
    job needs it, and it can serve any workers: those that lack their rows read them.
    """

    def __init__(self, table: TableSpec) -> None:
        self.table = table
        self._id = secrets.token_hex(8)
        self._opened: tuple[TableId, OpenedTable] | None = None
        self._views: dict[Hashable, TableView] = {}
        self._keys: dict[tuple[str | None, bool], Array] = {}
        self._checked_workers: Sequence[WorkerAddress] = ()
        self._worker_groups: weakref.WeakSet[WorkerGroup] = weakref.WeakSet()
        self.close = weakref.finalize(self, _release, self._id, self._worker_groups)
        self.close.atexit = False

    def attach(self, job: JobProxy) -> None:
        """Note that the job's workers will hold its rows. If they are new, check their nodes."""
        is_known = job.workers in self._worker_groups
        self._worker_groups.add(job.workers)
        if job.workers.addresses != self._checked_workers:
            if is_known:  # A worker is new. Whether it must open a file depends on its peers' rows.
                map_requests(File.check_unchanged, self._list_files())
            check_nodes(job, self.table.data)
            self._checked_workers = job.workers.addresses

    def _list_files(self) -> list[File]:
        sources = (source for view in self._views.values() for source in view.index.sources)
        chunks = (chunk for source in sources for chunk in source.chunks[:1])
        return [chunk.file for chunk in chunks if isinstance(chunk, FileChunk)]

    def open(self, job: JobProxy) -> tuple[TableId, OpenedTable]:
        """Index the table by its own columns, unless that has been done."""
        if self._opened is None:
            scanner = self._make_scanner(job)
            self._opened = scanner.table, OpenedTable(self.table, scanner)
        return self._opened

    def spool(self, job: JobProxy) -> OpenedTable:
        """Index the table, and leave its parsed rows on the workers."""
        self.attach(job)
        table_id, opened = self.open(job)
        _spool_table(job, table_id, opened.index)
        return opened

    def view_as_itself(self, job: JobProxy) -> TableView:
        """Return the table with the types that its own values show."""
        if None not in self._views:
            table_id, opened = self.open(job)
            self._views[None] = TableView(table_id, opened.typed_index, opened.target_columns)
        return self._views[None]

    def view_by_schema(
        self, job: JobProxy, schema: Schema, name: str, *, keep_order: bool | None = None
    ) -> TableView:
        """Return the table as a model with this schema reads it. Errors call it `name`.

        `keep_order` says whether a list of files stays in its order, or is sorted. None takes any.
        """
        if (key := (_describe_reading(schema), keep_order)) not in self._views:
            scanner = self._make_scanner(job)
            table_id, known = scanner.table, None
            if self._opened and self._can_reuse(self._opened[1].index, schema, keep_order):
                table_id, known = self._opened[0], self._opened[1].index
            index, columns = index_for_schema(
                self.table, schema, scanner, name, keep_order=keep_order is not False, known=known
            )
            self._views[key] = TableView(table_id, index, columns)
        return self._views[key]

    def read_keys(self, job: JobProxy, name: str | None, *, allows_missing: bool) -> Array:
        """Return every row's value of a column, or a hash of its category. None is the label.

        This is the one use for which the driver holds something of each row.
        """
        if (name, allows_missing) not in self._keys:
            table_id, opened = self.open(job)
            index, column = opened.typed_index, opened.find_column(name)
            if column is None:
                scanner = self._make_scanner(job)
                table_id, (index, column) = scanner.table, opened.index_column(str(name), scanner)
            _spool_table(job, table_id, index)
            shards = (index.shard(rank, len(job)) for rank in range(len(job)))
            calls = {r: (table_id, own, column, allows_missing) for r, own in enumerate(shards)}
            parts = job.call(Job.read_keys, calls)
            self._keys[name, allows_missing] = np.concatenate([*itertools.chain(*parts)])
        return self._keys[name, allows_missing]

    def _can_reuse(self, index: TableIndex, schema: Schema, keep_order: bool | None) -> bool:
        has_one_order = len(index.sources) == 1 or isinstance(self.table.data, str | os.PathLike)
        is_in_order = has_one_order or keep_order in (None, self.table.has_arrays)
        return is_in_order and covers_schema(index, self.table, schema)

    def _make_scanner(self, job: JobProxy) -> "_WorkerScanner":
        return _WorkerScanner(job.map, job, TableId(self._id, secrets.token_hex(8)))


@dataclass(frozen=True)
class _WorkerScanner(Scanner):
    """Indexes a table on the workers, which keep what they parse under the name `table`."""

    job: JobProxy
    table: TableId

    def inspect(self, tasks: Sequence[InspectTask]) -> list[ChunkInfo]:
        runs = {rank: (self.table, run) for rank, run in enumerate(self.job.split(tasks)) if run}
        return list(itertools.chain.from_iterable(self.job.call(Job.inspect, runs)))


def _describe_reading(schema: Schema) -> Hashable:
    """Return all of a schema that bears on a later table's index. Its vocabularies do not."""
    target = schema.target
    return (
        tuple((feature.name, feature.kind) for feature in schema.features),
        (target.labels, target.classes, target.is_soft),
        (schema.weight, schema.offsets, schema.query, schema.matrix_width),
        frozenset(schema.column_formats.items()),
    )


def _release(dataset: str, worker_groups: Iterable[WorkerGroup]) -> None:
    LOCAL_TABLES.release(dataset)
    for workers in list(worker_groups):
        workers.release_dataset(dataset)
