"""Translating the graph that `torch.export` gives, node by node.

The graph is not decomposed, so it keeps `detach`, `no_grad` and ops that write in place. A write
gives the tensor that owns the memory a new value, and its views are translated anew when read.
"""

import functools
import operator
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from ....core.errors import GraphError
from ...build import constant, variable
from ...ir.scopes import ScopeOverride
from ...ops.broadcasting import broadcast_like, broadcast_to
from ...ops.logic import cast, where
from ...ops.shaping import identity, stop_gradient
from ...passes.autodiff import backpropagate
from ...symbol import Symbol, apply
from .rules import RULES
from .values import OFFSETS, Context, Rows, Value, name_torch_dtype, read_size

#: Keywords that say nothing which the result's own type does not.
_IGNORED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
_LIBRARIES = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__)


class Known(NamedTuple):
    """A tensor that depends on no input and no parameter. PyTorch computes those here and now."""

    tensor: Any
    #: Its name, if it is a buffer.
    name: str | None = None


@dataclass(frozen=True)
class Failure:
    """Stands for a value that needs ops which could not be translated. It may go unused."""

    reasons: tuple[str, ...]


@dataclass
class Variables:
    """The variables of a module, which its traces in both modes share."""

    is_sparse: bool
    symbols: dict[str, Symbol] = field(default_factory=dict)
    #: The buffers that training changes.
    changing: set[str] = field(default_factory=set)

    def read(self, name: str, tensor: Any) -> Symbol:
        """Variables are float32. A counter is a mean over micro-batches, so it is rounded."""
        if name not in self.symbols:
            self.symbols[name] = variable(name, tuple(tensor.shape))
        symbol, dtype = self.symbols[name], name_torch_dtype(tensor.dtype)
        return symbol if dtype == "float32" else cast(apply("round", symbol), dtype)


class Translator:
    """Translates one exported program, by calling the rule of each of its ops."""

    def __init__(self, variables: Variables, rows: Symbol, *, is_training: bool) -> None:
        self._variables, self._rows, self._is_training = variables, rows, is_training
        self._values: dict[Node, Any] = {}
        #: For a view, the node whose memory it shares. An alias is that node under another name.
        self._parents: dict[Node, Node] = {}
        self._aliases: dict[Node, Node] = {}
        #: The writes to each owner of memory so far, and how many of those each view has seen.
        self._writes: Counter[Node] = Counter()
        self._seen: dict[Node, int] = {}
        self._without_gradient: set[Node] = set()
        self._block_results: dict[Node, Sequence[Any]] = {}
        self._buffers: dict[Node, str] = {}
        #: Whether views are being taken of floats that stand in for another dtype.
        self._is_placing = False
        #: Each translated value, to check its shape by.
        self.results: list[Value] = []

    def translate(self, program: Any, inputs: Sequence[Symbol], names: Mapping[int, str]) -> Any:
        """Return the values of a program's outputs. `names` has each tensor's, by its `id`."""
        nodes, given = {node.name: node for node in program.graph.nodes}, iter(inputs)
        stored = {**program.state_dict, **program.constants}
        for spec in program.graph_signature.input_specs:
            node, role = nodes[spec.arg.name], spec.kind.name
            if role == "USER_INPUT":
                self._values[node] = Value.of(next(given), node.meta["val"], "input")
                continue
            tensor = stored[spec.target]
            name = names.get(id(tensor))
            if role == "BUFFER" and name:
                self._buffers[node] = name
            if name and (role == "PARAMETER" or name in self._variables.changing):
                self._values[node] = Value.of(self._variables.read(name, tensor), tensor)
            else:
                self._values[node] = Known(tensor.detach(), name)
        return [self._lift(self._read(node)) for node in self._run(program.graph_module, True)]

    def list_updates(self) -> dict[str, Any]:
        """Return the last value of each buffer that was written to."""
        pairs = self._buffers.items()
        return {name: self._lift(self._values[n]) for n, name in pairs if self._writes[n]}

    def _run(self, module: Any, has_gradient: bool) -> Sequence[Any]:
        for node in module.graph.nodes:
            if node.op == "output":
                return [self._aliases.get(result, result) for result in node.args[0]]
            if node.op != "call_function":
                continue
            if not has_gradient:
                self._without_gradient.add(node)
            name = _name_op(node)
            if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
                self._enter_block(module, node, has_gradient)
            elif node.target is operator.getitem and node.args[0] in self._block_results:
                self._aliases[node] = self._block_results[node.args[0]][node.args[1]]
            elif _writes_in_place(node):
                self._write(node)
            else:
                self._values[node] = self._evaluate(node)
                if _shares_memory(node):
                    self._parents[node] = self._aliases.get(node.args[0], node.args[0])
                    self._seen[node] = self._writes[self._find_owner(node)]
        raise AssertionError("a graph ends in its outputs")

    def _enter_block(self, module: Any, node: Node, has_gradient: bool) -> None:
        at = 4 if _name_op(node) == "wrap_with_autocast" else 1
        if at == 4 and node.args[2]:
            raise GraphError(f"{_locate(node)}: autocast is on, and training is in float32 only")
        block = getattr(module, node.args[at].target)
        inner = block.graph.find_nodes(op="placeholder")
        for placeholder, outer in zip(inner, node.args[at + 1 :], strict=True):
            self._aliases[placeholder] = self._aliases.get(outer, outer)
        self._block_results[node] = self._run(block, node.args[0] if at == 1 else has_gradient)

    def _find_owner(self, node: Node) -> Node:
        node = self._aliases.get(node, node)
        while node in self._parents:
            node = self._parents[node]
        return node

    def _read(self, node: Node) -> Any:
        node = self._aliases.get(node, node)
        if node in self._parents and self._seen[node] != self._writes[self._find_owner(node)]:
            self._seen[node] = self._writes[self._find_owner(node)]
            self._values[node] = self._evaluate(node)
        return self._values[node]

    def _write(self, node: Node) -> None:
        target = self._aliases.get(node.args[0], node.args[0])
        owner = self._find_owner(target)
        new, self._aliases[node] = self._evaluate(node), target
        if owner in self._buffers:
            self._variables.changing.add(self._buffers[owner])
        elif owner.op == "placeholder" and _is_learned(self._values[owner]):
            new = _fail(node, "it writes to a parameter")
        elif node in self._without_gradient and _is_learned(self._values[owner]):
            is_inside = owner in self._without_gradient
            new = new if is_inside else _fail(node, "under no_grad, it writes to an activation")
        if target is not owner and not isinstance(new, Failure):
            new = self._write_view(node, owner, target, new)
        self._values[owner] = new
        self._writes[owner] += 1

    def _write_view(self, node: Node, owner: Node, view: Node, new: Any) -> Any:
        """Return the owner's new value. The gradient of a view puts each element in its place."""
        self._writes[owner] += 1
        if isinstance(self._values[owner], Known) and isinstance(new, Known):
            self._values[owner] = Known(self._values[owner].tensor.clone())
            if isinstance(known := self._read(view), Known):
                known.tensor.copy_(new.tensor)
                return self._values[owner]
            self._writes[owner] += 1
        old, tensor = self._lift(self._values[owner]), owner.meta["val"]
        if isinstance(old, Failure):
            return old
        dtype = old.torch_dtype if tensor.is_floating_point() else "float64"
        self._values[owner] = whole = Value.of(identity(cast(old, dtype)), tensor)
        self._is_placing = True
        part, new = self._read(view), cast(self._lift(new), dtype)
        self._is_placing = False
        if isinstance(part, Failure):
            return part
        placed, marks = (
            backpropagate(part.heads, x.heads, whole.heads, stop_at={whole.operation})[0]
            for x in (new, broadcast_like(1, new))
        )
        if placed is None or marks is None:
            return _fail(node, "it writes to a view that is detached")
        return Value.of(cast(where(marks, placed, whole), old.torch_dtype), tensor)

    def _evaluate(self, node: Node) -> Any:
        name, result = _name_op(node), node.meta.get("val")
        try:
            if isinstance(result, torch.SymInt):
                return read_size(result)
            if result is None or isinstance(result, torch.SymBool):  # An assertion on sizes.
                return None
            args, kwargs = map_arg((node.args, node.kwargs), self._read)
            leaves = list(_flatten([*args, *kwargs.values()]))
            if node.target is operator.getitem:
                return args[0] if isinstance(args[0], Failure) else args[0][args[1]]
            is_known = not any(isinstance(x, Symbol | Rows | Failure) for x in leaves)
            if is_known and _can_fold(node):
                return _fold(node, args, kwargs)
            reasons = [reason for x in leaves if isinstance(x, Failure) for reason in x.reasons]
            if name not in RULES:
                reasons += _fail(node, "it has no rule").reasons
            if name != "embedding_bag" and any(getattr(x, "origin", "") == OFFSETS for x in leaves):
                reasons += _fail(node, "only an EmbeddingBag can read offsets").reasons
            if reasons:
                return Failure(tuple(dict.fromkeys(reasons)))
            with ScopeOverride(location=_locate(node)):
                return self._apply_rule(node, *_bind(node, self._lift(args), self._lift(kwargs)))
        except GraphError as error:
            return _fail(node, str(error))

    def _apply_rule(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, result = _name_op(node), node.meta["val"]
        shared = self._variables
        context = Context(result, self._rows, self._is_training, shared.changing, shared.is_sparse)
        try:
            built = RULES[name](context, *args, **kwargs)
        except TypeError as error:
            raise GraphError(f"its rule does not take these arguments ({error})") from error
        is_stepped = name == "arange" and len(args) == 3 and args[0] == 0
        origin = f"arange by {args[2] if is_stepped else 1}" if name == "arange" else name
        dtypes = {x.torch_dtype for x in _flatten(args) if isinstance(x, Value)}

        def finish(symbol: Symbol, tensor: Any) -> Value:
            if not self._is_placing and (dtypes != {"float32"} or tensor.dtype != torch.float32):
                symbol = cast(symbol, name_torch_dtype(tensor.dtype))
            symbol = stop_gradient(symbol) if node in self._without_gradient else symbol
            self.results.append(Value.of(symbol, tensor, origin))
            return self.results[-1]

        if not isinstance(result, list | tuple):
            return finish(built, result)
        rest = [_fail(node, "one of its further results is used")] * (len(result) - len(built))
        return [*map(finish, built, result), *rest]

    def _lift(self, value: Any) -> Any:
        """Return a value, or a collection of them, with each `Known` as a symbol."""
        if isinstance(value, Known):
            tensor, name = value
            if name and tensor.dtype == torch.float32:
                return Value.of(self._variables.read(name, tensor), tensor)
            return Value.of(_make_constant(tensor), tensor)
        if isinstance(value, list | tuple):
            return list(map(self._lift, value))
        return {k: self._lift(v) for k, v in value.items()} if isinstance(value, dict) else value


def _name_op(node: Node) -> str:
    """Return the name of a node's rule: the same for all overloads, and whether in place or not."""
    packet = getattr(node.target, "overloadpacket", node.target)
    name = re.sub(r"^__i?(and|or|xor)__$", r"bitwise_\1", packet.__name__).rstrip("_")
    namespace = getattr(node.target, "namespace", "aten")
    return name if namespace in ("aten", "higher_order") else f"{namespace}.{name}"


def _locate(node: Node) -> str:
    """Return the innermost line of a node's stack that is not PyTorch's own."""
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else "an unknown line"


def _fail(node: Node, reason: str) -> Failure:
    return Failure((f"{node.target} ({_locate(node)}): {reason}",))


def _flatten(values: Any) -> Iterator[Any]:
    for value in values:
        yield from (
            _flatten(value)
            if type(value) is not Known and isinstance(value, list | tuple)
            else [value]
        )


def _is_learned(value: Any) -> bool:
    return isinstance(value, Value) and value.torch_dtype == "float32" and value.origin != "input"


def _writes_in_place(node: Node) -> bool:
    arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
    return bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)


def _shares_memory(node: Node) -> bool:
    """Whether a result is a view of the first argument. For a reshape, that depends on strides."""
    if not node.args or not isinstance(node.args[0], Node):
        return False
    results, sources = (
        {x.untyped_storage()._cdata for x in _flatten([n.meta.get("val")]) if torch.is_tensor(x)}
        for n in (node, node.args[0])
    )
    is_pick = node.target is operator.getitem
    return bool(results & sources) and (not is_pick or _shares_memory(node.args[0]))


def _can_fold(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return hasattr(node.target, "_schema") and not is_random and "batch_norm" not in _name_op(node)


def _fold(node: Node, args: Any, kwargs: Any) -> Any:
    def unwrap(value: Any) -> Any:
        if isinstance(value, Known):
            return value.tensor
        return list(map(unwrap, value)) if isinstance(value, list | tuple) else value

    tensors = unwrap(args)
    if _writes_in_place(node):
        tensors[0] = tensors[0].clone()
    result = node.target(*tensors, **{key: unwrap(value) for key, value in kwargs.items()})
    if _name_op(node).startswith(("empty", "new_empty")):
        result.zero_()
    return map_aggregate(result, lambda x: Known(x) if torch.is_tensor(x) else x)


def _bind(node: Node, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return every positional argument of the op's schema, and the keywords that were given."""
    for argument in node.target._schema.arguments[len(args) :]:
        if not argument.kwarg_only:
            args.append(kwargs.pop(argument.name, argument.default_value))
    return args, {key: value for key, value in kwargs.items() if key not in _IGNORED}


def _make_constant(tensor: Any) -> Symbol:
    """Along an axis on which nothing changes, it stores one element."""
    array = functools.reduce(_drop_repeats, range(tensor.ndim), tensor.numpy())
    symbol = constant(array)
    return symbol if array.shape == tensor.shape else broadcast_to(symbol, tuple(tensor.shape))


def _drop_repeats(array: Any, axis: int) -> Any:
    first = array.take([0], axis) if array.size else array
    return first if np.all(array == first) else array
