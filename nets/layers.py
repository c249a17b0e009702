"""The layers of `stampflow.graph` that have weights, with an activation and an initializer."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .. import graph
from ..core.errors import SettingError, list_choices
from ..graph import Symbol
from .initializers import ATTRIBUTE, Initializer, Normal, spell

Activation: TypeAlias = str | Callable[[Symbol], Symbol] | None

ACTIVATIONS = ("relu", "gelu", "tanh", "sigmoid", "softplus")
#: Small, so that a category which training hardly saw adds little.
_EMBEDDING_INIT = Normal(0.05)


def check_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise SettingError(
            f"there is no activation {name!r}; {list_choices(str(name), ACTIVATIONS)}"
        )
    return name


def activate(x: Symbol, activation: Activation) -> Symbol:
    if activation is None:
        return x
    return activation(x) if callable(activation) else graph.create(check_activation(activation), x)


def parameter(
    name: str, shape: Sequence[int] | None = None, init: Initializer | None = None
) -> Symbol:
    """Return a variable to be learned. Without `init`, its first op decides how it starts."""
    return _starting(graph.variable(name, shape), init)


def _starting(variable: Symbol, init: Initializer | None) -> Symbol:
    if init is not None:
        if not variable.operation.is_variable:
            raise SettingError(f"init is for a variable, not for {variable.operation}")
        variable.set_attr(ATTRIBUTE, spell(init))
    return variable


def _finish(layer: Symbol, activation: Activation, init: Initializer | None) -> Symbol:
    _starting(Symbol(layer.operation.input(1)), init)
    return activate(layer, activation)


def dense(
    x: Symbol,
    units: int,
    activation: Activation = None,
    *,
    init: Initializer | None = None,
    **keywords: Any,
) -> Symbol:
    """`graph.dense`, which takes the other keywords."""
    return _finish(graph.dense(x, units, **keywords), activation, init)


def conv2d(
    x: Symbol,
    filters: int,
    kernel_size: int | tuple[int, int],
    activation: Activation = None,
    *,
    init: Initializer | None = None,
    **keywords: Any,
) -> Symbol:
    """`graph.conv2d`, which takes the other keywords."""
    return _finish(graph.conv2d(x, filters, kernel_size, **keywords), activation, init)


def embedding(
    ids: Symbol,
    vocabulary: int,
    width: int,
    *,
    init: Initializer = _EMBEDDING_INIT,
    **keywords: Any,
) -> Symbol:
    """`graph.embedding`, which takes the other keywords."""
    return _finish(graph.embedding(ids, vocabulary, width, **keywords), None, init)
