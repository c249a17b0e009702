"""The command line. Results go to standard output; progress and errors to standard error.

Each command imports what it needs when it runs, so that `--help` is quick.
"""

import sys
import time
import traceback
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import __version__
from ..core.errors import ClusterError, SettingError, StampflowError, StampflowWarning
from .cluster_commands import add_commands
from .model_commands import add_model_commands
from .options import (
    CLUSTER_FLAGS,
    Address,
    AsJson,
    Config,
    Data,
    DropMissing,
    MaxRetries,
    MinWorkers,
    Threads,
    Timeout,
    Workers,
    check_destinations,
    option,
    setting,
    start_cluster,
    with_reading_flags,
)

app = typer.Typer(
    help="Train models on tables, with the same result on any number of workers.",
    epilog="Exit codes: 1 for bad data, 2 for a wrong flag or setting, 3 for a cluster's failure.",
    context_settings={"help_option_names": ["--help", "-h"]},
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"stampflow {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


#: The flags of `train` that are not a model's settings.
_ROLES = "weight", "offset", "query"
_OF_TABLES = "ignore", "categorical", "drop_missing_labels"
_OF_RUNS = (
    "valid",
    "valid_fraction",
    "init_model",
    "threads",
    "checkpoint_dir",
    "checkpoint_every",
    "log",
    "report",
    "tensorboard",
    "quiet",
)
_OF_COMMANDS = "context", "data", "label", "out", "model", "config", "as_json"


_ANY, _TREES, _LOSSES, _NETS = "Any model", "Trees", "Losses of trees", "Networks"
_OBJECTIVES = (
    "binary, multiclass or squared_error. For trees also absolute_error, huber, quantile, poisson, "
    "gamma, tweedie, lambdarank, or FILE.py:NAME."
)


@app.command(
    "plan", help="Show how train would cut and schedule a network. It takes train's flags."
)
@app.command()
@with_reading_flags
def train(
    context: typer.Context,
    data: Data,
    label: Annotated[list[str], option("The column to predict.", metavar="COL")],
    out: Annotated[Path | None, option("Where to save the model.", metavar="FILE")] = None,
    model: Annotated[str, option("trees, mlp, or FILE.py:NAME for your own.")] = "trees",
    config: Config = None,
    valid: Annotated[list[str] | None, option("A table to measure on.", "Data", "DATA")] = None,
    valid_fraction: Annotated[
        float | None, option("Or hold out this share of the rows.", "Data", "SHARE")
    ] = None,
    weight: Annotated[str | None, option("The column of row weights.", "Data", "COL")] = None,
    offset: Annotated[list[str] | None, option("A column to add to scores.", "Data", "COL")] = None,
    query: Annotated[str | None, option("Groups the rows of a ranking.", "Data", "COL")] = None,
    ignore: Annotated[list[str] | None, option("A column to leave out.", "Data", "COL")] = None,
    categorical: Annotated[
        list[str] | None, option("A column to read as categories.", "Data", "COL")
    ] = None,
    drop_missing_labels: DropMissing = False,
    objective: Annotated[str | None, setting(_OBJECTIVES, "auto", _ANY)] = None,
    learning_rate: Annotated[
        float | None, setting("Scales each step.", "0.1; Adam's 0.001", _ANY)
    ] = None,
    seed: Annotated[int | None, setting("Seeds every random choice.", 0, _ANY)] = None,
    early_stopping: Annotated[
        int | None, setting("Rounds or epochs to wait for a better --valid loss.", None, _ANY)
    ] = None,
    rounds: Annotated[int | None, setting("Boosting rounds.", 100, _TREES)] = None,
    max_depth: Annotated[int | None, setting("The most splits to a leaf.", 6, _TREES)] = None,
    max_leaves: Annotated[
        int | None, setting("Grow best first, to this many.", None, _TREES)
    ] = None,
    max_bins: Annotated[int | None, setting("The most bins for one feature.", 255, _TREES)] = None,
    l2: Annotated[float | None, setting("L2 penalty on leaf values.", 1.0, _TREES)] = None,
    l1: Annotated[float | None, setting("L1 penalty on leaf values.", 0.0, _TREES)] = None,
    min_child_weight: Annotated[
        float | None, setting("A child's least hessian sum.", 1.0, _TREES)
    ] = None,
    min_leaf_rows: Annotated[int | None, setting("A child's fewest rows.", 1, _TREES)] = None,
    min_split_gain: Annotated[float | None, setting("A split must gain more.", 0.0, _TREES)] = None,
    subsample: Annotated[float | None, setting("Share of rows per round.", 1.0, _TREES)] = None,
    sampling: Annotated[str | None, setting("uniform or gradient.", "uniform", _TREES)] = None,
    colsample: Annotated[float | None, setting("Share of features per tree.", 1.0, _TREES)] = None,
    colsample_level: Annotated[float | None, setting("The same per depth.", 1.0, _TREES)] = None,
    colsample_node: Annotated[float | None, setting("The same per node.", 1.0, _TREES)] = None,
    monotone: Annotated[list[str] | None, setting("COL=1 or COL=-1.", None, _TREES)] = None,
    interactions: Annotated[list[str] | None, setting("A group: COL,COL.", None, _TREES)] = None,
    layer_by_layer: Annotated[
        bool | None, setting("Boost after each depth.", None, _TREES, "--layer-by-layer")
    ] = None,
    init_model: Annotated[Path | None, option("Trees to add rounds to.", _TREES, "FILE")] = None,
    multiclass: Annotated[
        str | None, setting("Or diagonal_hessian, full_hessian.", "tree_per_class", _LOSSES)
    ] = None,
    class_weight: Annotated[
        list[str] | None, setting("CLASS=FACTOR, or balanced.", None, _LOSSES)
    ] = None,
    quantiles: Annotated[list[str] | None, setting("As in 0.1,0.5,0.9.", 0.5, _LOSSES)] = None,
    huber_delta: Annotated[float | None, setting("Where it turns linear.", 1.0, _LOSSES)] = None,
    tweedie_power: Annotated[float | None, setting("Between 1 and 2.", 1.5, _LOSSES)] = None,
    ndcg_at: Annotated[int | None, setting("The top rows that count.", 10, _LOSSES)] = None,
    hidden: Annotated[list[str] | None, setting("An MLP's widths.", "256,128", _NETS)] = None,
    activation: Annotated[str | None, setting("An MLP's activation.", "relu", _NETS)] = None,
    dropout: Annotated[float | None, setting("An MLP's rate of dropout.", 0.0, _NETS)] = None,
    batch_norm: Annotated[
        bool | None, setting("Normalise an MLP's layers.", None, _NETS, "--batch-norm")
    ] = None,
    embedding_width: Annotated[int | None, setting("For an MLP's categories.", None, _NETS)] = None,
    epochs: Annotated[int | None, setting("Passes over the rows.", 10, _NETS)] = None,
    batch_size: Annotated[int | None, setting("Rows per step.", "by the table", _NETS)] = None,
    micro_batches: Annotated[int | None, setting("Parts of a batch.", "by its size", _NETS)] = None,
    stages: Annotated[int | None, setting("Workers to cut the graph over.", 1, _NETS)] = None,
    schedule: Annotated[str | None, setting("1f1b or gpipe.", "1f1b", _NETS)] = None,
    optimizer: Annotated[
        str | None, setting("sgd, adam, adamw, adamax or adadelta.", "adam", _NETS)
    ] = None,
    momentum: Annotated[float | None, setting("For sgd.", 0.0, _NETS)] = None,
    nesterov: Annotated[bool | None, setting("For sgd.", None, _NETS, "--nesterov")] = None,
    weight_decay: Annotated[
        float | None, setting("Shrinks weights.", "0; adamw's 0.01", _NETS)
    ] = None,
    clip_norm: Annotated[float | None, setting("The largest gradient norm.", None, _NETS)] = None,
    warmup_steps: Annotated[
        int | None, setting("Steps over which the rate rises.", 0, _NETS)
    ] = None,
    decay: Annotated[
        str | None, setting("How the rate falls: cosine or step.", None, _NETS)
    ] = None,
    decay_epochs: Annotated[int | None, setting("Epochs between falls.", None, _NETS)] = None,
    decay_factor: Annotated[float | None, setting("The factor of a fall.", 0.1, _NETS)] = None,
    workers: Workers = None,
    address: Address = None,
    link: Annotated[str | None, setting("Or shared_memory, flight.", "auto", "Cluster")] = None,
    timeout_s: Timeout = None,
    min_workers: MinWorkers = None,
    max_retries: MaxRetries = None,
    tls_dir: Annotated[
        Path | None, option("Certificates for Flight links.", "Cluster", "DIR")
    ] = None,
    threads: Threads = None,
    checkpoint_dir: Annotated[
        str | None, option("Save the state here, and resume from it.", metavar="DIR")
    ] = None,
    checkpoint_every: Annotated[
        int | None, option("Rounds or steps between checkpoints. By default, a minute.")
    ] = None,
    log: Annotated[Path | None, option("Append events as JSON Lines.", metavar="FILE")] = None,
    report: Annotated[
        Path | None, option("Write a page of curves, importances and more.", metavar="FILE.html")
    ] = None,
    tensorboard: Annotated[Path | None, option("Write TensorBoard's logs.", metavar="DIR")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model and save it.

    For example: stampflow train flights.csv --label late --out late.stampflow --valid-fraction 0.2

    Repeat a flag such as --ignore or --valid to give several values.
    """
    flags, began = dict(locals()), time.monotonic()
    from .. import job_spec, progress, training
    from ..tables.table_spec import ColumnNames, TableSpec
    from .flags import choose_settings

    others = *_ROLES, *_OF_TABLES, *_OF_RUNS, *CLUSTER_FLAGS, *_OF_COMMANDS
    given = {n: v for n, v in flags.items() if n not in others and v is not None}
    settings = choose_settings(model, given, init_model)
    labels = ColumnNames(label)
    roles: dict[str, Any] = {
        "weight": weight,
        "offset": offset and ColumnNames(offset),
        "query": query,
    }
    of_tables = {name: flags[name] for name in _OF_TABLES}
    if context.info_name == "plan":
        table = TableSpec(data, labels, **roles, **of_tables)
        with job_spec.borrow_training_data(table, valid, valid_fraction, settings.seed) as tables:
            n_workers = 1 if workers is None else workers
            _print_plan(training.plan(tables, settings, n_workers, threads), as_json)
        return
    if out is None:
        raise SettingError("--out is needed: the file to save the model in")
    check_destinations([out, log, report], [*data, *(valid or ()), *filter(None, [config])])
    with start_cluster(flags) as cluster:
        of_runs = {name: flags[name] for name in _OF_RUNS}
        trained = training.train(
            data, labels, settings, cluster=cluster, **roles, **of_tables, **of_runs
        )
        trained.save(out)
    about = trained.inspect()
    unit = "rounds" if "rounds" in about else "steps"
    shown = "fingerprint", "objective", unit, "rows", "rows_without_label", "metrics", "measured_on"
    result = {name: about[name] for name in shown}
    result |= {
        "workers": workers or 1,
        "recoveries": trained.recoveries,
        "seconds": time.monotonic() - began,
    }
    if as_json:
        print(progress.to_json(result))
        return
    print(
        f"Saved {out}: {about[unit]} {unit} on {about['rows']:,} rows, in {result['seconds']:.1f} s"
    )
    print(f"{about['measured_on']}: {progress.describe_metrics(trained.metrics)}")
    print(f"fingerprint: {trained.fingerprint}")


def _print_plan(about: dict[str, Any], as_json: bool) -> None:
    from ..nets.planning.plan_summary import format_plan
    from ..progress import to_json

    print(to_json(about) if as_json else "\n".join(format_plan(about)))


add_model_commands(app)


@app.command()
def demo() -> None:
    """Predict late flights, in one process and on two Ray workers, and compare the models."""
    from .demo import run_demo

    run_demo()


add_commands(app)


#: The first that fits.
_EXIT_CODES = {SettingError: 2, ClusterError: 3, StampflowError: 1, Exception: 4}


def main() -> None:
    """Only a fault in Stampflow itself, or in the user's Python, shows a traceback."""
    usual_format = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *place: Any, **more: Any) -> str:
        if issubclass(category, StampflowWarning):
            return f"warning: {message}\n"
        return usual_format(message, category, *place, **more)

    warnings.formatwarning = format_warning
    try:
        app(prog_name="stampflow")
    except (StampflowError, MemoryError, OSError) as error:
        problem = (
            f"there is not enough memory. {error}" if isinstance(error, MemoryError) else error
        )
        print(f"error: {problem}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)))
    except Exception:
        traceback.print_exc()
        sys.exit(_EXIT_CODES[Exception])
