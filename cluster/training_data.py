"""What a job is to train on, as the user gave it, and the survey of one of its tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.errors import SettingError, list_choices
from ..tables.index import TableIndex
from ..tables.labelled import Labelled
from ..tables.schema.label_stats import LabelStats, TargetColumns, merge_surveys
from ..tables.schema.schema import Schema
from .events import EventLogger
from .worker_group import JobCalls

TABLE_NAMES = {"train": "the training table", "valid": "the validation table"}


@dataclass(frozen=True)
class TrainingData:
    train: Labelled
    valid: Labelled | None = None
    ignore: Sequence[str | int] = ()
    categorical: Sequence[str | int] = ()
    drop_missing_labels: bool = False
    #: That of a model to go on from. The training table is then read by it too.
    schema: Schema | None = None


def resolve_columns(keyword: str, listed: Sequence[Any], columns: Sequence[str]) -> set[str]:
    """Return the columns that are listed by name or by position."""
    names = set()
    for entry in listed:
        if isinstance(entry, bool) or not isinstance(entry, str | int | np.integer):
            raise SettingError(f"{keyword} must list names or positions of columns, not {entry!r}")
        if not isinstance(entry, str) and 0 <= entry < len(columns):
            position, entry = str(entry), columns[int(entry)]
            if position in columns and position != entry:
                raise SettingError(
                    f"{keyword} lists {position}, which is the position of column {entry!r} and "
                    "the name of another; give the name, as a string"
                )
        if entry not in columns:
            hint = list_choices(str(entry), columns)
            raise SettingError(f"{keyword} lists {entry!r}, which is not a column; {hint}")
        names.add(entry)
    return names


def survey_table(
    job: JobCalls, part: str, index: TableIndex, roles: TargetColumns, report: EventLogger
) -> LabelStats:
    shards = [(part, index.shard(rank, job.size), roles) for rank in range(job.size)]
    survey = merge_surveys(job.each("survey", shards))
    chosen = " (the rows chosen for it)" * (roles.rows is not None)
    for warning in survey.review(TABLE_NAMES[part] + chosen):
        report.warn(warning)
    return survey
