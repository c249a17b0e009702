"""The driver's side of loading: from the user's tables to a schema and surveyed shards.

The driver sees headers, row counts, vocabularies and classes. It never sees a file's rows.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.errors import DataError, SettingError
from ..core.tensors import hash_table
from ..tables.formats.sources import list_columns
from ..tables.index import TableIndex
from ..tables.labelled import index_for_schema
from ..tables.schema.label_stats import LabelStats, TargetColumns
from ..tables.schema.schema import Schema
from ..tables.shards.digests import ROLES
from .events import EventLogger
from .schemas import adopt_roles, check_lists, learn_schema
from .training_data import TABLE_NAMES, TrainingData, survey_table
from .worker_group import JobCalls


@dataclass(frozen=True)
class Tables:
    """All that the driver knows of the data, which is enough to give any workers their shards."""

    schema: Schema
    #: The training table's.
    survey: LabelStats
    #: For "train" and any "valid": the index, the roles, and the number of rows that count.
    parts: Mapping[str, tuple[TableIndex, TargetColumns, int]]

    def hand_out(self, job: JobCalls) -> None:
        """Give a shard to each rank that does not hold its own from an earlier attempt."""
        for part, (index, roles, n_rows) in self.parts.items():
            held, lighter = job.all("count_rows", part), replace(roles, categorical=())
            pieces = [index.shard(r, job.size) if n is None else None for r, n in enumerate(held)]
            job.each("survey", [(part, own, lighter) for own in pieces])
            if (found := sum(job.all("count_rows", part))) != n_rows:
                raise DataError(
                    f"{TABLE_NAMES[part]} has changed while the job ran: it had {n_rows:,} rows, "
                    f"and has {found:,}"
                )

    def identify(self, job: JobCalls) -> dict[str, Any]:
        """Return what a checkpoint compares. It takes one more pass over the data."""
        schema, target = self.schema, self.schema.target
        identity: dict[str, Any] = {
            "the objective": target.objective,
            "the classes": target.classes,
        }
        names = [*(f"column {f.name!r}" for f in schema.features), *ROLES]
        words = [
            f.vocabulary and hash_table(pa.table([f.vocabulary], [""])) for f in schema.features
        ]
        for part, (_, _, n_rows) in self.parts.items():
            firsts = np.cumsum([0, *job.all("count_rows", part)])[:-1].tolist()
            sums = np.sum(job.each("digest", [(part, schema, first) for first in firsts]), axis=0)
            identity[f"the number of rows of {TABLE_NAMES[part]}"] = n_rows
            for name, total, own in itertools.zip_longest(names, sums.tolist(), words):
                identity[f"{name} of {TABLE_NAMES[part]}"] = {"hash": [total, own or None]}
        return identity | {"the order of the features": {"hash": names}}


def load_tables(
    job: JobCalls,
    inputs: TrainingData,
    objective: str,
    quantiles: Sequence[float],
    report: EventLogger,
) -> Tables:
    """Leave a surveyed shard of each table on each rank."""
    tables = {"train": inputs.train, "valid": inputs.valid}
    parts: dict[str, tuple[TableIndex, TargetColumns, int]] = {}
    surveys = {}
    if (schema := inputs.schema) is None:
        schema, index, roles, surveys["train"] = learn_schema(job, inputs, objective, report)
        target = replace(schema.target, quantiles=tuple(quantiles) * (objective == "quantile"))
        schema = replace(schema, target=target)
        if len(schema.offsets) not in (0, 1, target.n_outputs):
            raise SettingError(
                f"there are {len(schema.offsets)} offsets for {target.n_outputs} output(s); give "
                "one for all, or one for each"
            )
        parts["train"] = index, roles, surveys["train"].n_rows
    else:  # New rounds can learn from a column that was empty.
        kept = {name: own for name, own in schema.spellings.items() if not own.is_empty}
        schema = replace(schema, spellings=kept)
    for part, table in tables.items():
        if table is not None and part not in parts:
            if parts and table.differs_only_in_rows(inputs.train):
                index, roles, _ = parts["train"]
                roles = replace(roles, categorical=(), target=schema.target, rows=table.rows)
            else:
                index, roles = index_for_schema(table, schema, job.map, TABLE_NAMES[part])
            if part == "train":
                check_lists(inputs, schema, list_columns(index.sources))
                schema = adopt_roles(schema, roles)
            roles = replace(roles, drop_missing_labels=inputs.drop_missing_labels)
            surveys[part] = survey_table(job, part, index, roles, report)
            parts[part] = index, roles, surveys[part].n_rows
    return Tables(schema, surveys["train"], parts)
