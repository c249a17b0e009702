"""`Dataset`: a table that is read once, for any number of fits."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, Self

import pyarrow as pa

from .cluster import Cluster
from .cluster.datasets import DatasetHandle
from .cluster.recovery import Recovery
from .core.errors import DataError, SettingError
from .core.public import public
from .progress import ProgressLogger, say
from .running import borrow_workers
from .tables.table_spec import TableSpec


@public
class Dataset:
    """A table that is read once and kept, in this process or on a cluster, for many fits.

    Pass it as `data` or `valid` to `train`, or to `cross_validate` or `Model.evaluate`. They give
    what they would give for the table itself, but read no file again. A fit that needs the bins of
    the fit before does not bin again either. A table in memory is not copied, so leave it as it is.

    Its rows are freed by `close`, at the end of a `with` block, or by garbage collection.

    `data`, `label`, `weight`, `offset`, `query`, `ignore`, `categorical` and `drop_missing_labels`
    mean what they do in `train`. A table that is only used for measuring needs just `data`.

    Args:
        cluster: The workers that read and keep the rows, and by default run the jobs on them.
        threads: The threads to read on in this process; by default, one for each CPU it may use.
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        *,
        weight: Any = None,
        offset: Any = None,
        query: Any = None,
        ignore: Sequence[str | int] | str = (),
        categorical: Sequence[str | int] | str = (),
        drop_missing_labels: bool = False,
        cluster: Cluster | None = None,
        threads: int | None = None,
    ) -> None:
        if isinstance(data, Dataset):
            raise SettingError("data is a Dataset already")
        table = TableSpec(
            data, label, weight, offset, query, ignore, categorical, drop_missing_labels
        )
        handle = DatasetHandle(collect_stream(table))
        with ProgressLogger() as logger, borrow_workers(cluster, threads, say) as workers:
            opened = Recovery(workers, logger).run_with_retries(handle.spool)
        self._handle: DatasetHandle | None = handle
        self._cluster = cluster
        self._n_rows, self._features = opened.index.n_rows, opened.feature_names

    @property
    def n_rows(self) -> int:
        """The rows of the table, those with no label or a weight of 0 included."""
        return self._n_rows

    @property
    def features(self) -> list[str]:
        """The names of the columns that a model would learn from."""
        return list(self._features)

    def close(self) -> None:
        """Free its rows and bins. A second call does nothing."""
        handle, self._handle = self._handle, None  # It holds the rows of a table in memory.
        if handle is not None:
            handle.close()

    def _get_handle(self) -> DatasetHandle:
        if self._handle is None:
            raise SettingError("the Dataset has been closed")
        return self._handle

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._n_rows

    def __reduce__(self) -> Any:
        raise TypeError("a Dataset stays where it was built; make one in each process")

    def __repr__(self) -> str:
        return f"<stampflow.Dataset: {self._n_rows:,} rows, {len(self._features):,} features>"


def collect_stream(table: TableSpec) -> TableSpec:
    """Read an Arrow stream, which may give its rows only once. Unlike a frame, it has no length."""
    if not hasattr(table.data, "__arrow_c_stream__") or hasattr(table.data, "__len__"):
        return table
    try:
        return replace(table, data=pa.table(table.data))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise DataError(f"cannot read the table: {error}") from error


@contextlib.contextmanager
def borrow_dataset(table: TableSpec) -> Iterator[DatasetHandle]:
    """Yield the `Dataset` that is the table's `data`, or else a new one, which is closed after."""
    if isinstance(table.data, DatasetHandle):  # `cross_validate` has borrowed it for all folds.
        yield table.data
        return
    if not isinstance(table.data, Dataset):
        with contextlib.closing(DatasetHandle(table)) as handle:
            yield handle
        return
    handle, defaults = table.data._get_handle(), TableSpec(table.data)
    for field in fields(table)[1:]:
        argument, ours = getattr(table, field.name), getattr(handle.table, field.name)
        if not any(_is_same(argument, other) for other in (ours, getattr(defaults, field.name))):
            raise SettingError(f"data is a Dataset, so give {field.name} to that when you make it")
    yield handle


def _is_same(a: Any, b: Any) -> bool:
    """Compare keywords, of which an array is the same only as itself."""
    return a is b or (isinstance(a, str | list | tuple) and type(a) is type(b) and a == b)


def choose_cluster(data: Any, cluster: Cluster | None = None) -> Cluster | None:
    """Return `cluster`, or by default the one that holds the rows of a `Dataset`."""
    return data._cluster if cluster is None and isinstance(data, Dataset) else cluster


def unwrap_table(data: Any, offset: Any) -> TableSpec:
    """Return a table to predict. A `Dataset` stands for the table that it was made from."""
    if not isinstance(data, Dataset):
        return TableSpec(data, offset=offset)
    table = data._get_handle().table
    return TableSpec(table.data, offset=table.offset if offset is None else offset)
