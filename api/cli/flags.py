"""The flags that come from the fields of settings, and the settings that those flags amount to."""

import csv
import os
import sys
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_origin

import typer

from ..actors.auto.settings import Auto
from ..core.checks import check_choice
from ..core.errors import SettingError, StampflowError, list_choices
from ..core.peer_keywords import OUR_KEYWORDS
from ..core.settings import ModelSettings, list_settings, list_types
from ..nets.lr_schedules import Cosine, StepDecay, Warmup
from ..nets.optimizers import OPTIMIZERS, Optimizer
from ..nets.settings import MLP, Network, NetworkSettings, TabularNet
from ..tables.formats.read_options import ReadOptions
from ..trees.settings import BoostedTrees

if TYPE_CHECKING:
    from ..actors.families import Settings

_Frozen = TypeVar("_Frozen", bound="Settings | Optimizer")
_MODELS: "dict[str, type[Settings]]" = {
    "auto": Auto,
    "trees": BoostedTrees,
    "mlp": MLP,
    "tabular_net": TabularNet,
}
#: The panel of `--help` for each class's settings. A setting goes with the last that has it.
_PANELS = {
    Auto: "Auto",
    TabularNet: "Networks",
    Network: "Networks",
    MLP: "Networks",
    BoostedTrees: "Trees",
    ModelSettings: "Any model",
}
_FILES_PANEL = "Reading files (found from the files, unless given)"
#: The field behind each flag that is made from one.
FIELDS = {field.name: field for cls in (*_PANELS, ReadOptions) for field in list_settings(cls)}


def spell_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_peer_flags(words: Sequence[str]) -> None:
    """Answer a keyword of another library with our flag."""
    for word in words if words[:1] in (["train"], ["cv"]) else ():
        given = word.partition("=")[0]
        if given.startswith("--") and (ours := OUR_KEYWORDS.get(given[2:].replace("-", "_"))):
            raise SettingError(f"there is no flag {given}; ours is {spell_flag(ours)}")


def flag(
    kind: Any,
    help: str,
    panel: str | None = None,
    metavar: str | None = None,
    default: Any = None,
    name: str = "",
) -> Any:
    """Return the annotation of a flag that is None unless given. `default` is only shown."""
    shown = default is not None and str(default)
    option = typer.Option(
        *filter(None, [name]), help=help, rich_help_panel=panel, metavar=metavar, show_default=shown
    )
    return Annotated[kind | None, option]


def _derive_flag(declared: Field[Any], panel: str) -> Any:
    """Return the flag of a setting. That of a sequence or a mapping can be repeated."""
    allowed, default = list_types(declared), declared.default
    help = declared.metadata["help"] + " Give a function as FILE.py:NAME." * (Callable in allowed)
    if Mapping in allowed:
        return flag(list[str], help, panel, "NAME=NUMBER")
    if Sequence in allowed:
        is_word = allowed[Sequence] == (str,) and not declared.metadata["commas"]
        return flag(list[str], help, panel, "WORD" if is_word else "A,B,...", _spell_list(default))
    if default is False:  # It needs no --no-... twin.
        return flag(bool, help, panel, name=spell_flag(declared.name))
    kind = next((scalar for scalar in (bool, float, int) if scalar in allowed), str)
    shown = type(default).__name__ if isinstance(default, Optimizer) else default
    return flag(kind, help, panel, default=shown)


def _spell_list(values: Any) -> str | None:
    return ",".join(map(str, values)) if values else None


#: These change a network's `optimizer`. Trees have the first as a setting.
_OPTIMIZER_FLAGS = {
    "learning_rate": flag(float, "Scales each step.", "Any model", default="0.1; Adam's 0.001"),
    "momentum": flag(float, "For SGD.", "Networks", default=0.0),
    "nesterov": flag(bool, "For SGD.", "Networks", name="--nesterov"),
    "weight_decay": flag(float, "Shrinks weights.", "Networks", default="0; AdamW's 0.01"),
    "warmup_steps": flag(int, "Steps over which the rate rises.", "Networks", default=0),
    "decay": flag(str, "How the rate falls: cosine or step.", "Networks"),
    "decay_epochs": flag(int, "Epochs between falls.", "Networks"),
    "decay_factor": flag(float, "The factor of a fall.", "Networks", default=StepDecay.factor),
}
MODEL_FLAGS = {
    field.name: _derive_flag(field, panel)
    for cls, panel in _PANELS.items()
    for field in list_settings(cls)
} | _OPTIMIZER_FLAGS
READING_FLAGS = {f.name: _derive_flag(f, _FILES_PANEL) for f in list_settings(ReadOptions)}


def parse_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Turn what was typed for each flag into the value of its setting."""
    return {name: _parse(FIELDS[name], v) if name in FIELDS else v for name, v in flags.items()}


def _parse(declared: Field[Any], typed: Any) -> Any:
    allowed, name = list_types(declared), spell_flag(declared.name)
    if Callable in allowed and ".py:" in typed:
        return _find_name(typed)
    if Mapping in allowed:
        is_word = str in allowed and len(typed) == 1 and "=" not in typed[0]
        return typed[0] if is_word else _parse_pairs(name, typed, allowed[Mapping][1])
    if Sequence not in allowed:
        return typed
    (item,) = allowed[Sequence]
    if get_origin(item) is Sequence:
        return list(csv.reader(typed))
    if declared.metadata["commas"]:
        words = [word for words in csv.reader(typed) for word in words]
        return [_find_name(w) if Callable in allowed and ".py:" in w else w for w in words]
    if item not in (int, float):
        return typed
    try:
        return [item(word) for text in typed for word in text.replace(",", " ").split()]
    except ValueError:
        example = _spell_list(declared.default) or "1,2"
        raise SettingError(f"{name} lists numbers, as in {example}, not {typed}") from None


def _parse_pairs(name: str, texts: list[str], parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        pairs = {key: parse(value) for key, value in (text.rsplit("=", 1) for text in texts)}
    except ValueError:
        pairs = {}
    if len(pairs) != len(texts):
        raise SettingError(f"{name} takes NAME=NUMBER, once for each name, not {texts}")
    return pairs


def choose_settings(model: str, flags: Mapping[str, Any], init_model: Path | None) -> "Settings":
    """Return the settings that `--model` names, overridden by the flags that were given."""
    from ..model import load

    settings = load(init_model).settings if model == "trees" and init_model else _find_model(model)
    values = parse_flags(flags)
    if isinstance(settings, NetworkSettings):
        names = values.keys() & {"optimizer", *_OPTIMIZER_FLAGS}
        of_optimizer = {name: values.pop(name) for name in sorted(names)}
        values["optimizer"] = _choose_optimizer(settings.optimizer, of_optimizer)
    return _override(settings, values)


def _override(settings: _Frozen, values: Mapping[str, Any]) -> _Frozen:
    known = {declared.name for declared in fields(settings)}
    if unknown := [spell_flag(name) for name in values if name not in known]:
        raise SettingError(f"{type(settings).__name__} has no use for {', '.join(unknown)}")
    return replace(settings, **values)


def _choose_optimizer(optimizer: Optimizer, flags: dict[str, Any]) -> Optimizer:
    """Return the optimizer, or the one that `--optimizer` names, with the other flags applied."""
    if (name := flags.pop("optimizer", None)) is not None:
        optimizer = OPTIMIZERS[check_choice("optimizer", name.lower(), OPTIMIZERS)]()  # type: ignore[call-arg]
    schedule: Any = optimizer.rate
    rate = flags.pop("learning_rate", schedule.rate)
    warmup_steps = flags.pop("warmup_steps", schedule.warmup_steps)
    if "decay" not in flags:
        is_constant = type(schedule) is Warmup and not warmup_steps
        schedule = rate if is_constant else replace(schedule, rate=rate, warmup_steps=warmup_steps)
    elif check_choice("decay", flags.pop("decay"), ("cosine", "step")) == "cosine":
        schedule = Cosine(rate, warmup_steps)
    elif "decay_epochs" in flags:
        epochs, factor = flags.pop("decay_epochs"), flags.pop("decay_factor", StepDecay.factor)
        schedule = StepDecay(rate, warmup_steps, every_epochs=epochs, factor=factor)
    else:
        raise SettingError("--decay step needs --decay-epochs")
    if flags.keys() & {"decay_epochs", "decay_factor"}:
        raise SettingError("--decay-epochs and --decay-factor are for --decay step")
    return _override(optimizer, flags | {"learning_rate": schedule})


def _find_model(model: str) -> "Settings":
    """Return the settings that `--model` names."""
    if model in _MODELS:
        return _MODELS[model]()
    if not model.rpartition(":")[0].endswith(".py"):
        choices = f"{', '.join(_MODELS)} and FILE.py:NAME"
        raise SettingError(f"there is no model {model!r}; the choices are {choices}")
    value = _find_name(model)
    if isinstance(value, Auto | BoostedTrees | NetworkSettings):
        return value
    if not callable(value):
        raise SettingError(
            f"{model} must be settings such as Network(...), or a function of inputs"
        )
    return Network(value)


def _find_name(reference: str) -> Any:
    """Return what FILE.py:NAME stands for."""
    path, _, name = reference.rpartition(":")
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
