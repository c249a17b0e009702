"""The registry of functions that translate MXNet's ops, and `Call`, which each is given.

A node's attributes are strings. They are parsed, and never evaluated.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

from ....core.errors import GraphError
from ...build import variable
from ...ir.scopes import update_attrs
from ...symbol import Symbol

#: The dtypes, in the order of the numbers that stand for them in symbols and in parameters.
DTYPE_CODES = (
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64"),
    *("bool", "int16", "uint16", "uint32", "uint64"),
)

#: Annotations that old files spell bare, and newer ones in double underscores.
BARE_ANNOTATIONS = ("ctx_group", "lr_mult", "wd_mult", "force_mirroring", "mirror_stage")

_T = TypeVar("_T")
_INTEGER = re.compile(r"([+-]?[0-9]{1,18})L?")  # Python 2 wrote its long integers with an L.
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def parse_integer(text: str) -> int:
    """Read an integer. Like the other parsers, it raises `ValueError(what_was_expected)`."""
    if not (match := _INTEGER.fullmatch(text.strip())):
        raise ValueError("an integer")
    return int(match[1])


def parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("a number") from None


def parse_flag(text: str) -> bool:
    if (flag := _FLAGS.get(text.strip().lower())) is None:
        raise ValueError("True or False")
    return flag


def parse_bounds(text: str) -> tuple[int | None, ...]:
    """Read `(1, None)`, `[1, 2]`, `(1,)`, `()` or a bare `1`."""
    inner = text.strip()
    if inner[:1] + inner[-1:] in ("()", "[]"):
        inner = inner[1:-1].strip().removesuffix(",")
    items = inner.split(",") if inner else []
    try:
        return tuple(None if item.strip() == "None" else parse_integer(item) for item in items)
    except ValueError:
        raise ValueError("a tuple of integers") from None


def parse_integers(text: str) -> tuple[int, ...]:
    bounds = parse_bounds(text)
    if None in bounds:
        raise ValueError("a tuple of integers")
    return tuple(n for n in bounds if n is not None)


class Call:
    """One call of an MXNet op: its inputs, which are already translated, and its attributes.

    It notes which attributes were read, to refuse the others. One that is absent or "None" has its
    default. Without a default, it is required.
    """

    def __init__(
        self, name: str, texts: Mapping[str, str], inputs: Sequence[Symbol], omits_states: bool
    ) -> None:
        self.name, self._inputs, self._omits_states = name, inputs, omits_states
        self.texts, self.unread = texts, dict(texts)

    def input(self) -> Symbol:
        """Return the only input."""
        return self.inputs("data")[0]

    def inputs(self, *names: str, states: Sequence[str] = ()) -> list[Symbol]:
        """Return the inputs that MXNet calls `names`, and then the auxiliary `states`."""
        inputs = list(self._inputs)
        if self._omits_states and len(inputs) == len(names):
            inputs += [variable(f"{self.name}_{state}", dtype=None) for state in states]
        names = (*names, *states)
        if len(inputs) != len(names):
            raise GraphError(
                f"it takes {len(names)} inputs ({', '.join(names)}), not {len(inputs)}"
            )
        if self.unread:
            for name, source in zip(names, inputs, strict=True):
                self._pass_annotations(name, source)
        return inputs

    def all_inputs(self) -> list[Symbol]:
        """Return the inputs of an op that takes any number of them."""
        count = self.integer("num_args", len(self._inputs))
        if count != len(self._inputs):
            raise GraphError(f"num_args is {count}, but there are {len(self._inputs)} inputs")
        return list(self._inputs)

    def _pass_annotations(self, name: str, source: Symbol) -> None:
        """An attribute such as `weight_lr_mult` belongs to the variable that is that input."""
        node = source.operation
        for key in BARE_ANNOTATIONS if node.is_variable else ():
            if (text := self.unread.pop(f"{name}_{key}", None)) is not None:
                node.attrs = update_attrs(node.attrs, {f"__{key}__": text})

    def has(self, key: str) -> bool:
        self.ignore(key)
        return self.texts.get(key, "None") != "None"

    def ignore(self, *keys: str) -> None:
        """Accept attributes that do not change the result."""
        for key in keys:
            self.unread.pop(key, None)

    def refuse(self, key: str, reason: str = "") -> NoReturn:
        value = f"={self.texts[key]!r:.60}" if key in self.texts else ""
        tail = f": {reason}" if reason else ""
        raise GraphError(f"the attribute {key:.60}{value} is not supported{tail}")

    def require_unset(self, *keys: str) -> None:
        for key in keys:
            if self.has(key):
                self.refuse(key)

    def require_false(self, *keys: str) -> None:
        for key in keys:
            if self.flag(key):
                self.refuse(key)

    def read(self, key: str, parse: Callable[[str], _T], default: _T | None = None) -> _T:
        """Return an attribute as `parse` reads it. Its `ValueError` says what was expected."""
        if not self.has(key):
            if default is None:
                raise GraphError(f"the attribute {key} is missing")
            return default
        try:
            return parse(self.texts[key])
        except ValueError as error:
            raise GraphError(
                f"the attribute {key} must be {error}, not {self.texts[key]!r:.60}"
            ) from None

    def integer(self, key: str, default: int | None = None) -> int:
        return self.read(key, parse_integer, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self.read(key, parse_number, default)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.read(key, parse_flag, default)

    def integers(self, key: str) -> tuple[int, ...]:
        return self.read(key, parse_integers, ())

    def pair(self, key: str, default: int | None = None) -> tuple[int, int]:
        """Return a size for each of two spatial axes."""
        values = self.read(key, parse_integers) if default is None else self.integers(key)
        if not values and default is not None:
            return default, default
        if len(values) != 2:
            self.refuse(key, "only two spatial axes are")
        return values[0], values[1]

    def choice(self, key: str, *choices: str, required: bool = False) -> Any:
        """Return one of `choices`, by default the first."""
        chosen = self.read(key, str, None if required else choices[0])
        if chosen not in choices:
            self.refuse(key, f"the choices are {', '.join(choices)}")
        return chosen

    def dtype(self, key: str = "dtype", *, required: bool = False) -> str:
        return str(self.choice(key, *DTYPE_CODES, required=required))


#: Returns all the outputs of one node. A walk from it must meet the inputs in MXNet's order, since
#: that is the order of `list_arguments`.
Translation: TypeAlias = Callable[[Call], Symbol]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*op_names: str) -> Callable[[Translation], Translation]:
    """Return a decorator that registers a translation for these MXNet ops."""

    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(op_names, translation))
        return translation

    return register
