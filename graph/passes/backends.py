"""Backends: which passes run, and how the result is executed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ...core.errors import GraphError, list_choices
from ..ir.node import Output
from ..ir.scopes import isolated
from .fuse import fuse
from .simplify import simplify

GraphPass: TypeAlias = Callable[[Sequence[Output]], Sequence[Output]]


@dataclass(frozen=True)
class Backend:
    """The passes that compile a graph, in order, and the way in which its nodes then run."""

    name: str
    #: These can change a result's last bit, so they see a graph whole, before it is cut into parts.
    graph_passes: tuple[GraphPass, ...]
    partition_passes: tuple[GraphPass, ...]
    #: Whether values get planned buffers and native tasks, or come fresh from NumPy's kernels.
    is_planned: bool


def run_passes(heads: Sequence[Output], passes: Sequence[GraphPass]) -> Sequence[Output]:
    with isolated():
        for graph_pass in passes:
            heads = graph_pass(heads)
    return heads


_BACKENDS = {
    "numpy": Backend("numpy", (), (), is_planned=False),
    # Fusion comes last: the other rules cannot see inside a fused node.
    "fused": Backend("fused", (simplify,), (fuse,), is_planned=True),
}


def find_backend(name: str | None) -> Backend:
    """Return the backend of this name, or for None the default."""
    if name is not None and (not isinstance(name, str) or name not in _BACKENDS):
        raise GraphError(f"there is no backend {name!r}; {list_choices(str(name), _BACKENDS)}")
    return _BACKENDS[name or "fused"]
