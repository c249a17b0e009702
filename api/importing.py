"""`import_model`: XGBoost's and LightGBM's models as ours."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import pyarrow as pa

from .core.checks import to_python
from .core.errors import ArchiveError, SettingError, StampflowError, list_choices
from .core.files import as_archive_error
from .model import Model
from .tables.schema.schema import ClassLabel
from .trees.interop.foreign import ForeignModel, convert
from .trees.interop.from_lightgbm import read_lightgbm
from .trees.interop.from_xgboost import read_xgboost
from .trees.interop.ubjson import decode_ubjson

#: What reading a damaged file can raise.
_DAMAGE = (
    *(LookupError, TypeError, ValueError, AttributeError),
    *(ArithmeticError, RecursionError, pa.ArrowException),
)


def import_model(
    source: Any,
    *,
    classes: Sequence[ClassLabel] | None = None,
    categories: Mapping[str, Sequence[Any] | None] | None = None,
    missing: float | None = None,
) -> Model:
    """Return trees that XGBoost or LightGBM trained, as a model that predicts what they do.

    What has no equal here raises `SettingError`, which names it. No code in a file can run.

    Args:
        source: The path of XGBoost's JSON or UBJSON, or of LightGBM's text; or a `Booster` or a
            fitted scikit-learn estimator of either.
        classes: What a classifier's 0, 1 and so on stand for. By default, an estimator's own.
        categories: By column, its categories in the order of their codes, where the model does not
            have them. None says that the column holds the codes, or numbers, themselves.
        missing: A number that stands for a missing one, as XGBoost's `missing` does. Give 0 for
            an XGBoost model of sparse matrices. By default, an estimator's own.
    """
    is_file = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_file else f"the {type(source).__name__}"
    if is_file:
        with as_archive_error(f"read {name}"):
            data, rounds = Path(source).read_bytes(), None
    else:
        data, rounds = _save_live(source)
    missing = getattr(source, "missing", None) if missing is None else missing
    if missing is not None and (not isinstance(missing, Real) or math.isinf(missing)):
        raise SettingError(f"missing must be a finite number, not {missing!r}")
    classes = getattr(source, "classes_", None) if classes is None else classes
    try:
        foreign = _name_categories(_read(data, name, rounds), categories or {})
        schema, ensemble, settings = convert(
            foreign,
            None if classes is None else list(map(to_python, classes)),
            None if missing is None or math.isnan(missing) else float(missing),
        )
    except StampflowError:
        raise
    except _DAMAGE as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ArchiveError(f"{name} is not a sound model: {problem}") from error
    return Model(schema, ensemble, settings, {"metrics": {}, "imported_from": foreign.library})


def _save_live(source: Any) -> tuple[bytes, int | None]:
    """Return a booster's or an estimator's file, and the rounds that it predicts with."""
    if hasattr(source, "get_booster"):
        best = getattr(source, "best_iteration", None)
        return _save_live(source.get_booster())[0], None if best is None else best + 1
    if hasattr(source, "save_raw"):
        return bytes(source.save_raw("ubj")), None
    if hasattr(booster := getattr(source, "booster_", source), "model_to_string"):
        return booster.model_to_string().encode(), None
    raise SettingError(
        "source must be a path, or a booster or a fitted estimator of XGBoost or LightGBM, not a "
        f"{type(source).__name__}"
    )


def _read(data: bytes, name: str, rounds: int | None) -> ForeignModel:
    if re.match(rb"tree\r?\n", data):
        return read_lightgbm(data.decode())
    if re.match(rb'\s*\{\s*"', data):
        return read_xgboost(json.loads(data), rounds)
    if re.match(rb"\{[iUIlL#]", data):
        return read_xgboost(decode_ubjson(data), rounds)
    raise ArchiveError(
        f"{name} is not XGBoost's JSON or UBJSON, nor LightGBM's text. If it is a pickle or in "
        "XGBoost's old binary format, load it with its library and pass the booster"
    )


def _name_categories(model: ForeignModel, given: Any) -> ForeignModel:
    """Return the model with the user's categories, which settle any doubt about them."""
    if not isinstance(given, Mapping) or any(isinstance(x, str | Real) for x in given.values()):
        raise SettingError(f'categories must be such as {{"city": ["Oslo"]}}, not {given!r}')
    names, categories, doubts = model.list_names(), dict(model.categories), dict(model.doubts)
    for column, values in given.items():
        if column not in names:
            hint = list_choices(str(column), names)
            raise SettingError(f"categories lists {column!r}, which is not a feature; {hint}")
        doubts.pop(position := names.index(column), None)
        if values is not None:
            categories[position] = list(map(to_python, values))
    return replace(model, categories=categories, doubts=doubts)
