"""A label's classes, from the counts of its spellings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import pyarrow as pa

from ...core.errors import DataError
from .identity import name_spellings
from .kinds import ColumnStats, Kind
from .label_stats import LabelStats
from .schema import Column, normalize_class

#: Up to this length, two names that differ in letter case may well be two classes: a and A.
_SHORT_NAME = 2


def are_text(label_stats: LabelStats) -> bool:
    """Whether reading labels as numbers would merge classes such as 1.1 and 1.10."""
    names = name_spellings(pa.array(sorted(label_stats.spellings), pa.string()))
    return len(names.unique()) > len(label_stats.labels or ())


def merge_classes(
    label: Column,
    stats: Sequence[ColumnStats],
    label_stats: LabelStats,
    is_declared: bool,
    warn: Callable[[str], None],
) -> set[str | float] | None:
    """Return the distinct labels. Yes and YES in a text file are one, as are 0.1 in two widths."""
    if (labels := label_stats.labels) is None:
        return None
    if label.kind is not Kind.TEXT:
        has_two_widths = len({seen.value == "float" for seen in stats}) > 1
        return {group[0] for group in _group(labels, normalize_class if has_two_widths else float)}
    folds = not is_declared and any(seen.row is not None for seen in stats)
    groups = _group(labels, normalize_class if folds else str.strip)
    if merged := sorted(group for group in groups if len(group) > 1):
        shown = "; ".join(" and ".join(map(repr, group)) for group in merged[:3])
        keep = f"categorical=[{label.name!r}] (--categorical) keeps apart those that differ in case"
        if folds and all(len(group[0]) <= _SHORT_NAME for group in merged):
            raise DataError(
                f"{stats[0].source}, column {label.name!r}: the classes {shown} may be one or two; "
                f"write them alike, or {keep}"
            )
        warn(
            f"classes of {label.name!r} that differ only in {'letter case or ' * folds}spaces are "
            f"merged: {shown}{f'. {keep}' * folds}"
        )
    return {group[0] for group in groups}


def describe_merged_numbers(label: Column, label_stats: LabelStats) -> str | None:
    """Return a warning if a text file writes one class in two ways, such as 1 and 1.0."""
    spellings, firsts = sorted(label_stats.spellings), dict[str, str]()
    names = name_spellings(pa.array(spellings, pa.string())).to_pylist()
    for spelling, name in zip(spellings, names, strict=True):
        if (first := firsts.setdefault(name, spelling)) != spelling:
            return (
                f"the label {label.name!r} has only whole numbers, so spellings such as {first!r} "
                f"and {spelling!r} are one class"
            )
    return None


def _group(labels: Counter[str | float], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    """Return the spellings of each class. That which the class takes comes first."""
    groups = defaultdict(list)
    for label in labels:
        groups[key(label)].append(label)

    def rank(label: str | float) -> tuple[bool, int, str]:
        is_rounded = not isinstance(label, str) and label == normalize_class(label)
        return is_rounded, -labels[label], str(label).swapcase()

    return [sorted(group, key=rank) for group in groups.values()]
