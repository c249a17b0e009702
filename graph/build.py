"""The functions that start a graph, and the scopes in which it is built."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..core.errors import GraphError, ShapeError, list_choices
from .ir.literals import to_array
from .ir.node import Operation
from .ir.op import find_op, make_op
from .ir.params import list_params
from .ir.scopes import Adding, check_name, update_attrs
from .ir.sources import Constant, Variable
from .ir.types import check_shape, name_dtype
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
    if function := _find_function(op_name, inputs, keywords):
        return function(*inputs, name=name, **keywords)
    known = list_params(find_op(op_name))
    op = make_op(op_name, {key: value for key, value in keywords.items() if key in known})
    names = op.input_names(len(inputs))
    for key in keywords:
        if key not in known and key not in names[len(inputs) :]:
            choices = list_choices(key, [*known, *names[len(inputs) :]])
            raise GraphError(f"{op_name} has no parameter or open input {key!r}; {choices}")
    return apply(op, *inputs, *map(keywords.get, names[len(inputs) :]), name=name)


def _find_function(
    op_name: str, inputs: Sequence[Operand], keywords: Mapping[str, Any]
) -> Callable[..., Symbol] | None:
    """Return a built-in op's function, if that takes these inputs by position, and the keywords."""
    module = find_op(op_name).__module__
    function = getattr(sys.modules.get(module), op_name, None)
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
    return Adding(attrs=update_attrs({}, attrs))


def control_dependencies(*earlier: Symbol | Sequence[Symbol]) -> AbstractContextManager[None]:
    """Make the nodes of `earlier` run before each node that is made in a `with` block."""
    heads = group(*earlier).heads if _flatten(earlier) else ()
    return Adding(control_inputs=tuple(head.operation for head in heads))
