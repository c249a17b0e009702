"""The layers of `stampflow.graph` that have weights, with an activation and an initializer."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .. import graph
from ..core.checks import check_choice
from ..core.errors import SettingError
from ..graph import Symbol
from .activations import ACTIVATIONS
from .initializers import ATTRIBUTE, Initializer, Normal, store_initializer

Activation: TypeAlias = str | Callable[[Symbol], Symbol] | None

#: Small, so that a category which training hardly saw adds little.
_EMBEDDING_INIT = Normal(0.05)


def parameter(
    name: str, shape: Sequence[int] | None = None, init: Initializer | None = None
) -> Symbol:
    """Return a variable to be learned. Without `init`, its first op decides how it starts."""
    return _set_initializer(graph.variable(name, shape), init)


def _set_initializer(variable: Symbol, init: Initializer | None) -> Symbol:
    if init is not None:
        if not variable.operation.is_variable:
            raise SettingError(f"init is for a variable, not for {variable.operation}")
        variable.set_attr(ATTRIBUTE, store_initializer(init))
    return variable


def _finish_layer(layer: Symbol, activation: Activation, init: Initializer | None) -> Symbol:
    _set_initializer(Symbol(layer.operation.input(1)), init)
    if callable(activation):
        return activation(layer)
    if activation is None:
        return layer
    return graph.create(check_choice("activation", activation, ACTIVATIONS), layer)


def dense(
    x: Symbol,
    units: int,
    activation: Activation = None,
    *,
    init: Initializer | None = None,
    **keywords: Any,
) -> Symbol:
    """Add a fully connected layer. `graph.dense` takes the other keywords."""
    return _finish_layer(graph.dense(x, units, **keywords), activation, init)


def conv2d(
    x: Symbol,
    filters: int,
    kernel_size: int | tuple[int, int],
    activation: Activation = None,
    *,
    init: Initializer | None = None,
    **keywords: Any,
) -> Symbol:
    """Add a 2-D convolution. `graph.conv2d` takes the other keywords."""
    return _finish_layer(graph.conv2d(x, filters, kernel_size, **keywords), activation, init)


def embedding(
    ids: Symbol,
    vocabulary: int,
    width: int,
    *,
    init: Initializer = _EMBEDDING_INIT,
    **keywords: Any,
) -> Symbol:
    """Add a lookup of learned vectors. `graph.embedding` takes the other keywords."""
    return _finish_layer(graph.embedding(ids, vocabulary, width, **keywords), None, init)
