"""`run_model`, which runs a function of symbols on arrays, and a step of gradient descent."""

import functools
import math
from collections.abc import (
    Callable,
    Hashable,
    Mapping,
    MutableMapping,
    MutableSequence,
    Sequence,
    Sized,
)
from numbers import Real
from typing import Any

import numpy as np

from ...accumulators import AccumulatorRegistry
from ...core.checks import check_integer
from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError
from ..ir.literals import read_value
from ..ir.op import GradientRule, find_op
from ..ir.params import check_instance
from ..ir.types import TensorType
from ..symbol import Symbol
from .recorders import Tape, Trace, name_input

_find_trace = functools.lru_cache(maxsize=64)(Trace)


def run_model(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    use_function: bool = False,
    registry: Mapping[str, GradientRule] | None = None,
    *,
    is_train: bool = False,
    seed: int | None = None,
    accumulators: AccumulatorRegistry | None = None,
) -> list[Array | None]:
    """Call `fn` with a symbol per input, and return a new array per result. None stays None.

    `fn` may call `grad`. With `use_function` it is traced once for each signature of shapes and
    dtypes, so it sees no values, and later changes to its globals go unseen. `registry` maps op
    names to rules, `rule(op, g, y, *inputs)`, that replace their gradients in this call. An input
    that an op updates is overwritten when the call has succeeded.
    """
    if not isinstance(inputs, list | tuple):
        raise GraphError(f"inputs must be a list with an entry per argument, not {inputs!r:.80}")
    check_instance("registry", registry, Mapping | None, "a dict of gradient rules")
    for function in (fn, *(registry or {}).values()):
        check_instance("fn, and each rule,", function, Callable, "a function")
    rules = {find_op(name).name: rule for name, rule in (registry or {}).items()}
    seed = None if seed is None else check_integer("seed", seed, 0)
    named = {name_input(i): value for i, value in enumerate(inputs)}
    arrays = {name: read_value(name, x, None) for name, x in named.items() if x is not None}
    types = tuple(TensorType.of(arrays[name]) if name in arrays else None for name in named)
    accumulators = accumulators or AccumulatorRegistry()

    if use_function:
        key = fn if isinstance(fn, Hashable) else fn.__call__
        trace = _find_trace(key, types, bool(is_train), tuple(sorted(rules.items())))
        results, states = trace.run(arrays, seed, accumulators)
    else:
        tape = Tape(bool(is_train), rules, arrays, seed, accumulators)
        results = [None if y is None else tape.read(y).copy() for y in tape.record(fn, types)]
        states = tape.read_states()

    for name in states:
        if not isinstance(named[name], np.ndarray) or not named[name].flags.writeable:
            raise GraphError(f"an op updates {name}, which must be a writable NumPy array")
    for name, value in states.items():
        np.copyto(named[name], value)
    return results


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
