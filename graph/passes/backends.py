"""Backends: which passes run, and how the result is executed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ...core.errors import GraphError, list_choices
from ..ir.scopes import isolated
from ..symbol import Symbol
from .fuse import fuse
from .simplify import simplify

Transform: TypeAlias = Callable[[Symbol], Symbol]


@dataclass(frozen=True)
class Backend:
    name: str
    #: These can change a result's last bit, so they see a graph whole, before it is cut into parts.
    whole_passes: tuple[Transform, ...]
    part_passes: tuple[Transform, ...]
    #: Whether values get planned buffers and native tasks, or come fresh from NumPy's kernels.
    is_planned: bool

    def run_passes(self, symbol: Symbol) -> Symbol:
        return Symbol(run_transforms(symbol, self.whole_passes + self.part_passes).heads, self.name)


def run_transforms(symbol: Symbol, transforms: Sequence[Transform]) -> Symbol:
    with isolated():
        for transform in transforms:
            symbol = transform(symbol)
    return symbol


_BACKENDS = {
    "numpy": Backend("numpy", (), (), is_planned=False),
    # Fusion comes last: the other rules cannot see inside a fused node.
    "fused": Backend("fused", (simplify,), (fuse,), is_planned=True),
}


def find_backend(name: str | None) -> Backend:
    if name is not None and (not isinstance(name, str) or name not in _BACKENDS):
        raise GraphError(f"there is no backend {name!r}; {list_choices(str(name), _BACKENDS)}")
    return _BACKENDS[name or "fused"]
