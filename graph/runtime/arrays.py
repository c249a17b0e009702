"""The arrays of an executor: checking those that are given, and making those that are not."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...core.checks import check_integer
from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError, list_choices
from ...core.hashing import derive_key
from ..ir.graph import Graph
from ..ir.inference import Types, infer_types
from ..ir.leaves import Variable
from ..ir.literals import read_value
from ..ir.node import Operation, index_variables, split_variables, walk_from
from ..ir.op import Uniform, check_instance
from ..ir.shapes import PartialShape, check_shape
from ..ir.types import DTYPES, FLOATS, TensorType, name_dtype
from .memory import allocate, check_values_fit

GradReq: TypeAlias = str | Mapping[str, str] | Sequence[str]
#: Arrays by name, or in the order in which the graph lists their names.
ArrayArguments: TypeAlias = Mapping[str, Array] | Sequence[Array]
#: The first four arguments of `bind`, not yet checked.
BindArrays: TypeAlias = tuple[ArrayArguments, ArrayArguments | None, GradReq, ArrayArguments | None]
_REQUESTS = ("null", "write", "add")


class ExecutorArrays(NamedTuple):
    """The arrays that an executor is bound to, by name: the first four arguments of `bind`."""

    args: dict[str, Array]
    args_grad: dict[str, Array]
    grad_req: dict[str, str]
    aux_states: dict[str, Array]


def _declared_dtype(node: Operation) -> str | None:
    assert isinstance(node.op, Variable)
    return node.op.type


def make_arrays(
    graph: Graph,
    known: Mapping[str, Any],
    grad_req: GradReq,
    *,
    seed: int,
    shared: ExecutorArrays | None,
    copy: bool,
) -> ExecutorArrays:
    """Return all the arrays that the graph needs, inferring and initialising the missing ones.

    In `known`, a tuple is a shape, and anything else is a value. The arrays of `shared` are reused
    where they fit.
    """
    check_instance("the known arrays", known, Mapping, "a dict of arrays and shapes")
    nodes = walk_from(graph.heads)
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

    offered = shared.args | shared.aux_states if shared else {}
    if offered := {n: offered[n] for n in variables if n in offered and n not in arrays}:
        for name, array in offered.items():
            if not types[variables[name]][0].is_static:
                shapes[name] = array.shape
            if _declared_dtype(variables[name]) is None:
                dtypes[name] = name_dtype(array.dtype)
        types = infer_types(nodes, shapes, dtypes)
    for name, array in offered.items():
        node = variables[name]
        actual, needed = TensorType.of(array), types[node][0]
        if actual == needed:
            arrays[name] = array
        elif name not in known and (
            (actual.sizes[1:], actual.dtype) != (needed.sizes[1:], needed.dtype)
            or isinstance(find_initializers(nodes, {node: needed})[node], Uniform)
        ):
            # Only the batch may differ. Otherwise a trained weight would become a random one.
            raise ShapeError(
                f"{name!r} is {actual} in shared_exec, but must be {needed} here; give its shape "
                "or value to have an array of its own"
            )

    arrays |= initialize_missing(arrays, nodes, types, seed)
    args, aux = ({node.name: arrays[node.name] for node in part} for part in split_variables(nodes))
    requests = _read_requests(grad_req, args)
    inherited = shared.args_grad if shared else {}
    grads = {n: g for n, g in inherited.items() if n in args and args[n] is offered.get(n)}
    return ExecutorArrays(args, _complete_gradients(grads, args, requests), requests, aux)


def adopt_arrays(
    graph: Graph, given: BindArrays, seed: int
) -> tuple[ExecutorArrays, dict[Operation, Types]]:
    """Check the caller's arrays, and return them with the types that they give the graph."""
    args, args_grad, grad_req, aux_states = given
    nodes = walk_from(graph.heads)
    arguments, states = (index_variables(part) for part in split_variables(nodes))
    arg_arrays = _by_name("args", args, arguments)
    if missing := [name for name in arguments if name not in arg_arrays]:
        raise GraphError(f"args lacks {missing[:8]}; simple_bind would make them")
    grads = _by_name("args_grad", args_grad, arguments)
    aux = _by_name("aux_states", aux_states, states)
    values, variables = arg_arrays | aux, arguments | states
    for name, array in values.items():
        _check_array(repr(name), array, _declared_dtype(variables[name]), is_written=name in aux)
    for name, array in grads.items():
        dtype = name_dtype(arg_arrays[name].dtype)
        _check_array(f"the gradient of {name!r}", array, dtype, is_written=True)
        if array.shape != arg_arrays[name].shape:
            raise ShapeError(
                f"{name!r} has the shape {arg_arrays[name].shape}, its gradient {array.shape}"
            )
    _refuse_overlap(arg_arrays, {**aux, **{f"the gradient of {n}": g for n, g in grads.items()}})

    dtypes = {name: name_dtype(array.dtype) for name, array in values.items()}
    types = infer_types(nodes, {name: array.shape for name, array in values.items()}, dtypes)
    values |= initialize_missing(values, nodes, types, seed)
    arg_arrays, aux = ({name: values[name] for name in part} for part in (arguments, states))
    requests = _read_requests(grad_req, arg_arrays)
    grads = _complete_gradients(grads, arg_arrays, requests)
    return ExecutorArrays(arg_arrays, grads, requests, aux), types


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
        to_check = [grad_req]
        requests = {name: grad_req for name, array in args.items() if array.dtype.name in FLOATS}
    else:
        requests = _by_name("grad_req", grad_req, args)
        to_check = list(requests.values())
    for request in to_check:
        if request not in _REQUESTS:
            choices = list_choices(str(request), _REQUESTS)
            raise GraphError(f"grad_req cannot be {request!r}; {choices}")
    return {name: requests.get(name, "null") for name in args}


def _complete_gradients(
    grads: Mapping[str, Array], args: Mapping[str, Array], requests: Mapping[str, str]
) -> dict[str, Array]:
    return {
        name: grads[name] if name in grads else allocate(array.shape, name_dtype(array.dtype))
        for name, array in args.items()
        if requests[name] != "null"
    }


def initialize_missing(
    bound: Mapping[str, Array],
    nodes: Sequence[Operation],
    types: Mapping[Operation, Types],
    seed: int,
) -> dict[str, Array]:
    """Return an initialised array for each variable that is not `bound`.

    Floats for which no op has a preference are N(0, 1). Draws depend on a variable's position,
    since generated names depend on what was built before.
    """
    seed = check_integer("seed", seed, 0)
    variables = [node for node in nodes if node.is_variable]
    missing = {node: types[node][0] for node in variables if node.name not in bound}
    if unknown := [f"{node.name} is {t}" for node, t in missing.items() if not t.is_static]:
        raise ShapeError(f"some shapes are not known; give them: {', '.join(unknown[:8])}")
    check_values_fit(missing)
    initializers = find_initializers(nodes, missing)
    arrays = {}
    for position, node in enumerate(variables):
        if node in missing:
            arrays[node.name] = array = allocate(missing[node].sizes, missing[node].dtype)
            initializer = initializers[node]
            rng = np.random.default_rng(derive_key(seed, "initial value", position))
            if missing[node].dtype not in FLOATS:
                continue
            if isinstance(initializer, Uniform):
                array[...] = rng.uniform(-initializer.limit, initializer.limit, array.shape)
            else:
                array[...] = rng.normal(size=array.shape) if initializer is None else initializer
    return arrays


def find_initializers(
    nodes: Sequence[Operation], missing: Mapping[Operation, TensorType]
) -> dict[Operation, float | Uniform | None]:
    """Return each variable's initial value, as its first consumer with a preference gives it."""
    initializers: dict[Operation, float | Uniform | None] = dict.fromkeys(missing)
    for node in nodes if initializers else ():
        for i, (source, _) in enumerate(node.inputs):
            if source in initializers and initializers[source] is None:
                shape = missing[source].sizes
                initializers[source] = node.op.initial_value(node.input_names[i], shape)
    return initializers
