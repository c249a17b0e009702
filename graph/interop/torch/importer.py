"""Importing a module as one graph for training and inference, and copying its weights."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ....core.cpu.jit import Array
from ....core.errors import GraphError, SettingError
from ...ir.inference import Types, infer_types
from ...ir.node import Operation, Output, walk_from
from ...ops.attention import Attention
from ...ops.dropout import Dropout
from ...ops.normalization import Assign, ByMode
from ...ops.shaping import Identity, stop_gradient
from ...passes.narrow import narrow
from ...symbol import Symbol, apply
from .exporting import EXAMPLE_ROWS, LOSS, OUTPUT, Call, export
from .translator import Failure, Translator, Variables
from .values import Rows, Value


def _list_tensors(module: Any) -> dict[str, Any]:
    """A tensor that several submodules share has its first name."""
    if not isinstance(module, torch.nn.Module):
        raise SettingError(f"module must be a torch.nn.Module, not {module!r:.80}")
    return dict([*module.named_parameters(), *module.named_buffers()])


def widen(module: Any) -> Any:
    """Return the module, or a float32 copy of it if it has weights of 16 bits."""
    dtypes = {tensor.dtype for tensor in _list_tensors(module).values()}
    is_narrow = dtypes & {torch.float16, torch.bfloat16} and torch.float64 not in dtypes
    return copy.deepcopy(module).float() if is_narrow else module


def read_weights(module: Any) -> tuple[dict[str, Array], list[str]]:
    """Return copies of the parameters and buffers, and the names of those that are not learned."""
    tensors = _list_tensors(module)
    for name, tensor in tensors.items():
        if tensor.device.type != "cpu" or torch.nn.parameter.is_lazy(tensor):
            raise SettingError(f"the module's {name!r} must have values, on the CPU")
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            raise SettingError(f"the module's {name!r} is {tensor.dtype}; pass module.float()")
    arrays = {name: tensor.detach().numpy().copy() for name, tensor in tensors.items()}
    return arrays, [name for name, tensor in tensors.items() if not tensor.requires_grad]


def write_weights(module: Any, weights: Mapping[str, Array]) -> None:
    """Write all the weights into the module, or else none."""
    tensors = _list_tensors(module)
    for name, array in weights.items():
        if name not in tensors or tuple(tensors[name].shape) != array.shape:
            found = (
                f"the shape {tuple(tensors[name].shape)}" if name in tensors else "no such thing"
            )
            raise SettingError(
                f"the model has {name!r} of shape {array.shape}, and the module has {found}; pass "
                "a module like the one that from_torch was given"
            )
    with torch.no_grad():
        for name, array in weights.items():
            is_count = not tensors[name].is_floating_point()
            tensors[name].copy_(torch.tensor(np.rint(array) if is_count else array))


def import_module(
    call: Call, inputs: Sequence[Symbol], *, is_sparse: bool = False
) -> dict[str, Symbol]:
    """Return `OUTPUT`, any `LOSS`, and the other outputs that have rows, by name.

    `inputs` are the module's and then the labels. Variables have the names of the module's tensors.
    With `is_sparse`, every embedding counts as one that has `sparse=True`.
    """
    variables, traces = Variables(is_sparse), []
    names = {id(tensor): name for name, tensor in _list_tensors(call.module).items()}
    for is_training in True, False:
        program, keys = export(call, is_training=is_training)
        while True:  # A buffer counts as constant until it is seen to change.
            changing = set(variables.changing)
            translator = Translator(variables, inputs[0], is_training=is_training)
            values = dict(zip(keys, translator.translate(program, inputs, names), strict=True))
            if variables.changing == changing:
                break
        updates = translator.list_updates()
        if updates and not is_training:
            raise GraphError(f"the module writes to {min(updates)!r} in evaluation mode")
        _refuse_failures([values[OUTPUT], values.get(LOSS), *updates.values()])
        _check_shapes(translator.results, inputs)
        traces.append((values, updates))
    (training, updates), (inference, _) = traces
    numbers, merged = _number_inferences([*training.values(), *inference.values()]), {}
    for name, value in inference.items():
        other = training.get(name)
        if not isinstance(value, Value) or not value.dims:
            continue
        if name != LOSS and value.dims[0] != Rows(1):
            continue
        if isinstance(other, Value) and numbers[other.as_output] == numbers[value.as_output]:
            merged[name] = Symbol(other.heads)
        elif name in (OUTPUT, LOSS):
            merged[name] = apply(ByMode(), other, stop_gradient(value))
        else:
            merged[name] = Symbol(value.heads)
    trained = LOSS if LOSS in merged else OUTPUT
    for name, value in updates.items():
        merged[trained] = apply(Assign(), merged[trained], variables.symbols[name], value)
    heads = [symbol.as_output for symbol in merged.values()]
    needed = [merged[name].as_output for name in (OUTPUT, LOSS) if name in merged]
    narrowed = narrow(heads, needed, _infer_example(heads, inputs))
    return dict(zip(merged, map(Symbol, narrowed), strict=True))


def _refuse_failures(values: Sequence[Any]) -> None:
    reasons = [reason for x in values if isinstance(x, Failure) for reason in x.reasons]
    if reasons:
        lines = "\n  ".join(dict.fromkeys(reasons))
        raise GraphError(f"the module has ops that cannot be imported:\n  {lines}")


def _infer_example(heads: Sequence[Output], inputs: Sequence[Symbol]) -> dict[Operation, Types]:
    """Return the types for as many rows as were traced."""
    nodes = walk_from(heads)
    ours = set(walk_from(symbol.as_output for symbol in inputs)).intersection(nodes)
    shapes = {n.name: (EXAMPLE_ROWS, *n.op.shape()[1:]) for n in ours if n.is_variable}
    return infer_types(nodes, shapes)


def _check_shapes(values: Sequence[Value], inputs: Sequence[Symbol]) -> None:
    """Refuse a translation that does not give PyTorch's shapes."""
    types = _infer_example([value.as_output for value in values], inputs)
    for value in values:
        node, index = value.as_output
        sizes = [
            n.factor * EXAMPLE_ROWS + n.offset if isinstance(n, Rows) else n for n in value.dims
        ]
        if types[node][index].shape != tuple(sizes):
            raise GraphError(
                f"{value.origin} ({node.location}) cannot be imported in this form: it would give "
                f"{types[node][index]}, and not the shape {tuple(sizes)}"
            )


def _number_inferences(values: Sequence[Any]) -> dict[Output, int]:
    """Number all the values, so that those which are computed alike in inference are equal."""
    numbers: dict[Output, int] = {}
    known: dict[Hashable, int] = {}
    for node in walk_from(value.as_output for value in values if isinstance(value, Value)):
        op, sources = node.op.in_mode(False), [numbers[source] for source in node.inputs]
        is_off = getattr(op, "training", None) is False
        if isinstance(op, Attention) and is_off:
            op, sources = replace(op, rate=0.0), sources[:4]
        is_copy = type(op) is Identity or (isinstance(op, Dropout) and is_off)
        for output in node.outputs:
            key = (node.name if node.is_variable else op, output.index, *sources)
            numbers[output] = sources[0] if is_copy else known.setdefault(key, len(known))
    return numbers
