"""The command line. Results go to standard output; progress and errors to standard error.

Each command imports what it needs when it runs, so that `--help` is quick.
"""

import contextlib
import sys
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from . import __version__
from .core.errors import ClusterError, SettingError, StampflowError, StampflowWarning
from .core.files import check_writable

app = typer.Typer(
    help="Train models on tables, with the same result on any number of workers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _option(text: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, metavar=metavar)


Data = Annotated[list[str], typer.Argument(help="CSV or Parquet files, folders, globs or URIs.")]
ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that train wrote.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Threads = Annotated[int | None, _option("Threads per process. By default, the CPUs granted.")]
DropMissing = Annotated[
    bool, typer.Option("--drop-missing-labels", help="Leave out and count rows with no label.")
]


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


@app.command()
def train(
    data: Data,
    label: Annotated[str, _option("The column to predict.", metavar="COL")],
    out: Annotated[Path, _option("Where to save the model.", metavar="FILE")],
    model: Annotated[str, _option("The kind of model.")] = "trees",
    valid: Annotated[list[str] | None, _option("A table to measure on.", "Data", "DATA")] = None,
    weight: Annotated[str | None, _option("The column of row weights.", "Data", "COL")] = None,
    ignore: Annotated[list[str] | None, _option("A column to leave out.", "Data", "COL")] = None,
    categorical: Annotated[
        list[str] | None, _option("A column to read as categories.", "Data", "COL")
    ] = None,
    drop_missing_labels: DropMissing = False,
    objective: Annotated[str, _option("binary, multiclass or squared_error.", "Trees")] = "auto",
    rounds: Annotated[int, _option("Boosting rounds.", "Trees")] = 100,
    learning_rate: Annotated[float, _option("Scales each tree.", "Trees")] = 0.1,
    max_depth: Annotated[int, _option("The most splits from root to leaf.", "Trees")] = 6,
    max_bins: Annotated[int, _option("The most bins for one feature.", "Trees")] = 255,
    l2: Annotated[float, _option("L2 penalty on leaf values.", "Trees")] = 1.0,
    l1: Annotated[float, _option("L1 penalty on leaf values.", "Trees")] = 0.0,
    min_child_weight: Annotated[float, _option("A child's least hessian sum.", "Trees")] = 1.0,
    min_split_gain: Annotated[float, _option("A split must gain more.", "Trees")] = 0.0,
    subsample: Annotated[float, _option("Share of rows per round.", "Trees")] = 1.0,
    colsample: Annotated[float, _option("Share of features per tree.", "Trees")] = 1.0,
    seed: Annotated[int, _option("Seeds every random choice.", "Trees")] = 0,
    early_stopping: Annotated[
        int | None, _option("Stop after this many rounds with no better --valid loss.", "Trees")
    ] = None,
    workers: Annotated[int | None, _option("Train on this many Ray actors.", "Cluster")] = None,
    address: Annotated[str | None, _option("Join the Ray at host:port.", "Cluster")] = None,
    link: Annotated[str, _option("auto, shared_memory or flight.", "Cluster")] = "auto",
    timeout_s: Annotated[float, _option("Seconds until a silent worker is lost.", "Cluster")] = 30,
    threads: Threads = None,
    log: Annotated[Path | None, _option("Append events as JSON Lines.", metavar="FILE")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model and save it. Repeat --valid, --ignore and --categorical to give several."""
    flags, began = locals(), time.monotonic()
    from . import BoostedTrees, Cluster, progress, training

    if model != "trees":
        raise SettingError(f"there is no model {model!r}; the choice is 'trees'")
    if address is not None and workers is None:
        raise SettingError("--address needs --workers, the number of workers to start there")
    settings = BoostedTrees(**{name: flags[name] for name in BoostedTrees.__dataclass_fields__})
    _check_destinations([out, log], [*data, *(valid or ())])
    with contextlib.ExitStack() as stack:
        cluster = None
        if workers is not None:
            if not quiet:
                progress.say(f"Starting {workers} worker(s) on {address or 'a private Ray'}.")
            cluster = Cluster(workers, threads, address, link=link, timeout_s=timeout_s)
            stack.enter_context(cluster)
        keywords = "valid", "weight", "ignore", "categorical", "drop_missing_labels", "threads"
        given = {name: flags[name] for name in keywords}
        trained = training.train(
            data, label, settings, cluster=cluster, log=log, quiet=quiet, **given
        )
        trained.save(out)
    about = trained.inspect()
    shown = "fingerprint", "objective", "rounds", "rows", "rows_without_label", "metrics"
    result = {name: about[name] for name in (*shown, "measured_on")}
    result |= {"workers": workers or 1, "recoveries": 0, "seconds": time.monotonic() - began}
    if as_json:
        print(progress.to_json(result))
        return
    size = f"{about['rounds']} rounds on {about['rows']:,} rows"
    print(f"Saved {out}: {size}, in {result['seconds']:.1f} s")
    print(f"{about['measured_on']}: {progress.describe_metrics(trained.metrics)}")
    print(f"fingerprint: {trained.fingerprint}")


@app.command()
def predict(
    model: ModelFile,
    data: Data,
    out: Annotated[Path, _option("A .parquet file, or else CSV.", metavar="FILE")],
    threads: Threads = None,
) -> None:
    """Write each row's prediction, and a classifier's probabilities, in the order of the rows."""
    from .model import load
    from .predictions import write_predictions

    trained = load(model)
    _check_destinations([out], [model, *data])
    print(f"Wrote {write_predictions(trained, data, out, threads):,} rows to {out}")


@app.command()
def evaluate(
    model: ModelFile,
    data: Data,
    label: Annotated[str | None, _option("If not the one trained on.", metavar="COL")] = None,
    weight: Annotated[str | None, _option("If not the one trained with.", metavar="COL")] = None,
    drop_missing_labels: DropMissing = False,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model on a table with labels."""
    from .model import load
    from .progress import describe_metrics, to_json

    metrics = load(model).evaluate(
        data, label, weight=weight, drop_missing_labels=drop_missing_labels, threads=threads
    )
    print(to_json(metrics) if as_json else describe_metrics(metrics))


@app.command()
def inspect(model: ModelFile, as_json: AsJson = False) -> None:
    """Show what a model is, and how it was trained."""
    from .model import load
    from .progress import to_json

    about = load(model).inspect()
    if as_json:
        print(to_json(about))
        return
    features = about.pop("features")
    for name, value in about.items():
        if isinstance(value, dict):
            value = ", ".join(f"{key}={item}" for key, item in value.items())
        print(f"{name:<19}{value}")
    width = max(len("feature"), *(len(feature["name"]) for feature in features))
    print(f"\n{'feature':<{width}}  {'kind':<8}{'splits':>8}  categories")
    for f in features:
        line = f"{f['name']:<{width}}  {f['kind']:<8}{f['splits']:>8}  {f.get('categories', '')}"
        print(line.rstrip())


@app.command()
def demo() -> None:
    """Predict late flights, in one process and on two Ray workers, and compare the models."""
    from .demo import run_demo

    run_demo()


def _check_destinations(outputs: list[Path | None], inputs: list[Any]) -> None:
    from .tables.files import find_files

    taken = {Path(file.path).resolve() for location in inputs for file in find_files(location)}
    for path in filter(None, outputs):
        check_writable(path)
        if path.resolve() in taken:
            raise SettingError(f"cannot write {path}: this command also uses it for something else")
        taken.add(path.resolve())


def main() -> None:
    """Exit with 2 for a wrong setting, 3 for a cluster's failure, and 1 for any other error."""
    usual_format = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *place: Any, **more: Any) -> str:
        if issubclass(category, StampflowWarning):
            return f"warning: {message}\n"
        return usual_format(message, category, *place, **more)

    warnings.formatwarning = format_warning
    try:
        app(prog_name="stampflow")
    except StampflowError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(
            2 if isinstance(error, SettingError) else 3 if isinstance(error, ClusterError) else 1
        )
