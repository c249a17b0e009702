"""The file that `stampflow predict` writes."""

from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from .core.errors import ArchiveError
from .core.files import write_atomically
from .model import Model


def write_predictions(model: Model, data: list[str], out: Path, threads: int | None) -> int:
    """Write `prediction`, and `probability_CLASS` for each class. Return the number of rows."""
    if model.classes is None:
        columns = {"prediction": pa.array(model.predict(data, threads=threads))}
    else:
        probabilities = model.predict_proba(data, threads=threads)
        columns = {"prediction": pa.array(model.classes).take(probabilities.argmax(axis=1))}
        for label, column in zip(model.classes, probabilities.T, strict=True):
            name = str(label).lower() if isinstance(label, bool) else label
            columns[f"probability_{name}"] = pa.array(column)
    table = pa.table(columns)
    is_parquet = out.suffix.lower() in (".parquet", ".pq")
    try:
        with write_atomically(out) as file:
            (pyarrow.parquet.write_table if is_parquet else pyarrow.csv.write_csv)(table, file)
    except OSError as error:
        raise ArchiveError(f"cannot write {out}: {error.strerror or error}") from error
    return len(table)
