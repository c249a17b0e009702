"""`--config job.toml`: flags in a file. Each key is a flag's name, and flags override them."""

import csv
import io
import tomllib
from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

import typer

from ..core.errors import SettingError, list_choices
from ..core.settings import list_types
from .flags import FIELDS

_MOST_BYTES = 16 << 20


def _apply_config(context: typer.Context, path: Path | None) -> Path | None:
    if path is not None and context.command.callback is not None:
        context.default_map = _read_config(path, context.command.callback)
    return path


Config = Annotated[
    Path | None,
    typer.Option(
        help="Flags as keys, such as max_depth = 8. Flags override them.",
        metavar="FILE.toml",
        callback=_apply_config,
        is_eager=True,
    ),
]


def _read_config(path: Path, command: Callable[..., Any]) -> dict[str, Any]:
    """Return the file's values for a command's parameters, as they would have been typed."""
    by_key = {name.removeprefix("as_"): p for name, p in signature(command).parameters.items()}
    del by_key["config"], by_key["context"]
    values: dict[str, Any] = {}
    for written, value in _parse(path).items():
        if (key := written.replace("-", "_")) not in by_key:
            if isinstance(value, dict):
                raise SettingError(f"{path}: it has no sections, so take out the line [{written}]")
            raise SettingError(f"{path}: there is no key {written!r}; {list_choices(key, by_key)}")
        if (parameter := by_key[key]).name in values:
            raise SettingError(f"{path}: {key} is given twice")
        try:
            values[parameter.name] = _as_typed(key, value, _find_type(parameter.annotation))
        except ValueError as error:
            raise SettingError(f"{path}: {written} takes {error}, not {value!r:.80}") from None
    return values


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES + 1)
        if len(text) > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        return tomllib.loads(text.decode("utf-8-sig"))
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{path} is not TOML: {error}") from None


def _find_type(annotation: Any) -> Any:
    """Return `int` for `Annotated[int | None, ...]`, and `list` for any list."""
    kind = get_args(annotation)[0]
    kind = get_args(kind)[0] if get_origin(kind) is UnionType else kind
    return get_origin(kind) or kind


def _as_typed(key: str, value: Any, kind: type) -> bool | str | list[str]:
    """Return a value as it would be typed. Raises `ValueError`, which says what is wanted."""
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError("true or false")
        return value
    if kind is int and type(value) is not int:
        raise ValueError("a whole number")
    if kind is float and type(value) not in (int, float):
        raise ValueError("a number")
    if kind is not list:
        return _to_word(value)
    allowed = list_types(FIELDS[key]) if key in FIELDS else {}
    if isinstance(value, dict) and Mapping in allowed:
        return [f"{name}={_to_word(number)}" for name, number in value.items()]
    if not isinstance(value, list):
        return [_to_word(value)]
    if allowed and FIELDS[key].metadata["commas"]:
        return [_join(value)]
    if key == "missing" and not value:  # Unlike no flag at all, this says that there is no word.
        return [""]
    has_groups = any(map(get_origin, allowed.get(Sequence, ())))
    return [_join(v) if has_groups and isinstance(v, list) else _to_word(v) for v in value]


def _to_word(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("a string or a number")
    return str(value)


def _join(names: list[Any]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(map(_to_word, names))
    return line.getvalue()
