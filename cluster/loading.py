"""Loading a job's tables onto the workers, to train on or to measure a model on."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ..actors.families import Settings
from ..actors.job import Job
from ..actors.scoring import PackedModel
from ..core.cpu.jit import Floats2, Ints
from ..core.cpu.spill import current_limit
from ..core.cpu.threads import ThreadPool
from ..core.errors import SettingError
from ..core.events import EventLogger
from ..core.settings import ObjectiveSettings
from ..core.steps import VALID
from ..core.tensors import hash_table
from ..objectives import find_objective
from ..tables.formats.chunks import FileChunk
from ..tables.formats.sources import list_columns, list_locations
from ..tables.index import Scanner
from ..tables.limits import ManyClassesError
from ..tables.matching import index_for_schema
from ..tables.schema.label_stats import LabelRange, LabelStats, TargetColumns
from ..tables.schema.schema import Column, Schema, describe_unseen
from ..tables.shards.digests import TARGET_NAMES
from ..tables.shards.row_split import RowSplit
from ..tables.shards.shard import Shard
from ..tables.table_spec import TableSpec
from ..trees.model.ensemble import Ensemble
from ..trees.new_categories import add_categories
from .datasets import DatasetHandle, TableView
from .schemas import adopt_roles, check_column_lists
from .splits import settle_split
from .worker_group import JobProxy

_Plan = TypeVar("_Plan")
_SHARES = LabelRange(0, 1, "from 0 to 1, as binary's labels are when they have over two values")


def _name_table(use: str) -> str:
    names = {"train": "the training table", VALID: "the validation table", "evaluate": "the table"}
    return names.get(use) or f"the validation table {use.partition(':')[2]!r}"


@dataclass(frozen=True)
class TrainingData:
    """What a job trains on, and what it measures the model on."""

    train: DatasetHandle
    #: Another table, or the rows of the training table to hold out.
    valid: DatasetHandle | RowSplit | None = None
    #: What the user calls that one.
    valid_name: str = VALID
    #: Validation tables that are only reported, by their names.
    others: Mapping[str, DatasetHandle] = field(default_factory=dict)

    def name_part(self, use: str) -> str:
        """Return the user's name for a validation table's shards."""
        return self.valid_name if use == VALID else use.removeprefix(f"{VALID}:")


@dataclass(frozen=True)
class LoadedData:
    """What the driver knows of a job's data, once the workers hold it."""

    schema: Schema
    #: For "train" and each validation table.
    label_stats: Mapping[str, LabelStats]

    def identify(self, job: JobProxy) -> dict[str, Any]:
        """Return what a checkpoint knows the data by: a hash of each column of each table."""
        schema, target = self.schema, self.schema.target
        identity: dict[str, Any] = {
            "the objective": target.objective,
            "the classes": target.class_names or target.classes,
        }
        names = [*(f"column {f.name!r}" for f in schema.features), *TARGET_NAMES]
        vocabularies = [
            f.vocabulary and hash_table(pa.table([f.vocabulary], [""])) for f in schema.features
        ]
        for use, label_stats in self.label_stats.items():
            first_ids = np.cumsum([0, *job.call_all(Job.count_rows, use)])[:-1].tolist()
            arguments = {rank: (use, schema, first) for rank, first in enumerate(first_ids)}
            sums = np.sum(job.call(Job.digest, arguments), axis=0).tolist()
            identity[f"the number of rows of {_name_table(use)}"] = label_stats.n_rows
            for name, total, vocabulary in itertools.zip_longest(names, sums, vocabularies):
                identity[f"{name} of {_name_table(use)}"] = {"hash": [total, vocabulary or None]}
        return identity | {"the order of the features": {"hash": names}}


@dataclass
class TableLoader:
    """Gives the workers their shards, at the start of each attempt at a training job."""

    data: TrainingData
    settings: Settings
    logger: EventLogger
    #: A model to go on from, by whose schema the training table is read. Loading adds to trees the
    #: categories that they lack.
    initial: PackedModel | None = None
    _schema: Schema | None = None
    _raw_schema: Schema | None = None
    _n_raw_classes: int = 0

    def load_for(
        self, job: JobProxy, plan: Callable[[LoadedData], _Plan]
    ) -> tuple[LoadedData, _Plan]:
        """Load the tables, and plan the job for them.

        If a `Network` turns out to have more classes than an objective takes, that is done again
        with their numbers as they are.
        """
        try:
            return (data := self.load(job)), plan(data)
        except ManyClassesError:
            if self.initial or not hasattr(self.settings, "raw"):
                raise
            from .raw_schemas import count_raw_classes

            settings: Any = self.settings
            self._n_raw_classes = count_raw_classes(settings, self.data.train.open(job)[1])
            if not self._n_raw_classes:
                raise
        self._schema = None
        return (data := self.load(job)), plan(data)

    def load(self, job: JobProxy) -> LoadedData:
        """Load the tables. The first call learns the schema, and later ones keep it."""
        train, valid = self.data.train, self.data.valid
        loader = _ShardLoader(job, self.logger, train.table.drop_missing_labels)
        train.attach(job)
        valid = settle_split(valid, train, job) if isinstance(valid, RowSplit) else valid
        rows = replace(valid, inside=False) if isinstance(valid, RowSplit) else None
        if self.initial is None and self._schema is None and hasattr(self.settings, "raw"):
            self._raw_schema = self._learn_raw_schema(job, loader, rows)
        if (initial := self.initial.schema if self.initial else self._raw_schema) is None:
            opened = train.open(job)[1]
            for warning in opened.list_warnings():
                self.logger.warn(warning)
            view, name = train.view_as_itself(job), self.settings.objective_name
            self._check_room(job, view, len(opened.feature_names))
            label_range = None if name == "auto" else find_objective(name).label_range
            stats = loader.load("train", view, replace(view.columns, label_range=label_range), rows)
            if label := opened.retype_label(stats, self.settings):
                view = replace(view, columns=replace(view.columns, labels=(label,)))
                stats = loader.load("train", view, view.columns, rows)
            schema = self._schema or opened.learn_schema(
                view.columns, stats, self.settings, self.logger
            )
            if schema.target.is_soft:
                loader.load("train", view, replace(view.columns, label_range=_SHARES), rows)
        else:
            # New rounds can learn from a column that was empty.
            formats = {name: f for name, f in initial.column_formats.items() if not f.is_empty}
            initial = replace(initial, column_formats=formats)
            # Rows are held out by position, so the files are then sorted, as for a new model.
            keep_order = rows is None or train.table.has_arrays
            view = train.view_by_schema(job, initial, _name_table("train"), keep_order=keep_order)
            check_column_lists(train.table, initial, list_columns(view.index.sources))
            schema = adopt_roles(initial, view.columns)
            columns, model = _columns_for(view.columns, schema), self.initial and self.initial.model
            if isinstance(model, Ensemble) and self._schema is None:
                stats = loader.load("train", view, _with_categories(columns, schema), rows)
                schema, model = add_categories(schema, model, stats)
                self.initial = PackedModel(replace(initial, features=schema.features), model)
            else:
                loader.load("train", view, columns, rows)
        self._schema = schema
        for name, other in self.data.others.items():
            loader.load_by_schema(f"{VALID}:{name}", other, schema)
        if isinstance(valid, RowSplit):
            loader.load(VALID, view, _columns_for(view.columns, schema), valid)
        elif valid is not None:
            valid_view = loader.load_by_schema(VALID, valid, schema)
            parts = _list_parts(train, view), _list_parts(valid, valid_view)
            _refuse_overlap(*parts, stops_early=self.settings.early_stopping is not None)
        return LoadedData(schema, loader.label_stats)

    def _check_room(self, job: JobProxy, view: TableView, n_features: int) -> None:
        """Before any row is loaded, refuse a table that the workers cannot hold."""
        index, table = view.index, self.data.train.table
        # Only loading shows how many rows are dropped, or how many entries a sparse one has.
        if not (table.drop_missing_labels or table.weight is not None):
            n_dense = 0 if any(piece.is_sparse for piece in index.pieces) else n_features
            n_rows = index.n_rows // len(job)
            what = f"a worker's {n_rows:,} rows of {n_features:,} features"
            row_bytes = self.settings.count_row_bytes(n_dense, spills=bool(current_limit()))
            job.call_all(Job.check_room, n_rows * row_bytes, what)

    def _learn_raw_schema(
        self, job: JobProxy, loader: "_ShardLoader", rows: RowSplit | None
    ) -> Schema | None:
        """Return the schema of a `Network` that does not read the table as other models do."""
        from ..nets.settings import Network
        from .raw_schemas import learn_raw_schema, needs_raw_schema

        train, opened = self.data.train, self.data.train.open(job)[1]

        def scan(schema: Schema) -> LabelStats:
            keep_order = rows is None or train.table.has_arrays
            view = train.view_by_schema(job, schema, _name_table("train"), keep_order=keep_order)
            return loader.load("train", view, _with_categories(view.columns, schema), rows)

        settings, n_classes = self.settings, self._n_raw_classes
        if isinstance(settings, Network) and (n_classes or needs_raw_schema(settings, opened)):
            return learn_raw_schema(settings, opened, job, scan, n_classes)
        return None


def _list_parts(dataset: DatasetHandle, view: TableView) -> dict[Hashable, str]:
    """Return the names of a table's files or frames, by what identifies them."""
    sources, data = view.index.sources, dataset.table.data
    if not list_locations(data):
        frames = data if isinstance(data, list | tuple) else [data]
        return {id(frame): source.name for frame, source in zip(frames, sources, strict=True)}
    files = (c.file for source in sources for c in source.chunks[:1] if isinstance(c, FileChunk))
    return {file.path: file.name for file in files}


def _refuse_overlap(
    train: Mapping[Hashable, str], valid: Mapping[Hashable, str], *, stops_early: bool
) -> None:
    """Refuse a validation table that hides training rows among others, or would stop on them."""
    shared = [name for part, name in valid.items() if part in train]
    if shared and (len(shared) < len(valid) or (stops_early and len(shared) < len(train))):
        raise SettingError(
            f"valid includes {shared[0]}, which is trained on. It is one table, of all that it "
            "lists, so give it only rows that are held out; training's loss is reported anyway"
        )


def _columns_for(columns: TargetColumns, schema: Schema) -> TargetColumns:
    """Return the target columns of a table whose labels must fit a schema."""
    target = schema.target
    label_range = _SHARES if target.is_soft else find_objective(target.objective).label_range
    return replace(columns, categorical=(), label_range=label_range, target=target)


def _with_categories(columns: TargetColumns, schema: Schema) -> TargetColumns:
    """Return the target columns with a schema's categorical features, which a scan then counts."""
    counted = (Column(f.name, f.kind) for f in schema.features if f.kind.is_categorical)
    return replace(columns, categorical=tuple(counted))


def read_batch(table: TableSpec, schema: Schema, pool: ThreadPool) -> Shard:
    """Return a small table as one shard in this process, with its labels read and checked."""
    index, columns = index_for_schema(table, schema, Scanner(pool.map), "the batch")
    shard = Shard(index.shard(0, 1), pool)
    shard.scan_labels(_columns_for(columns, schema)).check("the batch")
    return shard


class _ShardLoader:
    """Gives the workers of one attempt their shards, and reports what was found in each table."""

    def __init__(self, job: JobProxy, logger: EventLogger, drop_missing_labels: bool) -> None:
        self._job, self._logger, self._drops = job, logger, drop_missing_labels
        self.label_stats: dict[str, LabelStats] = {}

    def load(
        self,
        use: str,
        view: TableView,
        columns: TargetColumns,
        rows: RowSplit | None = None,
        *,
        drops: bool = False,
    ) -> LabelStats:
        """Load a table's shards. `drops` is that table's own `drop_missing_labels`."""
        columns = replace(columns, drop_missing_labels=self._drops or drops, rows=rows)
        stats = self.label_stats[use] = view.load(self._job, use, columns, _name_table(use))
        name = _name_table(use) + (" (the rows chosen for it)" if rows else "")
        for warning in (*view.index.list_encoding_warnings(), *stats.check(name)):
            self._logger.warn(warning)
        return stats

    def load_by_schema(
        self, use: str, dataset: DatasetHandle, schema: Schema, rows: RowSplit | None = None
    ) -> TableView:
        dataset.attach(self._job)
        keep_order = None if rows is None else dataset.table.has_arrays  # As for training.
        view = dataset.view_by_schema(self._job, schema, _name_table(use), keep_order=keep_order)
        columns = _columns_for(view.columns, schema)
        self.load(use, view, columns, rows, drops=dataset.table.drop_missing_labels)
        return view


def evaluate_model(
    packed: PackedModel,
    settings: ObjectiveSettings,
    dataset: DatasetHandle,
    drop_missing_labels: bool,
    logger: EventLogger,
    job: JobProxy,
) -> dict[str, float]:
    """Measure a model on a table, where that table's rows are."""
    loader = _ShardLoader(job, logger, drop_missing_labels)
    loader.load_by_schema("evaluate", dataset, packed.schema)
    results = job.call_all(Job.evaluate, packed, settings)
    if unseen := sum((counts for _, counts in results), Counter[str]()):
        logger.warn(describe_unseen(unseen))
    return results[0][0]


def score_fold(
    packed: PackedModel,
    settings: ObjectiveSettings,
    dataset: DatasetHandle,
    rows: RowSplit,
    logger: EventLogger,
    job: JobProxy,
) -> tuple[dict[str, float], int, Ints, Floats2]:
    """Return the metrics on some rows, the table's length, and those rows' positions and scores."""
    dataset.attach(job)
    rows, loader = settle_split(rows, dataset, job), _ShardLoader(job, logger, False)
    view = loader.load_by_schema("evaluate", dataset, packed.schema, rows)
    metrics = job.call_all(Job.evaluate, packed, settings)[0][0]
    return metrics, view.index.n_rows, *view.score(job, packed, rows)
