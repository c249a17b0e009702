"""The commands that read a saved model."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .flags import READING_FLAGS, run_file
from .options import (
    WORKER_FLAGS,
    AsJson,
    Data,
    DropMissing,
    Flags,
    Log,
    ModelFile,
    Ops,
    Quiet,
    Threads,
    check_destinations,
    option,
    start_cluster,
    to_table,
    with_flags,
)

if TYPE_CHECKING:
    from ..model import Model
    from ..tables.table_spec import ColumnNames

_Column = Annotated[str | None, option("If not the one that training had.", metavar="COL")]
_Columns = Annotated[
    list[str] | None, option("If not as in training. Repeat it for several.", metavar="COL")
]


def add_model_commands(app: typer.Typer) -> None:
    for command in (predict, evaluate, inspect, export):
        app.command()(command)


def _load(model: Path, ops: list[Path] | None) -> "Model":
    from ..model import load

    for path in ops or ():
        run_file(path)
    return load(model)


def _as_names(columns: list[str] | None) -> "ColumnNames | None":
    from ..tables.table_spec import ColumnNames

    return ColumnNames(columns) if columns else None


def _announce(out: Path, message: str) -> None:
    """Print a result, to standard error if `out` is a pipe, which may be standard output."""
    print(message, file=sys.stdout if out.is_file() else sys.stderr)


@with_flags(cluster_flags=WORKER_FLAGS, reading=READING_FLAGS)
def predict(
    model: ModelFile,
    data: Data,
    out: Annotated[Path, option("A .parquet file, or else CSV.", metavar="FILE")],
    keep: Annotated[list[str] | None, option("A column to copy to --out.", metavar="COL")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Write scores, not predictions.")] = False,
    offset: _Columns = None,
    ops: Ops = None,
    threads: Threads = None,
    log: Log = None,
    quiet: Quiet = False,
    *,
    cluster_flags: Flags,
    reading: Flags,
) -> None:
    """Write each row's prediction, and a classifier's probabilities, in the order of the rows."""
    from ..actors.scoring import PackedModel
    from ..cluster.scoring import ScoringDriver
    from ..progress import ProgressLogger
    from ..running import borrow_workers, exiting_on_sigterm
    from ..tables.table_spec import TableSpec

    data = to_table(data, reading)
    trained, table = _load(model, ops), TableSpec(data, offset=_as_names(offset))
    check_destinations([out, log], [model, *data])
    with (
        ProgressLogger(log, "", quiet) as logger,
        start_cluster(cluster_flags, threads, quiet) as cluster,
        borrow_workers(cluster, threads, logger.say) as group,
        exiting_on_sigterm(),  # So that the unfinished file is removed.
    ):
        packed = PackedModel(trained._schema, trained._learned)
        n_rows = ScoringDriver(packed, table, group, logger, keep=keep or (), raw=raw).write(out)
    _announce(out, f"Wrote {n_rows:,} rows to {out}")


@with_flags(reading=READING_FLAGS)
def evaluate(
    model: ModelFile,
    data: Data,
    label: _Columns = None,
    weight: _Column = None,
    offset: _Columns = None,
    query: _Column = None,
    drop_missing_labels: DropMissing = False,
    ops: Ops = None,
    threads: Threads = None,
    as_json: AsJson = False,
    *,
    reading: Flags,
) -> None:
    """Measure a model on a table with labels."""
    from ..progress import describe_metrics, to_json

    metrics = _load(model, ops).evaluate(
        to_table(data, reading),
        _as_names(label),
        weight=weight,
        offset=_as_names(offset),
        query=query,
        drop_missing_labels=drop_missing_labels,
        threads=threads,
    )
    print(to_json(metrics) if as_json else describe_metrics(metrics))


def export(
    model: ModelFile,
    out: Annotated[Path, option("The file to write.", metavar="FILE")],
    to: Annotated[
        str | None,
        typer.Option("--format", help="onnx or xgboost. By default, xgboost for a .json file."),
    ] = None,
    ops: Ops = None,
) -> None:
    """Write a model as ONNX, or trees as XGBoost's JSON."""
    trained = _load(model, ops)
    check_destinations([out], [model])
    chosen = to if to is not None else "xgboost" if out.suffix.lower() == ".json" else "onnx"
    trained.export(out, format=chosen)
    _announce(out, f"Wrote {out} in the {chosen} format")


def inspect(
    model: ModelFile,
    tree: Annotated[int | None, option("Show this tree, counted from 0.", metavar="N")] = None,
    ops: Ops = None,
    as_json: AsJson = False,
) -> None:
    """Show what a model is, and how it was trained."""
    from ..progress import to_json

    trained = _load(model, ops)
    if tree is not None:
        text = trained.dump(tree)
        print(to_json({"tree": tree, "dump": text}) if as_json else text)
        return
    about = trained.inspect()
    if as_json:
        print(to_json(about))
        return
    features = about.pop("features")
    if about["model"] == "trees":
        gains = trained.importance("gain")
        features = [feature | {"gain": gains[feature["name"]]} for feature in features]
    for name, value in about.items():
        if isinstance(value, dict):
            value = ", ".join(f"{key}={item}" for key, item in value.items())
        print(f"{name:<19}{value}")
    keys = list(dict.fromkeys(key for feature in features for key in feature))
    rows = [["feature", *keys[1:]], *([_show(f.get(key, "")) for key in keys] for f in features)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _show(value: object) -> str:
    return format(value, ".6g") if isinstance(value, float) else str(value)
