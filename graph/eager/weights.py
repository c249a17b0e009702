"""One step of plain gradient descent, outside a graph."""

import math
from collections.abc import Mapping, MutableMapping, MutableSequence, Sized
from numbers import Real
from typing import Any

import numpy as np

from ...core.errors import GraphError, ShapeError
from ..symbol import Symbol


def update_weights(grads: Any, weights: Any, learning_rate: Any) -> Any:
    """Rebind each weight to `w - learning_rate * g`, and return the weights.

    They are lists of arrays or symbols, or dicts such as an executor's, in which case `grads` names
    the weights to update. No array in a list or a plain dict is changed. If a gradient is None or
    misshapen, no weight is.
    """
    rate = learning_rate
    if isinstance(rate, np.ndarray | np.generic) and rate.size == 1:
        rate = rate.item()
    if not isinstance(rate, Symbol) and not (isinstance(rate, Real) and math.isfinite(rate)):
        raise GraphError(f"learning_rate must be a finite number, not {learning_rate!r}")
    are_sized = isinstance(grads, Sized) and isinstance(weights, Sized)
    if not are_sized or isinstance(grads, Mapping) != isinstance(weights, Mapping):
        raise GraphError("grads and weights must be both lists or both dicts")
    if not isinstance(grads, Mapping):
        if len(grads) != len(weights):
            raise GraphError(f"there are {len(weights)} weights, but {len(grads)} gradients")
        grads = dict(enumerate(grads))
    elif unknown := [name for name in grads if name not in weights]:
        raise GraphError(f"there are gradients for {unknown}, but no such weights")

    updated = {key: _step(key, weights[key], g, rate) for key, g in grads.items()}
    if not isinstance(weights, MutableMapping | MutableSequence):
        weights = dict(weights) if isinstance(weights, Mapping) else list(weights)
    for key, value in updated.items():
        weights[key] = value
    return weights


def _step(key: object, weight: Any, gradient: Any, rate: Any) -> Any:
    if gradient is None:
        raise GraphError(f"the gradient of weight {key!r} is None")
    if not isinstance(weight, Symbol):
        weight, gradient = np.asarray(weight), np.asarray(gradient)
    shapes = weight.shape, gradient.shape
    if None not in shapes and shapes[0] != shapes[1]:
        raise ShapeError(f"weight {key!r} has the shape {shapes[0]}, but its gradient {shapes[1]}")
    result = weight - rate * gradient
    if isinstance(result, Symbol):
        return result
    return np.asarray(result, weight.dtype if weight.dtype.kind == "f" else None)
