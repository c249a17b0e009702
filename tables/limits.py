"""The most that a table may have of each thing. Beyond these, it is refused at once."""

from ..core.errors import DataError

MAX_CLASSES = 1000
MAX_COLUMNS = 100_000
MAX_SPARSE_COLUMNS = 5_000_000
MAX_LINE_BYTES = 64 << 20
#: With labels and weights in this range, a weighted squared error stays inside float64's.
LARGEST = 1e100

TOO_LONG = f"it is longer than {MAX_LINE_BYTES >> 20} MiB, the limit for one line"


class ManyClassesError(DataError):
    """A label has more than `MAX_CLASSES` classes. A `Network` can still take their numbers."""


def check_width(source: str, n_columns: int, *, is_sparse: bool = False) -> None:
    limit = MAX_SPARSE_COLUMNS if is_sparse else MAX_COLUMNS
    if n_columns > limit:
        more = f", or {MAX_SPARSE_COLUMNS:,} in LibSVM or a sparse matrix" * (not is_sparse)
        raise DataError(f"{source} has {n_columns:,} columns, and the limit is {limit:,}{more}")
