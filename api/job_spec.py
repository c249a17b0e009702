"""From the arguments of `train` to the `JobSpec` that the driver carries out."""

import contextlib
import dataclasses
import inspect
import numbers
from typing import Any

from .cluster.courses import Settings, name_objective
from .cluster.driver import Callback, JobSpec
from .cluster.training_data import TrainingData
from .core.errors import SettingError, warn
from .model import Model
from .tables.formats.sources import is_location
from .tables.labelled import Labelled
from .tables.schema.schema import BASIC_OBJECTIVES
from .tables.shards.row_split import RowSplit
from .trees import BoostedTrees
from .trees.model.ensemble import Ensemble


def resolve_settings(model: "Settings | None", early_stopping: int | None) -> Settings:
    """Return the settings that the keywords `model` and `early_stopping` amount to."""
    settings = BoostedTrees() if model is None else model
    if not isinstance(settings, BoostedTrees):
        from .nets import MLP, Network

        if not isinstance(settings, MLP | Network):
            raise SettingError(
                f"model must be settings such as BoostedTrees() or MLP(), not {model!r}"
            )
    if early_stopping is None:
        return settings
    if settings.early_stopping not in (None, early_stopping):
        raise SettingError(
            f"early_stopping is {early_stopping} here and {settings.early_stopping} in the model"
        )
    return dataclasses.replace(settings, early_stopping=early_stopping)


def gather_inputs(
    table: Labelled, valid: Any, ignore: Any, categorical: Any, drop_missing_labels: bool
) -> TrainingData:
    if table.label is None:
        raise SettingError("label must be a column's name or an array, not None")
    lists = _as_list("ignore", ignore), _as_list("categorical", categorical)
    return TrainingData(table, _as_labelled(valid), *lists, drop_missing_labels)


def hold_out(inputs: TrainingData, fraction: Any, seed: int) -> TrainingData:
    """Move this share of the training rows to a validation table, unless it is None."""
    if fraction is None:
        return inputs
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
        raise SettingError(f"valid_fraction must be above 0 and below 1, not {fraction!r}")
    if inputs.valid is not None:
        raise SettingError("give valid (--valid) or valid_fraction (--valid-fraction), not both")
    kept, held = (
        dataclasses.replace(inputs.train, rows=RowSplit(seed, 0.0, float(fraction), inside))
        for inside in (False, True)
    )
    return dataclasses.replace(inputs, train=kept, valid=held)


def make_order(
    inputs: TrainingData, settings: Settings, first: Model | None, callbacks: Any
) -> JobSpec:
    """Check that these go together. `first` is a model to go on from."""
    offset, query = inputs.train.offset, inputs.train.query
    if settings.early_stopping is not None and inputs.valid is None:
        raise SettingError(
            "early_stopping needs a validation table: pass valid (--valid) or valid_fraction "
            "(--valid-fraction)"
        )
    order = JobSpec(inputs, settings, callbacks=_check_callbacks(callbacks))
    if first is not None:
        order = _go_on_from(first, order)
    elif (settings.objective == "lambdarank") != (query is not None):
        raise SettingError('objective="lambdarank" and query (--query) go together')
    if offset is not None and not isinstance(settings, BoostedTrees):
        raise SettingError("offset is for trees; a Network can add a column to its own scores")
    return order


def _check_callbacks(given: Any) -> list[Callback]:
    callbacks = list(given) if isinstance(given, list | tuple) else [given]
    if not all(map(callable, callbacks)):
        raise SettingError(f"callbacks must be functions of (step, losses), not {given!r}")
    for callback in callbacks:
        try:
            with contextlib.suppress(ValueError):  # A built-in may have no signature.
                inspect.signature(callback).bind(0, {})
        except TypeError:
            raise SettingError(f"the callback {callback!r} must take (step, losses)") from None
    return callbacks


def _go_on_from(first: Any, order: JobSpec) -> JobSpec:
    settings, earlier = order.settings, getattr(first, "_learned", None)
    if not isinstance(earlier, Ensemble) or not isinstance(settings, BoostedTrees):
        raise SettingError(f"init_model and model must both be trees, unlike {first!r}")
    before, now = name_objective(first.settings), name_objective(settings)
    allowed = first.objective, "auto" if first.objective in BASIC_OBJECTIVES else None
    if now[0] not in allowed or before[1] != now[1]:
        more = f" and the quantiles {before[1]}" * (first.objective == "quantile")
        raise SettingError(f"init_model has the objective {first.objective!r}{more}; ask for that")
    if order.inputs.train.query is not None and first.objective != "lambdarank":
        raise SettingError('objective="lambdarank" and query (--query) go together')
    kept = first.settings.monotone or {}
    if any(way and kept.get(name) != way for name, way in (settings.monotone or {}).items()):
        warn("monotone binds only the new trees, so the model as a whole may not be monotone")
    inputs = dataclasses.replace(order.inputs, schema=first._schema)
    return dataclasses.replace(order, inputs=inputs, earlier=earlier)


def _as_labelled(valid: Any) -> Labelled | None:
    if isinstance(valid, list) and any(isinstance(item, tuple) for item in valid):
        raise SettingError("valid takes one (data, label), not a list of them")
    if isinstance(valid, tuple) and not all(map(is_location, valid)):
        if not 2 <= len(valid) <= 5:
            raise SettingError("valid must be a table, or (data, label[, weight, offset, query])")
        return Labelled(*valid)
    return None if valid is None else Labelled(valid)


def _as_list(keyword: str, columns: Any) -> list[str | int]:
    try:
        return [] if columns is None else [columns] if isinstance(columns, str) else list(columns)
    except TypeError:
        raise SettingError(f"{keyword} must be a list of columns, not {columns!r}") from None
