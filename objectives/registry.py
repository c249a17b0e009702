"""Finding an objective by its name, and checking that it suits the settings and the labels."""

import math
from collections.abc import Callable, Sequence, Set
from typing import Any

from ..accumulators.exchange import Exchange
from ..core.cpu.threads import ThreadPool
from ..core.errors import DataError, SettingError, list_choices
from ..core.settings import ModelSettings, NotSaved, ObjectiveSettings
from ..tables.limits import MAX_CLASSES, ManyClassesError
from ..tables.schema.kinds import Kind
from ..tables.schema.schema import OWN_LOSS, SURVIVAL, ClassLabel, Column, Target
from ..tables.shards.targets import Targets
from . import own_loss, ranking, regression, survival  # noqa: F401 - importing them registers them.
from .base import OBJECTIVES, Objective
from .classification import SoftBinary
from .gradients import GradientFunction

#: The objectives that "auto" chooses from.
AUTO_OBJECTIVES = "binary", "multiclass", "squared_error"


def find_objective(name: str) -> type[Objective]:
    """Return the objective of this name. "custom" stands for a function of the user's."""
    if name == "custom":
        from .custom import Custom  # Only now: it loads the graph library.

        return Custom
    return OBJECTIVES[name]


def list_objectives() -> list[str]:
    """Return the names that the setting `objective` takes."""
    return ["auto", *(name for name in OBJECTIVES if name not in ("custom", "gradients", OWN_LOSS))]


def make_objective(
    target: Target, settings: ObjectiveSettings, rows: Targets, exchange: Exchange, pool: ThreadPool
) -> Objective:
    """Return the target's objective, bound to this rank's rows."""
    kind = SoftBinary if target.is_soft else find_objective(target.objective)
    return kind(target, settings, rows, exchange, pool)


def check_objective(settings: ObjectiveSettings) -> None:
    """Refuse an unknown objective, or the settings of another one. A function is traced."""
    objective = settings.objective
    if callable(objective):
        object.__setattr__(settings, "objective", _wrap_function(objective))
    elif objective not in list_objectives():
        hint = list_choices(str(objective), list_objectives())
        raise SettingError(f"there is no objective {objective!r}; {hint}")
    for owner, other in OBJECTIVES.items():
        for name in other.setting_names if owner != objective else ():
            if getattr(settings, name) != getattr(ObjectiveSettings, name):
                raise SettingError(f"{name} is for objective={owner!r}, not {settings.objective!r}")
    names = {name: None for kind in OBJECTIVES.values() for name in (kind.loss_name, *kind.metrics)}
    _check_metrics(settings, [*names, "loss"], "there is no metric")


def _wrap_function(function: Any) -> Any:
    """Return a function as a `GradientFunction` or a `TracedLoss`, unless it is one."""
    if hasattr(function, "identify"):
        return function
    if found := GradientFunction.recognize(function):
        return found
    from .custom import TracedLoss

    return TracedLoss.trace(function)


def _check_metrics(settings: ObjectiveSettings, names: Sequence[str], refusal: str) -> None:
    for name, metric in settings.metrics.items():
        if isinstance(metric, str) and name not in names:
            raise SettingError(f"{refusal} {name!r}; {list_choices(name, names)}")


def check_target(settings: ModelSettings, target: Target) -> None:
    """Refuse settings that do not suit what is to be predicted."""
    objective, metrics = find_objective(target.objective), list(settings.metrics.values())
    refusal = f"the objective {target.objective!r} has no metric"
    _check_metrics(settings, sorted({objective.loss_name, *objective.metrics}), refusal)
    if callable(settings.metrics.get(objective.loss_name)):
        raise SettingError(f"the loss is called {objective.loss_name}; rename the metric function")
    if settings.positive is not None and _find_positive(settings.positive, target) != 1:
        raise SettingError(f"the positive class must be {target.classes[1]!r} for this model")
    if settings.early_stopping is not None and metrics and isinstance(metrics[0], NotSaved):
        metrics[0]()
    chooses = settings.early_stopping is not None or settings.holds_out
    if chooses and not metrics and not objective.knows_loss:
        raise SettingError(
            f"the objective {settings.objective} gives gradients and no loss, so validation needs "
            'a metric, such as "rmse" or a function of (labels, predictions, weights)'
        )


def store_objective(objective: Any) -> Any:
    """Return the setting `objective` as a JSON value: its name, or a traced function's graph."""
    return objective.store() if callable(objective) else objective


def identify_objective(objective: Any) -> dict[str, Any]:
    """Return what a checkpoint must know of a function. A name is in the schema."""
    return dict(objective.identify()) if callable(objective) else {}


def restore_objective(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    if "gradients" in stored:
        return GradientFunction.restore(stored)
    from .custom import TracedLoss

    return TracedLoss.restore(stored)


def choose_target(
    columns: Sequence[Column],
    settings: ObjectiveSettings,
    labels: Set[str | float] | None,
    *,
    is_float: bool,
) -> Target:
    """Return what a model is to predict, with the objective "auto" resolved.

    `labels` are the distinct values of the first column, or None if they are too many to be
    classes. `is_float` says whether that column's type is a float.
    """
    label, *more_labels = columns
    name = settings.objective_name
    if name == "auto":
        is_two_valued = labels is not None and len(labels) == 2
        if more_labels or (label.kind in (Kind.NUMBER, Kind.TIME) and not is_two_valued):
            name = "squared_error"
        else:
            name = "binary" if is_two_valued else "multiclass"
    objective = find_objective(name)
    if more_labels and not objective.takes_several_labels:
        raise DataError(f"the {name} objective takes one label, not {len(columns)}")
    if name in SURVIVAL and len(columns) > 2:
        raise DataError(f"the {name} objective takes one label or two, not {len(columns)}")
    is_many = label.kind is Kind.NUMBER and (labels is None or len(labels) > 2)
    if name == "binary" and is_many and all(0 <= float(x) <= 1 for x in labels or ()):
        return Target(label, name, (0, 1), is_soft=True)
    if objective.classifies:
        classes = _list_classes(label, name, labels, is_float)
        positive = settings.positive
        if positive is not None and not _find_positive(positive, Target(label, name, classes)):
            classes = classes[::-1]
        names = tuple(c.strip() for c in classes if isinstance(c, str))
        return Target(label, name, classes, class_names=() if names == classes else names)
    if text := next((column for column in columns if column.kind is Kind.TEXT), None):
        raise DataError(f"the label {text.name!r} holds text, and {name} needs numbers")
    return Target(label, name, (), tuple(more_labels), settings.output_quantiles)


def _find_positive(positive: Any, target: Target) -> int:
    """Return the position of a class. Text, as from a flag, can stand for a number or a boolean."""
    if target.objective != "binary":
        raise SettingError(f"positive is for two classes, and the objective is {target.objective}")
    for position, label in enumerate(target.classes):
        spellings = [label, str(label).strip()]
        if not isinstance(label, str):
            spellings += [str(label).lower(), f"{label:g}"]
        if positive in spellings:
            return position
    raise SettingError(
        f"positive is {positive!r}, and the classes of {target.label.name!r} are "
        f"{target.classes[0]!r} and {target.classes[1]!r}"
    )


def _list_classes(
    label: Column, objective: str, labels: Set[str | float] | None, is_float: bool
) -> tuple[ClassLabel, ...]:
    """Return the classes in sorted order, and with the type that they have in the table."""
    what = f"the label {label.name!r}"
    if labels is None or len(labels) > MAX_CLASSES:
        raise ManyClassesError(
            f"{what} has more than {MAX_CLASSES:,} values, too many to be classes; only a Network "
            "takes more, in a column that numbers them from 0"
        )
    kind: Callable[[Any], ClassLabel] = str if label.kind is Kind.TEXT else bool
    if label.kind not in (Kind.TEXT, Kind.BOOLEAN):
        is_whole = all(x == math.floor(x) and abs(x) < 2**63 for x in map(float, labels))
        kind = int if is_whole and not is_float else float
    ordered = sorted(labels, key=lambda x: x.strip() if isinstance(x, str) else x)
    classes = tuple(map(kind, ordered))
    if len(classes) == 1:
        raise DataError(f"{what} has the one value {classes[0]!r}, so there is nothing to classify")
    if objective == "binary" and len(classes) > 2:
        raise DataError(
            f"{what} has {len(classes)} values ({', '.join(map(repr, classes[:5]))}"
            f"{', ...' if len(classes) > 5 else ''}), and the binary objective needs 2"
        )
    return classes


def check_stored_target(target: Target) -> None:
    """Raise `ValueError` or `LookupError` if a saved model's objective does not fit its classes."""
    n_classes, classifies = len(target.classes), find_objective(target.objective).classifies
    fits = n_classes == 2 if target.objective == "binary" else n_classes >= 2
    if not (fits if classifies else n_classes == 0):
        raise ValueError("its objective and its classes do not fit")
    if bool(target.quantiles) != (target.objective == "quantile"):
        raise ValueError("its quantiles are not valid")
