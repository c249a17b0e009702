"""`run_model`, which runs a Python function of symbols on arrays."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ...accumulators import AccumulatorRegistry
from ...core.checks import check_integer
from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ..ir.literals import read_value
from ..ir.op import GradientRule, find_op
from ..ir.params import check_instance
from ..ir.types import TensorType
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
