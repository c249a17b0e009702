"""From the command line's flags to a model's settings."""

import csv
import dataclasses
import os
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..core.errors import SettingError, StampflowError, list_choices

if TYPE_CHECKING:
    from ..actors.families import Settings
    from ..nets import Optimizer

_Fields = TypeVar("_Fields", bound="Settings | Optimizer")
_RATE_FLAGS = "learning_rate", "warmup_steps", "decay", "decay_epochs", "decay_factor"
_OPTIMIZER_FLAGS = "optimizer", "momentum", "nesterov", "weight_decay"


def choose_settings(model: str, flags: Mapping[str, Any], init_model: Path | None) -> "Settings":
    """`flags` has those that were given. They override the settings of a model from a file."""
    from ..model import load
    from ..trees import BoostedTrees

    settings: Settings = BoostedTrees() if model == "trees" else _find_model(model)
    if model == "trees" and init_model is not None:
        settings = load(init_model).settings
    given = dict(flags)
    if isinstance(settings, BoostedTrees):
        given |= {name: read(given[name]) for name, read in _TREE_READERS.items() if name in given}
    else:
        own = {name: given.pop(name) for name in (*_RATE_FLAGS, *_OPTIMIZER_FLAGS) if name in given}
        given["optimizer"] = _choose_optimizer(settings.optimizer, own)
        if "hidden" in given:
            given["hidden"] = _read_widths(given["hidden"])
    return _override(settings, given)


def _spell(name: str) -> str:
    return "--" + name.replace("_", "-")


def _override(settings: _Fields, flags: Mapping[str, Any]) -> _Fields:
    known = {field.name for field in dataclasses.fields(settings)}
    if unknown := [_spell(name) for name in flags if name not in known]:
        raise SettingError(f"{type(settings).__name__} has no use for {', '.join(unknown)}")
    return dataclasses.replace(settings, **flags)


def _read_widths(texts: list[str]) -> list[int]:
    try:
        return [int(word) for text in texts for word in text.replace(",", " ").split()]
    except ValueError:
        raise SettingError(f"--hidden lists widths, as in 256,128, not {texts}") from None


def _read_pairs(flag: str, texts: list[str], read: Callable[[str], float]) -> dict[str, float]:
    try:
        pairs = [text.rsplit("=", 1) for text in texts]
        by_name = {name: read(number) for name, number in pairs}
    except ValueError:
        by_name = {}
    if len(by_name) != len(texts):
        raise SettingError(f"{flag} takes NAME=NUMBER, once for each name, not {texts}")
    return by_name


def _read_quantiles(texts: list[str]) -> list[float]:
    try:
        return [float(word) for text in texts for word in text.split(",")]
    except ValueError:
        raise SettingError(f"--quantiles lists numbers, as in 0.1,0.9, not {texts}") from None


_TREE_READERS: dict[str, Callable[[Any], Any]] = {
    "objective": lambda text: _find_name(text) if ".py:" in text else text,
    "quantiles": _read_quantiles,
    "monotone": lambda texts: _read_pairs("--monotone", texts, int),
    "interactions": lambda texts: list(csv.reader(texts)),
    "class_weight": lambda texts: (
        texts[0] if texts == ["balanced"] else _read_pairs("--class-weight", texts, float)
    ),
}


def _choose_optimizer(optimizer: Any, flags: dict[str, Any]) -> Any:
    from ..nets.lr_schedules import Cosine, StepDecay, Warmup
    from ..nets.optimizers import OPTIMIZERS

    if (name := flags.pop("optimizer", None)) is not None:
        if name.lower() not in OPTIMIZERS:
            raise SettingError(f"there is no optimizer {name!r}; {list_choices(name, OPTIMIZERS)}")
        optimizer = OPTIMIZERS[name.lower()]()  # type: ignore[call-arg]
    rate = optimizer.rate
    start = flags.pop("learning_rate", rate.rate), flags.pop("warmup_steps", rate.warmup_steps)
    decay = flags.pop("decay", None)
    if decay == "step":
        if "decay_epochs" not in flags:
            raise SettingError("--decay step needs --decay-epochs")
        steps = {
            "every_epochs": flags.pop("decay_epochs"),
            "factor": flags.pop("decay_factor", 0.1),
        }
        rate = StepDecay(*start, **steps)
    elif decay == "cosine":
        rate = Cosine(*start)
    elif decay is not None:
        raise SettingError(
            f"there is no decay {decay!r}; {list_choices(decay, ('cosine', 'step'))}"
        )
    elif type(rate) is Warmup and not start[1]:
        rate = start[0]
    else:
        rate = dataclasses.replace(rate, rate=start[0], warmup_steps=start[1])
    if flags.keys() & {"decay_epochs", "decay_factor"}:
        raise SettingError("--decay-epochs and --decay-factor are for --decay step")
    return _override(optimizer, flags | {"learning_rate": rate})


def _find_model(model: str) -> "Settings":
    from ..nets import MLP, Network
    from ..trees import BoostedTrees

    if model == "mlp":
        return MLP()
    if not model.rpartition(":")[0].endswith(".py"):
        raise SettingError(
            f"there is no model {model!r}; the choices are trees, mlp and FILE.py:NAME"
        )
    found = _find_name(model)
    if isinstance(found, BoostedTrees | MLP | Network):
        return found
    if not callable(found):
        raise SettingError(
            f"{model} must be settings such as Network(...), or a function of inputs"
        )
    return Network(found)


def _find_name(place: str) -> Any:
    """Return what FILE.py:NAME stands for."""
    path, _, name = place.rpartition(":")
    names = {key: value for key, value in run_file(Path(path)).items() if not key.startswith("__")}
    if name not in names:
        raise SettingError(f"{path} defines no {name!r}; {list_choices(name, names)}")
    return names[name]


def run_file(path: Path) -> dict[str, Any]:
    """Run a user's Python file, and return its names. As for a script, its folder is on the path.

    Its module is not left importable, so its classes reach the workers by value.
    """
    try:
        source = path.read_bytes()
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from error
    name = f"_stampflow_{path.stem}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = os.fspath(path)
    sys.path.append(os.fspath(path.resolve().parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except StampflowError:
        raise
    except Exception as error:
        trace = "".join(traceback.format_exception(error)[2:]).rstrip()
        raise SettingError(f"{path} failed:\n{trace}") from error
    finally:
        del sys.modules[name]
    return vars(module)
