"""The arrays of an executor: checking those that are given, and making those that are not."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError, list_choices
from ..ir.inference import Types, infer_types
from ..ir.literals import read_value
from ..ir.node import Operation, index_variables, split_variables, walk_from
from ..ir.op import Uniform
from ..ir.params import check_kind
from ..ir.sources import Variable
from ..ir.types import DTYPES, FLOATS, PartialShape, TensorType, check_shape, name_dtype
from ..symbol import Arrays, GradReq, Symbol
from .initial import find_starts, initialize_missing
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
    check_kind("the known arrays", known, Mapping, "a dict of arrays and shapes")
    if shared_exec is not None and not hasattr(shared_exec, "aux_dict"):
        raise GraphError(f"shared_exec must be an Executor, not {shared_exec!r:.80}")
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
    if shared := {n: shared[n] for n in variables if n in shared and n not in arrays}:
        for name, array in shared.items():
            if not types[variables[name]][0].is_static:
                shapes[name] = array.shape
            if _declared_dtype(variables[name]) is None:
                dtypes[name] = name_dtype(array.dtype)
        types = infer_types(nodes, shapes, dtypes)
    for name, array in shared.items():
        theirs, kind = TensorType.of(array), types[variables[name]][0]
        if theirs == kind:
            arrays[name] = array
        elif name not in known and (
            (theirs.sizes[1:], theirs.dtype) != (kind.sizes[1:], kind.dtype)
            or isinstance(find_starts(nodes, {variables[name]: kind})[variables[name]], Uniform)
        ):
            # Only the batch may differ. Otherwise a trained weight would become a random one.
            raise ShapeError(
                f"{name!r} is {theirs} in shared_exec, but must be {kind} here; give its shape or "
                "value to have an array of its own"
            )

    arrays |= initialize_missing(arrays, nodes, types, seed)
    args, aux = ({node.name: arrays[node.name] for node in part} for part in split_variables(nodes))
    requests = _read_requests(grad_req, args)
    inherited = shared_exec.grad_dict if shared_exec else {}
    grads = {n: g for n, g in inherited.items() if n in args and args[n] is shared.get(n)}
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
    grads = _by_name("args_grad", args_grad, arguments)
    aux = _by_name("aux_states", aux_states, states)
    values, variables = given | aux, arguments | states
    for name, array in values.items():
        _check_array(repr(name), array, _declared_dtype(variables[name]), is_written=name in aux)
    for name, array in grads.items():
        _check_array(
            f"the gradient of {name!r}", array, name_dtype(given[name].dtype), is_written=True
        )
        if array.shape != given[name].shape:
            raise ShapeError(
                f"{name!r} has the shape {given[name].shape}, its gradient {array.shape}"
            )
    _refuse_overlap(given, {**aux, **{f"the gradient of {n}": g for n, g in grads.items()}})

    dtypes = {name: name_dtype(array.dtype) for name, array in values.items()}
    types = infer_types(nodes, {name: array.shape for name, array in values.items()}, dtypes)
    values |= initialize_missing(values, nodes, types, seed)
    given, aux = ({name: values[name] for name in part} for part in (arguments, states))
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
    if isinstance(grad_req, str):
        asked = [grad_req]
        given = {name: grad_req for name, array in args.items() if array.dtype.name in FLOATS}
    else:
        given = _by_name("grad_req", grad_req, args)
        asked = list(given.values())
    for request in asked:
        if request not in _REQUESTS:
            choices = list_choices(str(request), _REQUESTS)
            raise GraphError(f"grad_req cannot be {request!r}; {choices}")
    return {name: given.get(name, "null") for name in args}


def _complete_gradients(
    grads: Mapping[str, Array], args: Mapping[str, Array], requests: Mapping[str, str]
) -> dict[str, Array]:
    return {
        name: grads[name] if name in grads else allocate(array.shape, name_dtype(array.dtype))
        for name, array in args.items()
        if requests[name] != "null"
    }
