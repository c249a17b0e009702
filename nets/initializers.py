"""Initializers of parameters. Their draws are hashes, and so are the same on every machine."""

import json
import math
from dataclasses import asdict, dataclass
from numbers import Real

import numpy as np

from ..core.checks import check_fields, number
from ..core.cpu.jit import Array
from ..core.cpu.portable import logs
from ..core.errors import SettingError
from ..core.hashing import uniforms
from .portable_math import cos_pi

#: The attribute in which a variable carries its initializer.
ATTRIBUTE = "stampflow.init"


@dataclass(frozen=True)
class Initializer:
    """The base of `Constant`, `Uniform`, `Normal`, `Glorot` and `He`."""

    def draw(self, shape: tuple[int, ...], key: int) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Constant(Initializer):
    """Every element is `value`."""

    value: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.value, Real) or not math.isfinite(self.value):
            raise SettingError(f"value must be a finite number, not {self.value!r}")
        object.__setattr__(self, "value", float(self.value))

    def draw(self, shape: tuple[int, ...], key: int) -> Array:
        return np.full(shape, self.value)


@dataclass(frozen=True)
class Uniform(Initializer):
    """Uniform from `-limit` to `limit`."""

    limit: float

    def __post_init__(self) -> None:
        check_fields(self, limit=number(zero=True))

    def draw(self, shape: tuple[int, ...], key: int) -> Array:
        return ((2 * uniforms(key, 0, math.prod(shape)) - 1) * self.limit).reshape(shape)


@dataclass(frozen=True)
class Normal(Initializer):
    """Normal with the mean 0."""

    std: float = 1.0

    def __post_init__(self) -> None:
        check_fields(self, std=number(zero=True))

    def draw(self, shape: tuple[int, ...], key: int) -> Array:
        size = math.prod(shape)
        radii = np.sqrt(-2 * logs(1 - uniforms(key, 0, size)))
        return np.reshape(self.std * radii * cos_pi(uniforms(key, size, size)), shape)


@dataclass(frozen=True)
class Glorot(Initializer):
    """Uniform, with variance 2 / (inputs + outputs). A weight is (outputs, inputs, *window)."""

    def draw(self, shape: tuple[int, ...], key: int) -> Array:
        fans = sum(shape[:2]) * math.prod(shape[2:])
        return Uniform(math.sqrt(6 / max(fans, 1))).draw(shape, key)


@dataclass(frozen=True)
class He(Initializer):
    """Uniform, with variance 2 / inputs, which suits deep stacks of ReLU."""

    def draw(self, shape: tuple[int, ...], key: int) -> Array:
        return Uniform(math.sqrt(6 / max(math.prod(shape[1:]), 1))).draw(shape, key)


_KINDS = {kind.__name__: kind for kind in (Constant, Uniform, Normal, Glorot, He)}


def store_initializer(init: Initializer) -> str:
    """Return an initializer as JSON text, for a variable's attribute."""
    if type(init) not in _KINDS.values():
        raise SettingError(f"init must be one of sf.nets.{', '.join(_KINDS)}, not {init!r}")
    return json.dumps([type(init).__name__, asdict(init)])


def restore_initializer(text: str) -> Initializer:
    name, fields = json.loads(text)
    return _KINDS[name](**fields)
