"""K-fold cross-validation."""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .actors.families import Settings
from .cluster import Cluster
from .cluster.driver import Callback
from .cluster.loading import score_fold
from .core.checks import check_integer
from .core.cpu.jit import Array, Ints
from .core.errors import SettingError, StampflowError
from .core.files import as_archive_error, write_atomically
from .core.hashing import derive_key
from .core.peer_keywords import checks_keywords
from .core.public import public
from .dataset import choose_cluster, collect_stream
from .model import Model
from .progress import describe_metrics, say
from .tables.schema.schema import ClassLabel
from .tables.shards.row_split import RowSplit
from .tables.table_spec import TableSpec
from .tables.writing import encode_csv, encode_csv_header, is_parquet_path
from .training import resolve_settings, train
from .validation import borrow_training_data, check_share, check_split

_STOPPING_SHARE = 0.1


@public
@dataclass(frozen=True)
class CrossValidation:
    """What `cross_validate` returns. Model k was measured on fold k, and not trained on it."""

    models: tuple[Model, ...]
    #: Each row's values, or (rows, classes) probabilities, from the model that did not see it. They
    #: are in the table's order, and NaN for the earliest rows of a split by time.
    predictions: Any = field(default=None, compare=False)
    #: Each row's fold, counted from 0, or -1 if it has none.
    folds: Any = field(default=None, compare=False)

    @property
    def classes(self) -> list[ClassLabel] | None:
        """The classes, in the order of the columns of `predictions`."""
        return self.models[0].classes

    @property
    def metrics(self) -> dict[str, list[float]]:
        """For each metric, its value on each held-out fold."""
        by_fold = [model.metrics for model in self.models]
        return {name: [metrics[name] for metrics in by_fold] for name in by_fold[0]}

    @property
    def mean(self) -> dict[str, float]:
        """Each metric's unweighted mean over the folds, or NaN if it is undefined on one."""
        return {name: statistics.fmean(values) for name, values in self.metrics.items()}

    @property
    def std(self) -> dict[str, float]:
        """Each metric's sample standard deviation over the folds."""
        return {
            name: statistics.stdev(values) if all(map(math.isfinite, values)) else math.nan
            for name, values in self.metrics.items()
        }

    def __repr__(self) -> str:
        std = self.std
        figures = ", ".join(f"{n} {mean:.6g} (std {std[n]:.2g})" for n, mean in self.mean.items())
        return f"<stampflow.CrossValidation: {len(self.models)} folds, {figures}>"


@checks_keywords
def cross_validate(
    data: Any,
    label: Any = None,
    model: "Settings | None" = None,
    *,
    folds: int = 5,
    split: str = "random",
    by: Any = None,
    seed: int = 0,
    cluster: Cluster | None = None,
    weight: Any = None,
    offset: Any = None,
    query: Any = None,
    ignore: Sequence[str | int] | str = (),
    categorical: Sequence[str | int] | str = (),
    drop_missing_labels: bool = False,
    early_stopping: int | None = None,
    metric: Any = None,
    positive: Any = None,
    valid_fraction: float | None = None,
    callbacks: Sequence[Callback] | Callback = (),
    threads: int | None = None,
    device: str | None = None,
    memory_limit: int | str | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    log: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> CrossValidation:
    """Train a model for each fold on the other folds, and measure it on that one.

    The result is the same on any workers, and for any cut of the table into files. The keywords
    that are not listed here are those of `train`.

    Args:
        folds: The number of folds, which are of about equal size.
        split: "random", which keeps queries whole; "stratified"; "group", which keeps the rows of
            one `by` together; or "time", where each model trains on the rows before its fold.
        by: A column's name, or an array. "stratified" takes the label by default.
        seed: Seeds the folds only, so that models of any seed can be compared on the same ones.
        early_stopping: It watches a part of each model's own rows, not the fold that scores it.
        valid_fraction: The size of that part; by default a tenth.
        checkpoint_dir: Each fold has a folder in it.
    """
    folds, seed = check_integer("folds", folds, 2, 10_000), check_integer("seed", seed, 0)
    shared = {"early_stopping": early_stopping, "metric": metric, "positive": positive}
    settings = resolve_settings(model, **shared)
    check_split(split, by)
    table = TableSpec(data, label, weight, offset, query, ignore, categorical, drop_missing_labels)
    # No choice may be made on the rows that score a model.
    needs_own = settings.early_stopping is not None or settings.holds_out
    if valid_fraction is not None and not needs_own:
        raise SettingError("valid_fraction is for early_stopping; the folds give the metrics")
    share = check_share(_STOPPING_SHARE if valid_fraction is None else valid_fraction)
    cluster, models = choose_cluster(data, cluster), list[Model]()
    every_row, scored = RowSplit(seed, 0.0, 1.0, kind=split, by=by), []
    with borrow_training_data(collect_stream(table)) as whole:
        for fold in range(folds):
            held_out, valid = _plan_fold(every_row, fold, folds, share)
            valid = valid if needs_own else held_out
            try:
                trained = train(
                    whole.train,
                    model=settings,
                    valid=valid,
                    callbacks=callbacks,
                    cluster=cluster,
                    threads=threads,
                    device=device,
                    memory_limit=memory_limit,
                    spill_dir=spill_dir,
                    checkpoint_dir=_name_folder(checkpoint_dir, fold),
                    checkpoint_every=checkpoint_every,
                    log=log,
                    quiet=quiet,
                )
                metrics, n_rows, *rows = trained._run_on(
                    whole.train, cluster, threads, score_fold, held_out
                )
                trained._run = {**trained._run, "metrics": metrics}
                scored.append(rows)
            except StampflowError as error:
                error.add_note(f"This was in fold {fold + 1} of {folds}.")
                raise
            models.append(trained)
            if not quiet:
                say(f"Fold {fold + 1} of {folds}: {describe_metrics(trained.metrics)}")
    return CrossValidation(tuple(models), *_join_predictions(models[0], n_rows, scored))


def _plan_fold(whole: RowSplit, fold: int, n_folds: int, share: float) -> tuple[RowSplit, RowSplit]:
    """Return the rows of a fold, and the `share` of the other rows that early stopping watches.

    The `without` of each is the rows that are kept from training too.
    """
    if whole.kind == "time":  # The first of one more parts only trains.
        low, high = (fold + 1) / (n_folds + 1), (fold + 2) / (n_folds + 1)
        held_out = replace(whole, low=low, high=high, without=replace(whole, low=high))
        later = replace(whole, low=low)
        return held_out, replace(whole, low=low - share * low, high=low, without=later)
    held_out = replace(whole, low=fold / n_folds, high=(fold + 1) / n_folds)
    seed = derive_key(whole.seed, "early stopping", fold)
    return held_out, replace(whole, seed=seed, high=share, without=held_out)


def _join_predictions(model: Model, n_rows: int, scored: list[Any]) -> tuple[Array, Ints]:
    """Return each row's prediction and its fold, given each fold's positions and scores."""
    predictions = np.full((n_rows, len(model.classes or scored[0][1])), np.nan)
    folds = np.full(n_rows, -1)
    for fold, (positions, scores) in enumerate(scored):
        folds[positions], predictions[positions] = fold, model._link_function.inverse(scores).T
    return predictions if predictions.shape[1] > 1 else predictions[:, 0], folds


def _name_folder(root: Any, fold: int) -> Any:
    """Return a fold's checkpoint folder. What is no location is left for training to refuse."""
    if not isinstance(root, str | os.PathLike):
        return root
    text = os.fspath(root)
    path, mark, options = text.partition("?") if "://" in text else (text, "", "")
    return f"{os.path.join(path, f'fold-{fold + 1}')}{mark}{options}"


def write_predictions(result: CrossValidation, path: os.PathLike[str]) -> None:
    """Write each row's fold and predictions, as Parquet if the name says so, and else as CSV."""
    target, outputs = result.models[0]._schema.target, np.atleast_2d(result.predictions.T)
    names = [f"probability_{label}" for label in target.class_texts]
    names = names or [f"prediction_{name}" for name in target.output_names]
    columns = [pa.array(array, mask=result.folds < 0) for array in (result.folds, *outputs)]
    table = pa.table(columns, ["fold", *(names if len(names) > 1 else ["prediction"])])
    with as_archive_error(f"write {path}"), write_atomically(path) as file:
        if is_parquet_path(path):
            pq.write_table(table, file)
        else:
            file.writelines([encode_csv_header(table.column_names), encode_csv(columns)])
