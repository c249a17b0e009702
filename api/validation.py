"""Turning the keywords `valid`, `valid_fraction`, `split` and `by` into the tables of a job."""

import contextlib
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from .cluster.loading import TrainingData
from .core.checks import check_choice
from .core.errors import SettingError
from .dataset import Dataset, borrow_dataset
from .tables.formats.sources import is_location
from .tables.shards.row_split import SPLITS, RowSplit
from .tables.table_spec import TableSpec


@contextlib.contextmanager
def borrow_training_data(
    table: TableSpec, valid: Any = None, *, needs_label: bool = True
) -> Iterator[TrainingData]:
    """Yield the datasets that the keywords of `train` stand for. `valid` can be a `RowSplit`."""
    with contextlib.ExitStack() as stack:
        train = stack.enter_context(borrow_dataset(table))
        if train.table.label is None and needs_label:
            where = "" if train.table is table else ", and be given to the Dataset"
            raise SettingError(f"label must be a column's name or an array{where}, not None")
        if valid is None or isinstance(valid, RowSplit):
            yield TrainingData(train, valid)
            return
        named = valid if _names_tables(valid, train.table) else {"valid": valid}
        others = {n: stack.enter_context(borrow_dataset(_to_spec(t))) for n, t in named.items()}
        name, watched = others.popitem()
        yield TrainingData(train, watched, name, others)


def choose_valid(valid: Any, fraction: Any, split: str, by: Any, seed: int) -> Any:
    """Return `valid`, or the rows to hold out in its place."""
    if fraction is None:
        if split != "random" or by is not None:
            raise SettingError("split and by say how valid_fraction (--valid-fraction) is chosen")
        return valid
    if valid is not None:
        raise SettingError("give valid (--valid) or valid_fraction (--valid-fraction), not both")
    check_split(split, by)
    share = check_share(fraction)
    low, high = (1 - share, 1.0) if split == "time" else (0.0, share)
    return RowSplit(seed, low, high, kind=split, by=by)


def check_split(split: Any, by: Any) -> None:
    check_choice("split", split, SPLITS)
    if by is None and split in ("group", "time"):
        raise SettingError(f'split="{split}" needs by (--by), the column with the {split}s')
    if by is not None and split == "random":
        raise SettingError('by (--by) needs a split (--split) of "stratified", "group" or "time"')
    if by is not None and not hasattr(by, "__len__"):
        raise SettingError(f"by must be a column's name or an array, not {by!r}")


def check_share(fraction: Any) -> float:
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
        raise SettingError(f"valid_fraction must be above 0 and below 1, not {fraction!r}")
    return float(fraction)


def _names_tables(valid: Any, train: TableSpec) -> bool:
    """Whether `valid` is a dict of tables. A dict of columns is one table, and has the label."""
    if not isinstance(valid, Mapping) or not valid:
        return False
    labels = [valid[name] for name in train.list_names() if name in valid]
    if any(isinstance(value, list) for value in labels):
        return False
    if any(len(getattr(value, "shape", ())) == 1 for value in valid.values()):
        return False
    if wrong := [name for name in valid if not isinstance(name, str) or not name]:
        raise SettingError(f"the names of the tables in valid must be text, unlike {wrong[0]!r}")
    return True


def _to_spec(valid: Any) -> TableSpec:
    several = 'for several, give a dict such as {"may": ..., "june": ...}'
    if isinstance(valid, list) and any(isinstance(item, tuple) for item in valid):
        raise SettingError(f"valid takes one (data, label), not a list of them; {several}")
    if isinstance(valid, list | tuple) and any(isinstance(item, Dataset) for item in valid):
        raise SettingError(f"valid takes one Dataset, not a list of them; {several}")
    if isinstance(valid, tuple) and not all(map(is_location, valid)):
        if not 2 <= len(valid) <= 5:
            raise SettingError("valid must be a table, or (data, label[, weight, offset, query])")
        return TableSpec(*valid)
    return TableSpec(valid)
