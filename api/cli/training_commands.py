"""The commands that train: `train`, `plan` and `cv`."""

import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import SettingError
from .config import Config
from .flags import MODEL_FLAGS, READING_FLAGS, choose_settings, flag
from .options import (
    CLUSTER_FLAGS,
    AsJson,
    Data,
    Device,
    DropMissing,
    Flags,
    Log,
    Quiet,
    Threads,
    check_destinations,
    option,
    start_cluster,
    to_column_names,
    to_table,
    with_flags,
)
from .printing import print_table

if TYPE_CHECKING:
    from ..model import Model

Label = Annotated[list[str], option("The column to predict.", metavar="COL")]
ModelName = Annotated[str, option("auto, trees, mlp, tabular_net, or FILE.py:NAME for your own.")]
Split = Annotated[str, option("Or stratified, group, time: how rows are held out.", "Data")]
By = Annotated[str | None, option("The column that --split goes by.", "Data", "COL")]

#: The keywords of `train` that say what the columns are for.
_COLUMN_FLAGS = {
    "weight": flag(str, "The column of row weights.", "Data", "COL"),
    "offset": flag(list[str], "A column to add to scores.", "Data", "COL"),
    "query": flag(str, "Groups the rows of a ranking.", "Data", "COL"),
    "ignore": flag(list[str], "A column to leave out.", "Data", "COL"),
    "categorical": flag(list[str], "A column to read as categories.", "Data", "COL"),
}
#: The keywords of `train` that `plan` has no use for.
_RUN_FLAGS = {
    "init_model": flag(Path, "Trees to add rounds to.", "Trees", "FILE"),
    "memory_limit": flag(str, "The most memory for each process, such as 4GB.", metavar="SIZE"),
    "spill_dir": flag(Path, "A local folder for the rows beyond that limit.", metavar="DIR"),
    "checkpoint_dir": flag(str, "Save the state here, and resume from it.", metavar="DIR"),
    "checkpoint_every": flag(int, "Rounds or steps between checkpoints. By default, a minute."),
    "report": flag(Path, "Write a page of curves, importances and more.", metavar="FILE.html"),
    "tensorboard": flag(Path, "Write TensorBoard's logs.", metavar="DIR"),
}


@with_flags(
    columns=_COLUMN_FLAGS,
    model_flags=MODEL_FLAGS,
    run_flags=_RUN_FLAGS,
    cluster_flags=CLUSTER_FLAGS,
    reading=READING_FLAGS,
)
def train(
    context: typer.Context,
    data: Data,
    label: Label,
    out: Annotated[Path | None, option("Where to save the model.", metavar="FILE")] = None,
    model: ModelName = "trees",
    config: Config = None,
    valid: Annotated[
        list[str] | None, option("A table to measure on. Or NAME=DATA.", "Data", "DATA")
    ] = None,
    valid_fraction: Annotated[
        float | None, option("Or hold out this share of the rows.", "Data", "SHARE")
    ] = None,
    split: Split = "random",
    by: By = None,
    drop_missing_labels: DropMissing = False,
    threads: Threads = None,
    device: Device = None,
    log: Log = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
    *,
    columns: Flags,
    model_flags: Flags,
    run_flags: Flags,
    cluster_flags: Flags,
    reading: Flags,
) -> None:
    """Train a model and save it.

    For example: stampflow train flights.csv --label late --out late.stampflow --valid-fraction 0.2

    Repeat a flag such as --ignore or --valid to give several values.
    """
    began = time.monotonic()
    from .. import progress, training, validation
    from ..tables.table_spec import TableSpec

    data, named = to_table(data, reading), _name_tables(valid or [], reading)
    tables = named.get("") or named or None
    settings = choose_settings(model, model_flags, run_flags.get("init_model"))
    columns |= {"label": to_column_names(label), "offset": to_column_names(columns.get("offset"))}
    columns["drop_missing_labels"] = drop_missing_labels
    n_workers = cluster_flags.get("workers", 1)
    if context.info_name == "plan":
        from ..nets.planning.plan_summary import format_plan

        table = TableSpec(data, **columns)
        held_out = validation.choose_valid(tables, valid_fraction, split, by, settings.seed)
        with validation.borrow_training_data(table, held_out) as borrowed:
            plan = training.plan(borrowed, settings, n_workers, threads)
        print(progress.to_json(plan) if as_json else "\n".join(format_plan(plan)))
        return
    if out is None:
        raise SettingError("--out is needed: the file to save the model in")
    inputs = [*data, *itertools.chain(*named.values()), *filter(None, [config])]
    check_destinations([out, log, run_flags.get("report")], inputs)
    run_flags |= {"valid": tables, "valid_fraction": valid_fraction, "split": split, "by": by}
    run_flags |= {"log": log, "quiet": quiet, "device": None if cluster_flags else device}
    with start_cluster(cluster_flags, threads, device, quiet) as cluster:
        trained = training.train(
            data, model=settings, cluster=cluster, threads=threads, **columns, **run_flags
        )
        trained.save(out)
    _print_result(trained, out, n_workers, time.monotonic() - began, as_json)


def _print_result(
    trained: "Model", out: Path, n_workers: int, seconds: float, as_json: bool
) -> None:
    from .. import progress

    about = trained.inspect()
    unit = "rounds" if "rounds" in about else "steps"
    shown = "fingerprint", "objective", unit, "rows", "rows_without_label", "metrics", "measured_on"
    result = {k: about[k] for k in (*shown, "best_round", "metrics_by_table") if k in about}
    result |= {"workers": n_workers, "recoveries": trained.recoveries, "seconds": seconds}
    if as_json:
        print(progress.to_json(result))
        return
    print(f"Saved {out}: {about[unit]} {unit} on {about['rows']:,} rows, in {seconds:.1f} s")
    by_table = trained._run.get("metrics_by_table", {about["measured_on"]: trained.metrics})
    for name, metrics in by_table.items():
        print(f"{name}: {progress.describe_metrics(metrics)}")
    print(f"fingerprint: {trained.fingerprint}")


def _name_tables(words: list[str], reading: Flags) -> dict[str, list[Any]]:
    """Group the values of `--valid` by their NAME=. A path such as year=2024/ has the name ""."""
    paths: dict[str, list[str]] = {}
    for word in words:
        name, _, path = word.partition("=")
        is_named = path and name.isidentifier() and not any(Path().glob(f"{name}=*"))
        paths.setdefault(name if is_named else "", []).append(path if is_named else word)
    if "" in paths and len(paths) > 1:
        raise SettingError("give every --valid a name, as in may=may.csv, or none")
    return {name: to_table(own, reading) for name, own in paths.items()}


@with_flags(
    columns=_COLUMN_FLAGS,
    model_flags={name: kind for name, kind in MODEL_FLAGS.items() if name != "seed"},
    run_flags={
        name: _RUN_FLAGS[name]
        for name in ("memory_limit", "spill_dir", "checkpoint_dir", "checkpoint_every")
    },
    cluster_flags=CLUSTER_FLAGS,
    reading=READING_FLAGS,
)
def cv(
    context: typer.Context,
    data: Data,
    label: Label,
    model: ModelName = "trees",
    folds: Annotated[int, option("How many models to train.")] = 5,
    split: Split = "random",
    by: By = None,
    seed: Annotated[int | None, option("Seeds the folds and the models. By default, 0.")] = None,
    out: Annotated[
        Path | None, option("Write the out-of-fold predictions: .parquet, or CSV.", metavar="FILE")
    ] = None,
    config: Config = None,
    valid_fraction: Annotated[
        float | None, option("The share of a model's rows that stops it early.", "Data", "SHARE")
    ] = None,
    drop_missing_labels: DropMissing = False,
    threads: Threads = None,
    device: Device = None,
    log: Log = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
    *,
    columns: Flags,
    model_flags: Flags,
    run_flags: Flags,
    cluster_flags: Flags,
    reading: Flags,
) -> None:
    """Cross-validate: train a model for each fold, and measure it on that fold."""
    from ..cross_validation import cross_validate, write_predictions
    from ..progress import to_json

    data = to_table(data, reading)
    settings = choose_settings(model, model_flags | ({} if seed is None else {"seed": seed}), None)
    check_destinations([out, log], [*data, *filter(None, [config])])
    columns |= {"label": to_column_names(label), "offset": to_column_names(columns.get("offset"))}
    run_flags |= {"folds": folds, "split": split, "by": by, "seed": seed or 0, "threads": threads}
    run_flags |= {"valid_fraction": valid_fraction, "drop_missing_labels": drop_missing_labels}
    run_flags["device"] = None if cluster_flags else device
    with start_cluster(cluster_flags, threads, device, quiet) as cluster:
        result = cross_validate(
            data, model=settings, cluster=cluster, log=log, quiet=quiet, **columns, **run_flags
        )
    if out is not None:
        write_predictions(result, out)
    if as_json:
        print(to_json({"mean": result.mean, "std": result.std, "metrics": result.metrics}))
        return
    rows = [{"metric": n, "mean": x, "std": result.std[n]} for n, x in result.mean.items()]
    print_table("metric", rows)
