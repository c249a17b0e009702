"""K-fold cross-validation."""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .actors.families import Settings
from .cluster import Cluster
from .cluster.driver import Callback
from .core.checks import check_integer
from .core.errors import DataError, SettingError, StampflowError
from .core.hashing import derive_key
from .core.public import public
from .dataset import choose_cluster
from .model import Model
from .progress import describe_metrics, say
from .tables.shards.row_split import RowSplit
from .tables.table_spec import TableSpec
from .training import borrow_training_data, check_share, resolve_settings, train

_STOPPING_SHARE = 0.1


@public
@dataclass(frozen=True)
class CrossValidation:
    """What `cross_validate` returns. Model k was trained on all the folds but fold k."""

    models: tuple[Model, ...]

    @property
    def metrics(self) -> dict[str, list[float]]:
        """For each metric, its value on each held-out fold."""
        by_fold = [model.metrics for model in self.models]
        return {name: [metrics[name] for metrics in by_fold] for name in by_fold[0]}

    @property
    def mean(self) -> dict[str, float]:
        """Over the folds, which count alike. It is NaN if the metric is undefined on one."""
        return {name: statistics.fmean(values) for name, values in self.metrics.items()}

    @property
    def std(self) -> dict[str, float]:
        """The sample standard deviation over the folds."""
        return {
            name: statistics.stdev(values) if all(map(math.isfinite, values)) else math.nan
            for name, values in self.metrics.items()
        }

    def __repr__(self) -> str:
        std = self.std
        figures = ", ".join(f"{n} {mean:.6g} (std {std[n]:.2g})" for n, mean in self.mean.items())
        return f"<stampflow.CrossValidation: {len(self.models)} folds, {figures}>"


def cross_validate(
    data: Any,
    label: Any = None,
    model: "Settings | None" = None,
    *,
    folds: int = 5,
    seed: int = 0,
    cluster: Cluster | None = None,
    weight: Any = None,
    offset: Any = None,
    query: Any = None,
    ignore: Sequence[str | int] | str = (),
    categorical: Sequence[str | int] | str = (),
    drop_missing_labels: bool = False,
    early_stopping: int | None = None,
    valid_fraction: float | None = None,
    callbacks: Sequence[Callback] | Callback = (),
    threads: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    log: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> CrossValidation:
    """Train a model for each fold on the other folds, and measure it on that one.

    A hash of `seed` and a row's position in the table, or of its query, decides its fold. So the
    result is the same on any workers, and for any cut of the table into files. The keywords that
    are not listed here are those of `train`.

    Args:
        folds: They are of about equal size, and are not stratified.
        seed: Seeds the folds only, so that models of any seed can be compared on the same ones.
        early_stopping: It watches a part of each model's own rows, not the fold that scores it.
        valid_fraction: The size of that part; by default a tenth.
        checkpoint_dir: Each fold has a folder in it.
    """
    folds, seed = check_integer("folds", folds, 2, 10_000), check_integer("seed", seed, 0)
    settings = resolve_settings(model, early_stopping)
    table = TableSpec(data, label, weight, offset, query, ignore, categorical, drop_missing_labels)
    if valid_fraction is not None and settings.early_stopping is None:
        raise SettingError("valid_fraction is for early_stopping; the folds give the metrics")
    share = check_share(_STOPPING_SHARE if valid_fraction is None else valid_fraction)
    cluster, models = choose_cluster(data, cluster), list[Model]()
    with borrow_training_data(table) as whole:
        for fold in range(folds):
            valid = held_out = RowSplit(seed, fold / folds, (fold + 1) / folds)
            if settings.early_stopping is not None:
                valid = RowSplit(
                    derive_key(seed, "early stopping", fold), 0.0, share, without=held_out
                )
            try:
                trained = train(
                    whole.train,
                    model=settings,
                    valid=valid,
                    callbacks=callbacks,
                    cluster=cluster,
                    threads=threads,
                    checkpoint_dir=_name_folder(checkpoint_dir, fold),
                    checkpoint_every=checkpoint_every,
                    log=log,
                    quiet=quiet,
                )
                if valid is not held_out:
                    metrics = trained._evaluate(whole.train, cluster, threads, rows=held_out)
                    trained._run = {**trained._run, "metrics": metrics}
            except StampflowError as error:
                error.add_note(f"This was in fold {fold + 1} of {folds}.")
                raise
            models.append(trained)
            if trained.metrics.keys() != models[0].metrics.keys():
                raise DataError(
                    f"the labels lead to the objective {models[0].objective} in fold 1 and to "
                    f"{trained.objective} in fold {fold + 1}; name the objective in the model"
                )
            if not quiet:
                say(f"Fold {fold + 1} of {folds}: {describe_metrics(trained.metrics)}")
    return CrossValidation(tuple(models))


def _name_folder(root: Any, fold: int) -> Any:
    """Return a fold's checkpoint folder. What is no location is left for training to refuse."""
    if not isinstance(root, str | os.PathLike):
        return root
    text = os.fspath(root)
    path, mark, options = text.partition("?") if "://" in text else (text, "", "")
    return f"{os.path.join(path, f'fold-{fold + 1}')}{mark}{options}"
