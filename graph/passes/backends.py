"""Backends: which passes run, and how the result is executed."""

from collections.abc import Callable
from dataclasses import dataclass

from ...core.errors import GraphError, list_choices
from ..scopes import isolated
from ..symbol import Symbol
from .fuse import fuse
from .simplify import simplify


@dataclass(frozen=True)
class Backend:
    name: str
    passes: tuple[Callable[[Symbol], Symbol], ...]
    #: Whether values get planned buffers and native tasks, or come fresh from NumPy's kernels.
    is_planned: bool

    def run_passes(self, symbol: Symbol) -> Symbol:
        with isolated():
            for transform in self.passes:
                symbol = transform(symbol)
        return Symbol(symbol.heads, self.name)


_BACKENDS = {
    "numpy": Backend("numpy", (), is_planned=False),
    # Fusion comes last: the other rules cannot see inside a fused node.
    "fused": Backend("fused", (simplify, fuse), is_planned=True),
}


def find_backend(name: str | None) -> Backend:
    if name is not None and (not isinstance(name, str) or name not in _BACKENDS):
        raise GraphError(f"there is no backend {name!r}; {list_choices(str(name), _BACKENDS)}")
    return _BACKENDS[name or "fused"]
