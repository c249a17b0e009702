"""The arrays of an executor: checking those that are given, and making those that are not."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...core.checks import check_integer
from ...core.errors import GraphError, ShapeError, list_choices
from ...core.hashing import derive_key
from ...core.jit import Array
from ..inference import Types, infer_types
from ..literals import to_array
from ..node import Operation, index_variables, split_variables, walk_from
from ..op import Uniform
from ..sources import Variable
from ..symbol import Arrays, GradReq, Symbol
from ..types import DTYPES, FLOATS, PartialShape, TensorType, check_shape, name_dtype
from .workspace import allocate

if TYPE_CHECKING:
    from .executor import Executor

_REQUESTS = ("null", "write", "add")


class ExecutorArrays(NamedTuple):
    """The first four arguments of `bind`, each by name."""

    args: dict[str, Array]
    args_grad: dict[str, Array]
    grad_req: dict[str, str]
    aux_states: dict[str, Array]


def read_value(name: str, value: Any, dtype: str | None) -> Array:
    try:
        return to_array(value, dtype)
    except GraphError as error:
        raise type(error)(f"the value of {name!r}: {error}") from None


def _declared_dtype(node: Operation) -> str | None:
    assert isinstance(node.op, Variable)
    return node.op.type


def make_arrays(
    symbol: Symbol,
    known: Mapping[str, Any],
    grad_req: GradReq,
    seed: int,
    shared_exec: "Executor | None",
    *,
    copy: bool,
) -> ExecutorArrays:
    """In `known`, a tuple is a shape, and anything else is a value."""
    nodes = walk_from(symbol.heads)
    variables = index_variables(nodes)
    shapes: dict[str, PartialShape] = {}
    arrays = {}
    for name, value in known.items():
        if isinstance(value, tuple) or name not in variables:  # Inference refuses an unknown name.
            shapes[name] = check_shape(name, value) if name in variables else None
            continue
        arrays[name] = array = read_value(name, value, _declared_dtype(variables[name]))
        shapes[name] = array.shape
        if copy or not _is_usable(array):
            arrays[name] = allocate(array.shape, name_dtype(array.dtype))
            arrays[name][...] = array
    dtypes = {name: name_dtype(array.dtype) for name, array in arrays.items()}
    types = infer_types(nodes, shapes, dtypes)

    shared = {**shared_exec.arg_dict, **shared_exec.aux_dict} if shared_exec else {}
    shared = {
        name: array for name, array in shared.items() if name in variables and name not in arrays
    }
    if shared:
        open_shapes = {
            n: a.shape for n, a in shared.items() if not types[variables[n]][0].is_static
        }
        dtypes |= {
            n: name_dtype(a.dtype) for n, a in shared.items() if not _declared_dtype(variables[n])
        }
        types = infer_types(nodes, open_shapes | shapes, dtypes)
    for name, array in shared.items():
        kind = types[variables[name]][0]
        if TensorType.of(array) == kind:
            arrays[name] = array
        elif name not in known and (
            array.shape[1:] != (kind.shape or ())[1:] or array.dtype != DTYPES[kind.dtype]
        ):
            raise ShapeError(
                f"{name!r} is {TensorType.of(array)} in shared_exec, but must be {kind} here; "
                "give its shape or value to have an array of its own"
            )

    arguments, states = split_variables(nodes)
    arrays |= _initialize(
        [v for v in variables.values() if v.name not in arrays], nodes, types, seed
    )
    args = {node.name: arrays[node.name] for node in arguments}
    requests = _read_requests(grad_req, args)
    inherited = shared_exec.grad_dict if shared_exec else {}
    grads = {n: g for n, g in inherited.items() if n in args and args[n] is shared.get(n)}
    aux = {node.name: arrays[node.name] for node in states}
    return ExecutorArrays(args, _complete_gradients(grads, args, requests), requests, aux)


def adopt_arrays(
    symbol: Symbol,
    args: Arrays,
    args_grad: Arrays | None,
    grad_req: GradReq,
    aux_states: Arrays | None,
    seed: int,
) -> tuple[ExecutorArrays, dict[Operation, Types]]:
    """Check the caller's arrays, and return them with the types that they give the graph."""
    nodes = walk_from(symbol.heads)
    arguments, states = (index_variables(part) for part in split_variables(nodes))
    given = _by_name("args", args, arguments)
    if missing := [name for name in arguments if name not in given]:
        raise GraphError(f"args lacks {missing[:8]}; simple_bind would make them")
    grads, aux = (
        _by_name("args_grad", args_grad, arguments),
        _by_name("aux_states", aux_states, states),
    )
    for name, node in (arguments | states).items():
        array, dtype = aux.get(name, given.get(name)), _declared_dtype(node)
        if array is not None:
            _check_array(repr(name), array, dtype, is_written=name in aux)
    for name, array in grads.items():
        _check_array(
            f"the gradient of {name!r}", array, name_dtype(given[name].dtype), is_written=True
        )
        if array.shape != given[name].shape:
            raise ShapeError(
                f"{name!r} has the shape {given[name].shape}, its gradient {array.shape}"
            )
    _refuse_overlap(given, {**aux, **{f"the gradient of {n}": g for n, g in grads.items()}})

    values = given | aux
    dtypes = {name: name_dtype(array.dtype) for name, array in values.items()}
    types = infer_types(nodes, {name: array.shape for name, array in values.items()}, dtypes)
    aux |= _initialize(
        [node for name, node in states.items() if name not in aux], nodes, types, seed
    )
    given, aux = {name: given[name] for name in arguments}, {name: aux[name] for name in states}
    requests = _read_requests(grad_req, given)
    return ExecutorArrays(given, _complete_gradients(grads, given, requests), requests, aux), types


def _by_name(what: str, values: Any, names: Mapping[str, Any]) -> dict[str, Any]:
    if values is None or isinstance(values, Mapping):
        named = dict(values or {})
    elif isinstance(values, list | tuple) and len(values) == len(names):
        named = dict(zip(names, values, strict=True))
    else:
        raise GraphError(
            f"{what} must be a dict, or a list with an entry for each of {list(names)}"
        )
    for name in named:
        if name not in names:
            raise GraphError(f"{what} cannot have {name!r}; {list_choices(str(name), names)}")
    return {name: value for name, value in named.items() if value is not None}


def _is_usable(array: Array) -> bool:
    is_plain = array.dtype == DTYPES[name_dtype(array.dtype)]
    return is_plain and array.flags.c_contiguous and array.flags.aligned


def _check_array(what: str, array: Any, dtype: str | None, *, is_written: bool) -> None:
    if not isinstance(array, np.ndarray) or np.ma.isMaskedArray(array):
        problem = f"is a {type(array).__name__}, not a NumPy array"
    elif dtype is not None and array.dtype != DTYPES[dtype]:
        problem = f"is {array.dtype}, not {dtype}"
    elif not _is_usable(array):
        problem = "is not contiguous, aligned and in the machine's byte order"
    elif is_written and not array.flags.writeable:
        problem = "is read-only"
    else:
        return
    raise GraphError(f"{what} {problem}; bind works in your arrays, where simple_bind copies them")


def _refuse_overlap(read: Mapping[str, Array], written: Mapping[str, Array]) -> None:
    spans = sorted(
        (*np.lib.array_utils.byte_bounds(array), name, group is written)
        for group in (read, written)
        for name, array in group.items()
        if array.size
    )
    # The span that reaches furthest so far, of all and of the written ones.
    furthest = {False: (0, ""), True: (0, "")}
    for start, end, name, is_written in spans:
        if start < (other := furthest[not is_written])[0]:
            raise GraphError(f"{name!r} and {other[1]!r} share memory, and one of them is written")
        for only_written in {False, is_written}:
            furthest[only_written] = max(furthest[only_written], (end, name))


def _read_requests(grad_req: GradReq, args: Mapping[str, Array]) -> dict[str, str]:
    """One request for all skips the integers. A dict leaves out the arguments that need none."""
    has_gradient = {name: array.dtype.name in FLOATS for name, array in args.items()}
    is_one = isinstance(grad_req, str)
    given = dict.fromkeys(args, grad_req) if is_one else _by_name("grad_req", grad_req, args)
    for request in [grad_req] if is_one else given.values():
        if request not in _REQUESTS:
            raise GraphError(
                f"grad_req cannot be {request!r}; {list_choices(str(request), _REQUESTS)}"
            )
    return {
        name: given.get(name, "null") if has_gradient[name] or not is_one else "null"
        for name in args
    }


def _complete_gradients(
    grads: Mapping[str, Array], args: Mapping[str, Array], requests: Mapping[str, str]
) -> dict[str, Array]:
    return {
        name: grads[name] if name in grads else allocate(array.shape, name_dtype(array.dtype))
        for name, array in args.items()
        if requests[name] != "null"
    }


def _initialize(
    wanted: Sequence[Operation],
    nodes: Sequence[Operation],
    types: Mapping[Operation, Types],
    seed: int,
) -> dict[str, Array]:
    """The first op that has a view decides how a variable starts. Other floats are N(0, 1).

    Draws depend on a variable's position, since generated names depend on what was built before.
    """
    if unknown := [f"{v.name} is {types[v][0]}" for v in wanted if not types[v][0].is_static]:
        raise ShapeError(f"some shapes are not known; give them: {', '.join(unknown[:8])}")
    seed = check_integer("seed", seed, 0)
    starts: dict[Operation, float | Uniform | None] = dict.fromkeys(wanted)
    for node in nodes if wanted else ():
        for i, (source, _) in enumerate(node.inputs):
            if source in starts and starts[source] is None:
                starts[source] = node.op.initial_value(node.input_names[i], types[source][0].sizes)
    positions = dict(zip((node for node in nodes if node.is_variable), itertools.count()))
    arrays = {}
    for node, start in starts.items():
        kind = types[node][0]
        arrays[node.name] = array = allocate(kind.sizes, kind.dtype)
        rng = np.random.default_rng(derive_key(seed, "initial value", positions[node]))
        if isinstance(start, int | float):
            array[...] = start
        elif kind.dtype in FLOATS:
            limit = start and start.limit
            array[...] = (
                rng.uniform(-limit, limit, kind.sizes) if limit else rng.normal(size=kind.sizes)
            )
    return arrays
