"""From the arguments of `train` to the `JobSpec` that the driver carries out."""

import contextlib
import dataclasses
import inspect
import numbers
from collections.abc import Iterator
from typing import Any

from .actors.families import Settings, find_family
from .cluster.driver import Callback, JobSpec
from .cluster.loading import TrainingData
from .core.errors import SettingError
from .core.settings import ObjectiveSettings
from .dataset import borrow_dataset
from .model import Model
from .objectives.registry import AUTO_OBJECTIVES, find_objective
from .tables.formats.sources import is_location
from .tables.shards.row_split import RowSplit
from .tables.table_spec import TableSpec
from .trees import BoostedTrees


def resolve_settings(model: "Settings | None", early_stopping: int | None) -> Settings:
    """Return the settings that the keywords `model` and `early_stopping` amount to."""
    settings = BoostedTrees() if model is None else model
    if not isinstance(settings, ObjectiveSettings):
        raise SettingError(f"model must be settings such as BoostedTrees() or MLP(), not {model!r}")
    if early_stopping is None:
        return settings
    if settings.early_stopping not in (None, early_stopping):
        raise SettingError(
            f"early_stopping is {early_stopping} here and {settings.early_stopping} in the model"
        )
    return dataclasses.replace(settings, early_stopping=early_stopping)


@contextlib.contextmanager
def borrow_training_data(
    table: TableSpec, valid: Any = None, valid_fraction: Any = None, seed: int = 0
) -> Iterator[TrainingData]:
    """Yield the datasets that the keywords of `train` stand for. `seed` picks the held-out rows."""
    with contextlib.ExitStack() as stack:
        train = stack.enter_context(borrow_dataset(table))
        if train.table.label is None:
            where = ", and be given to the Dataset" * (train.table is not table)
            raise SettingError(f"label must be a column's name or an array{where}, not None")
        if valid_fraction is None:
            other = None if valid is None else borrow_dataset(_describe_valid(valid))
            yield TrainingData(train, None if other is None else stack.enter_context(other))
            return
        if not isinstance(valid_fraction, numbers.Real) or not 0 < float(valid_fraction) < 1:
            raise SettingError(
                f"valid_fraction must be above 0 and below 1, not {valid_fraction!r}"
            )
        if valid is not None:
            raise SettingError(
                "give valid (--valid) or valid_fraction (--valid-fraction), not both"
            )
        yield TrainingData(train, RowSplit(seed, 0.0, float(valid_fraction)))


def make_job_spec(
    data: TrainingData, settings: Settings, init_model: Model | None, callbacks: Any
) -> JobSpec:
    """Return the job, if these go together."""
    if settings.early_stopping is not None and data.valid is None:
        raise SettingError(
            "early_stopping needs a validation table: pass valid (--valid) or valid_fraction "
            "(--valid-fraction)"
        )
    spec, table = JobSpec(data, settings, callbacks=_check_callbacks(callbacks)), data.train.table
    objective = settings.objective_name
    if init_model is not None:
        _check_init_model(init_model, settings)
        objective = init_model.objective
        spec = dataclasses.replace(
            spec, initial_model=init_model._learned, initial_schema=init_model._schema
        )
    # A model that is continued remembers its query column.
    ranks = objective != "auto" and find_objective(objective).ranks_queries
    if ranks != (table.query is not None) and not (ranks and init_model):
        raise SettingError('objective="lambdarank" and query (--query) go together')
    find_family(settings.family).check_job(
        settings, init_model and init_model.settings, has_offset=table.offset is not None
    )
    return spec


def _check_callbacks(value: Any) -> list[Callback]:
    callbacks = list(value) if isinstance(value, list | tuple) else [value]
    if not all(map(callable, callbacks)):
        raise SettingError(f"callbacks must be functions of (step, losses), not {value!r}")
    for callback in callbacks:
        try:
            with contextlib.suppress(ValueError):  # A built-in may have no signature.
                inspect.signature(callback).bind(0, {})
        except TypeError:
            raise SettingError(f"the callback {callback!r} must take (step, losses)") from None
    return callbacks


def _check_init_model(model: Model, settings: Settings) -> None:
    """Refuse settings of another family or objective than the model that they would continue."""
    if not isinstance(model, Model) or model.settings.family != settings.family:
        raise SettingError(f"init_model and model must both be trees, unlike {model!r}")
    allowed = model.objective, "auto" if model.objective in AUTO_OBJECTIVES else None
    quantiles = model.settings.output_quantiles
    if settings.objective_name not in allowed or settings.output_quantiles != quantiles:
        more = f" and the quantiles {list(quantiles)}" * bool(quantiles)
        raise SettingError(f"init_model has the objective {model.objective!r}{more}; ask for that")


def _describe_valid(valid: Any) -> TableSpec:
    if isinstance(valid, list) and any(isinstance(item, tuple) for item in valid):
        raise SettingError("valid takes one (data, label), not a list of them")
    if isinstance(valid, tuple) and not all(map(is_location, valid)):
        if not 2 <= len(valid) <= 5:
            raise SettingError("valid must be a table, or (data, label[, weight, offset, query])")
        return TableSpec(*valid)
    return TableSpec(valid)
