"""The functions that start a graph or differentiate one, and the scopes in which it is built."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, overload

import numpy as np

from ..core.cpu.memory import check_memory
from ..core.errors import GraphError, ShapeError, list_choices
from .ir.leaves import Constant, Variable
from .ir.literals import to_array
from .ir.node import Operation, Output, add_node, index_variables, walk_from
from .ir.op import as_tuple, check_instance, find_op, list_ops, list_params, make_op
from .ir.scopes import SCOPE, ScopeExtension, ScopeOverride, check_name, update_attrs
from .ir.shapes import check_shape
from .ir.types import name_dtype
from .passes.autodiff import differentiate, gradient_scope
from .symbol import Operand, Symbol, apply, as_symbol


def variable(
    name: str, shape: Sequence[int | None] | None = None, dtype: Any = "float32"
) -> Symbol:
    """Return an input that is bound by name. With `dtype=None`, it follows the data it meets."""
    dims = None if shape is None else check_shape(check_name(name), shape)
    declared = Variable(dims, None if dtype is None else name_dtype(dtype))
    return Symbol(Operation(declared, name=check_name(name)))


def constant(
    value: Any, shape: Sequence[int] | None = None, dtype: Any = None, *, name: str | None = None
) -> Symbol:
    """Return a copy of a scalar, of nested lists or of an array, of numbers or of strings.

    Python's floats are float32 and its integers int64. Siblings must agree in shape, and in type
    unless `dtype` is given. With `shape`, a scalar fills it and a flat list is folded into it.
    """
    array = to_array(value, None if dtype is None else name_dtype(dtype))
    if shape is not None:
        sizes = [n for n in check_shape("a constant", shape) if n is not None]
        fits = array.ndim == 0 or (array.ndim == 1 and array.size == math.prod(sizes))
        if len(sizes) < len(shape) or not (fits or array.shape == tuple(sizes)):
            raise ShapeError(f"values of shape {array.shape} do not fill the shape {tuple(shape)}")
        what, remedy = f"a constant of shape {tuple(sizes)}", "let a smaller one broadcast"
        check_memory(array.itemsize * math.prod(sizes), what, remedy, error=GraphError)
        array = array.reshape(sizes) if array.ndim else np.broadcast_to(array, sizes)
    return apply(Constant(array), name=name)


def group(*symbols: Symbol | Sequence[Symbol]) -> Symbol:
    """Return one symbol with the outputs of all these, which may also be given as a list."""
    members = [as_symbol(symbol) for symbol in _flatten(symbols)]
    backend = next((symbol.backend for symbol in members if symbol.backend), None)
    return Symbol((head for symbol in members for head in symbol.heads), backend)


def _flatten(items: Sequence[Any]) -> list[Any]:
    return [part for item in items for part in (item if type(item) in (list, tuple) else [item])]


def create(op_name: str, /, *inputs: Operand, name: str | None = None, **keywords: Any) -> Symbol:
    """Add a node by its op's name. Keywords are those of its function, its parameters or inputs."""
    if op_name not in (known := list_ops()) and f"sf.{op_name}" in known:
        op_name = f"sf.{op_name}"
    if function := _find_function(op_name, inputs, keywords):
        return function(*inputs, name=name, **keywords)
    params = list_params(find_op(op_name))
    op = make_op(op_name, {key: value for key, value in keywords.items() if key in params})
    names = op.input_names(len(inputs))
    for key in keywords:
        if key not in params and key not in names[len(inputs) :]:
            choices = list_choices(key, [*params, *names[len(inputs) :]])
            raise GraphError(f"{op_name} has no parameter or open input {key!r}; {choices}")
    return apply(op, *inputs, *map(keywords.get, names[len(inputs) :]), name=name)


def _find_function(
    op_name: str, inputs: Sequence[Operand], keywords: Mapping[str, Any]
) -> Callable[..., Symbol] | None:
    """Return a built-in op's function, if that takes these inputs by position, and the keywords."""
    module = find_op(op_name).__module__
    function = getattr(sys.modules.get(module), op_name.removeprefix("sf."), None)
    if not module.startswith(f"{__package__}.ops.") or not inspect.isfunction(function):
        return None
    signature = inspect.signature(function)
    try:
        signature.bind(*inputs, name=None, **keywords)
    except TypeError:
        return None
    leading = list(signature.parameters.values())[: len(inputs)]
    return function if all(p.annotation in (Operand, Symbol) for p in leading) else None


def attr_scope(**attrs: str) -> AbstractContextManager[None]:
    """Tag the nodes made in a `with` block. `ctx_group="name"` is their placement group."""
    return ScopeExtension(attrs=update_attrs({}, attrs))


def control_dependencies(*earlier: Symbol | Sequence[Symbol]) -> AbstractContextManager[None]:
    """Make the nodes of `earlier` run before each node that is made in a `with` block."""
    heads = group(*earlier).heads if _flatten(earlier) else ()
    return ScopeExtension(control_inputs=tuple(head.operation for head in heads))


@overload
def grad(y: Symbol, xs: Symbol | str, out_grads: Any = None) -> Symbol: ...  # type: ignore[overload-overlap]
@overload
def grad(y: Symbol, xs: Sequence[Symbol | str], out_grads: Any = None) -> list[Symbol]: ...
def grad(y: Symbol, xs: Any, out_grads: Any = None) -> Symbol | list[Symbol]:
    """Return the gradient of the sum of all of `y` with respect to each of `xs`.

    `xs` holds symbols or the names of variables; for just one, a symbol is returned. `out_grads`
    weighs each output of `y`. Integers, and whatever `y` does not depend on, get zeros.
    """
    if not isinstance(y, Symbol):
        raise GraphError(f"grad differentiates a Symbol, not {y!r:.80}")
    check_instance("xs", xs, Iterable, "a symbol, a name, or a list of those")
    is_one = isinstance(xs, Symbol | str)
    variables = index_variables(walk_from(y.heads))
    targets = [_find_target(x, variables) for x in ([xs] if isinstance(xs, str) else xs)]
    weights = [1] * len(y) if out_grads is None else out_grads
    weights = list(weights if isinstance(weights, Symbol) else as_tuple(weights))
    if len(weights) != len(y):
        raise GraphError(f"y has {len(y)} output(s), but out_grads has {len(weights)}")

    # A tape runs each node as it is made. Here it waits, since a rule also makes unwanted ones.
    recorder = SCOPE.get().recorder
    with ScopeOverride(recorder=None):
        head_grads: list[Output] = []
        for weight, head in zip(weights, y.heads, strict=True):
            with gradient_scope(head.operation):
                head_grads += add_node("broadcast_like", weight, head)
        rules = getattr(recorder, "gradient_rules", None)
        results = differentiate(y.heads, head_grads, targets, rules)
    heads = [recorder(result.operation)[0] if recorder else result for result in results]
    return Symbol(heads, y.backend) if is_one else [Symbol(head, y.backend) for head in heads]


def _find_target(x: object, variables: Mapping[str, Operation]) -> Output:
    """A variable is known by its name, so one from before a copy or a save still serves."""
    if isinstance(x, str):
        if x not in variables:
            raise GraphError(f"y has no input {x!r}; {list_choices(x, variables)}")
        return variables[x].output(0)
    if not isinstance(x, Symbol):
        raise GraphError(f"xs must hold symbols or names, not {x!r:.80}")
    node, index = x.as_output
    return Output(variables.get(node.name, node) if node.is_variable else node, index)
