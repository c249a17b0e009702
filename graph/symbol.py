"""`Symbol`: a list of outputs, and the graph behind them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..core.checks import check_integer
from ..core.cpu.jit import Array
from ..core.errors import GraphError, GraphIndexError, ShapeError, list_choices
from . import saving, text
from .ir.inference import infer_types
from .ir.literals import to_array
from .ir.node import (
    Operation,
    Output,
    check_op,
    index_variables,
    name_node,
    name_output,
    split_variables,
    to_output,
    walk_from,
)
from .ir.op import Op
from .ir.scopes import SCOPE, locate_caller, read_attr, update_attrs
from .ir.sources import Constant, Variable
from .ir.types import DTYPES, PartialShape, TensorType, check_shape, name_dtype

if TYPE_CHECKING:
    from ..accumulators import AccumulatorRegistry
    from .runtime.arrays import ExecutorArrays
    from .runtime.executor import Executor

#: A symbol, or what `constant` takes.
Operand: TypeAlias = Any
GradReq: TypeAlias = str | Mapping[str, str] | Sequence[str]
Arrays: TypeAlias = Mapping[str, Array] | Sequence[Array]
_Shapes: TypeAlias = tuple[list[PartialShape], list[PartialShape], list[PartialShape]]


_Operator: TypeAlias = Callable[["Symbol", Operand], "Symbol"]


def _binary(op_name: str) -> tuple[_Operator, _Operator]:
    def direct(self: "Symbol", other: Operand) -> "Symbol":
        return apply(op_name, self, other) if _is_operand(other) else NotImplemented

    def reflected(self: "Symbol", other: Operand) -> "Symbol":
        return apply(op_name, other, self) if _is_operand(other) else NotImplemented

    return direct, reflected


def _is_operand(value: object) -> bool:
    kinds = Symbol, Output, int, float, str, list, tuple, np.ndarray, np.generic
    return isinstance(value, kinds)


class Symbol:
    """Outputs of a graph. Operators build new nodes, `==` included; indexing selects an output."""

    __slots__ = ("backend", "heads")
    __array_ufunc__ = None  # So that `array + symbol` comes here, whole.

    def __init__(
        self, heads: Operation | Output | Iterable[Output], backend: str | None = None
    ) -> None:
        if isinstance(heads, Operation):
            heads = heads.outputs[: heads.num_outputs]
        self.heads = tuple(map(to_output, [heads] if isinstance(heads, Output) else heads))
        #: The backend that binding uses unless it is told another. None means the default.
        self.backend = backend
        if not self.heads:
            raise GraphError("a symbol needs at least one output")

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __mod__, __rmod__ = _binary("mod")
    __pow__, __rpow__ = _binary("power")
    __matmul__, __rmatmul__ = _binary("matmul")
    __and__, __rand__ = _binary("logical_and")
    __or__, __ror__ = _binary("logical_or")
    __lt__, __gt__ = _binary("less")[0], _binary("greater")[0]
    __le__, __ge__ = _binary("less_equal")[0], _binary("greater_equal")[0]
    __eq__, __ne__ = _binary("equal")[0], _binary("not_equal")[0]  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "Symbol":
        return apply("negative", self)

    def __pos__(self) -> "Symbol":
        return self

    def __abs__(self) -> "Symbol":
        return apply("abs", self)

    def __invert__(self) -> "Symbol":
        return apply("logical_not", self)

    def __len__(self) -> int:
        return len(self.heads)

    def __iter__(self) -> Iterator["Symbol"]:
        return (Symbol(head, self.backend) for head in self.heads)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.list_outputs()

    def __getitem__(self, key: int | str | slice) -> "Symbol":
        """Select outputs by position, or by a name from `list_outputs`."""
        if isinstance(key, str):
            names = self.list_outputs()
            found = {head for head, name in zip(self.heads, names, strict=True) if name == key}
            if len(found) > 1:
                raise GraphError(f"{len(found)} outputs are named {key!r}; select by position")
            if not found:
                raise GraphIndexError(f"there is no output {key!r}; {list_choices(key, names)}")
            return Symbol(found, self.backend)
        try:
            return Symbol(self.heads[key], self.backend)
        except (IndexError, TypeError):
            raise GraphIndexError(
                f"the symbol has {len(self)} output(s), so it has no output {key!r}; to index a "
                "tensor's elements, use `slice` or `gather`"
            ) from None

    @property
    def num_outputs(self) -> int:
        return len(self.heads)

    @property
    def name(self) -> str | None:
        """The name of the node that all the outputs belong to, or None for a group."""
        nodes = {head.operation for head in self.heads}
        return nodes.pop().name if len(nodes) == 1 else None

    @property
    def operation(self) -> Operation:
        if self.name is None:
            raise GraphError(f"{self!r} has outputs of several nodes; select one, as in symbol[0]")
        return self.heads[0].operation

    @property
    def as_output(self) -> Output:
        if len(self.heads) > 1:
            raise GraphError(
                f"{self!r} has {len(self)} outputs where one is needed ({locate_caller()}); "
                "select one, as in symbol[0]"
            )
        return self.heads[0]

    @property
    def type(self) -> TensorType:
        node, index = self.as_output
        return (node.types or infer_types(walk_from(self.heads))[node])[index]

    @property
    def shape(self) -> PartialShape:
        """What the variables' own shapes imply. In `run_model`, that is the real shape."""
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.type.dtype]

    def numpy(self) -> Array:
        """Return the value, read-only. A symbol has one only while `run_model` runs eagerly."""
        read = getattr(SCOPE.get().recorder, "read", None)
        if read is None:
            raise GraphError(
                f"{self!r} has no value here ({locate_caller()}), since nothing has run; use "
                "`where` in place of `if`, or `run_model` with use_function=False"
            )
        value: Array = read(self.as_output)
        return value

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def list_inputs(self) -> list[str]:
        """Return the names of all the variables, depth first from the outputs."""
        return [node.name for node in walk_from(self.heads) if node.is_variable]

    def list_arguments(self) -> list[str]:
        """Return the inputs that no op updates."""
        return [node.name for node in split_variables(walk_from(self.heads))[0]]

    def list_auxiliary_states(self) -> list[str]:
        """Return the inputs that an op updates, such as running statistics."""
        return [node.name for node in split_variables(walk_from(self.heads))[1]]

    def list_outputs(self) -> list[str]:
        return list(map(name_output, self.heads))

    def get_internals(self) -> "Symbol":
        """Return every variable and every node's outputs, depth first."""
        nodes = walk_from(self.heads)
        return Symbol(
            (node.output(i) for node in nodes for i in range(node.num_outputs)), self.backend
        )

    def copy(self) -> "Symbol":
        """Return the same graph made of new nodes, whose attributes are their own."""
        return self.substitute()

    def substitute(self, /, **replacements: Operand) -> "Symbol":
        """Return a copy of the graph in which the named variables are other symbols."""
        nodes = walk_from(self.heads)
        variables = index_variables(nodes) if replacements else {}
        moved: dict[Output, Output] = {}
        for name, value in replacements.items():
            if name not in variables:
                raise GraphError(f"there is no input {name!r}; {list_choices(name, variables)}")
            moved[variables[name].output(0)] = as_symbol(value).as_output
        for node in nodes:
            if node.output(0) not in moved:
                controls = tuple(moved[c.output(0)].operation for c in node.control_inputs)
                copy = node.derive(tuple(moved[source] for source in node.inputs), controls)
                copy.types = None
                if not all(state.is_variable for state in copy.list_states()):
                    raise GraphError(f"only a variable can replace a state that {node} updates")
                moved.update(zip(node.outputs, copy.outputs, strict=False))
        return Symbol((moved[head] for head in self.heads), self.backend)

    def attr(self, key: str) -> str | None:
        return read_attr(self.operation.attrs, key)

    def set_attr(self, key: str, value: str) -> None:
        self.set_attrs({key: value})

    def set_attrs(self, attrs: Mapping[str, str] | None = None, /, **more: str) -> None:
        node = self.operation
        node.attrs = update_attrs(node.attrs, {**(attrs or {}), **more})

    def list_attr(self) -> dict[str, str]:
        return dict(self.operation.attrs)

    def attr_dict(self) -> dict[str, dict[str, str]]:
        """Return the attributes of every node that has some, by the node's name."""
        return {node.name: dict(node.attrs) for node in walk_from(self.heads) if node.attrs}

    def infer_shape(self, /, **shapes: Sequence[int | None]) -> _Shapes:
        """Return the shapes of the arguments, the outputs and the auxiliary states, as listed.

        A size may be None. Raises `ShapeError` on a conflict, or if an input's rank stays unknown.
        """
        found = self.infer_shape_partial(**shapes)
        names = self.list_arguments() + self.list_auxiliary_states()
        if unknown := [n for n, s in zip(names, found[0] + found[2], strict=True) if s is None]:
            raise ShapeError(
                f"the shapes of {unknown[:8]} cannot be inferred; give more shapes, or use "
                "infer_shape_partial"
            )
        return found

    def infer_shape_partial(self, /, **shapes: Sequence[int | None]) -> _Shapes:
        """Like `infer_shape`, with None for each shape whose rank is unknown."""
        given = {name: None if s is None else check_shape(name, s) for name, s in shapes.items()}
        arguments, outputs, states = ([t.shape for t in part] for part in self._infer(given, {}))
        return arguments, outputs, states

    def infer_type(self, /, **dtypes: Any) -> tuple[list[np.dtype[Any]], ...]:
        """Return dtypes in the order of `infer_shape`. Those given override the variables' own."""
        given = {name: name_dtype(dtype) for name, dtype in dtypes.items()}
        return tuple([DTYPES[t.dtype] for t in part] for part in self._infer({}, given))

    def _infer(
        self, shapes: Mapping[str, PartialShape], dtypes: Mapping[str, str]
    ) -> Iterator[list[TensorType]]:
        nodes = walk_from(self.heads)
        types = infer_types(nodes, shapes, dtypes)
        arguments, states = split_variables(nodes)
        yield [types[node][0] for node in arguments]
        yield [types[node][index] for node, index in self.heads]
        yield [types[node][0] for node in states]

    # The passes and the executor build symbols themselves, so what follows imports them late.

    def get_backend_symbol(self, name: str) -> "Symbol":
        """Return a copy that binds on this backend, with its rewrites that need no shapes."""
        from .passes.backends import find_backend

        return find_backend(name).run_passes(self.copy())

    def partition(self, n_stages: int, /, **shapes: Sequence[int]) -> "Symbol":
        """Return a copy in the groups "stage0", "stage1" and so on, of about equal cost to train.

        `shapes` are those of the data. The other arguments count as weights.
        """
        from .partition.balance import balance
        from .partition.placement import regroup

        given = {name: check_shape(name, shape) for name, shape in shapes.items()}
        weights = [name for name in self.list_arguments() if name not in shapes]
        stages = balance(self, check_integer("n_stages", n_stages, 1), given, weights)
        return regroup(self, [f"stage{stage}" for stage in stages])

    def infer_args_map(self, known: Mapping[str, Any], *, seed: int = 0) -> dict[str, Array]:
        """Return an array for each argument. `known` has arrays, which are kept, and shapes."""
        return self.infer_executor_arrays(known, "null", seed=seed).args

    def infer_executor_arrays(
        self, known: Mapping[str, Any], grad_req: GradReq = "write", *, seed: int = 0
    ) -> "ExecutorArrays":
        """Like `infer_args_map`, but return all that `bind(*arrays)` takes."""
        from .runtime.arrays import make_arrays

        return make_arrays(self, known, grad_req, seed, None, copy=False)

    def simple_bind(
        self,
        /,
        grad_req: GradReq = "write",
        *,
        shared_exec: "Executor | None" = None,
        backend: str | None = None,
        seed: int = 0,
        threads: int | None = None,
        accumulators: "AccumulatorRegistry | None" = None,
        group2ctx: Mapping[str, Any] | None = None,
        **shapes_or_arrays: Any,
    ) -> "Executor":
        """Return an executor with arrays of its own. A tuple is a shape; anything else is copied.

        Arrays that are not given are inferred and initialised from `seed`, or are those of
        `shared_exec` if it has them in the same shape.
        """
        from .runtime.arrays import make_arrays

        arrays = make_arrays(self, shapes_or_arrays, grad_req, seed, shared_exec, copy=True)
        return self.bind(
            *arrays,
            shared_exec=shared_exec,
            backend=backend,
            seed=seed,
            threads=threads,
            accumulators=accumulators,
            group2ctx=group2ctx,
        )

    def bind(
        self,
        args: Arrays,
        args_grad: Arrays | None = None,
        grad_req: GradReq = "write",
        aux_states: Arrays | None = None,
        *,
        shared_exec: "Executor | None" = None,
        backend: str | None = None,
        seed: int = 0,
        threads: int | None = None,
        accumulators: "AccumulatorRegistry | None" = None,
        group2ctx: Mapping[str, Any] | None = None,
    ) -> "Executor":
        """Return an executor that works in the caller's arrays, given by name or in listed order.

        Gradients and auxiliary states that are not given are made. `group2ctx` gives each placement
        group a place: a `Cluster.context`, or any other value for a thread of this process.
        """
        from .runtime.arrays import adopt_arrays
        from .runtime.executor import Executor

        arrays, types = adopt_arrays(self, args, args_grad, grad_req, aux_states, seed)
        backend = self.backend if backend is None else backend
        return Executor(
            self, arrays, types, backend, seed, threads, accumulators, shared_exec, group2ctx
        )

    def to_json(self) -> str:
        return saving.encode(self.heads, self.backend)

    @staticmethod
    def from_json(json: str | bytes) -> "Symbol":
        from .loading import from_json

        return from_json(json)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_json` to a file, whole or not at all."""
        saving.write(path, self.to_json())

    def to_text(self, /, **shapes: Sequence[int | None]) -> str:
        """Return a line per node, with the types that follow from `shapes`."""
        return text.to_text(self.heads, {n: check_shape(n, s) for n, s in shapes.items()})

    def to_dot(self, /, **shapes: Sequence[int | None]) -> str:
        """Return the graph in Graphviz's language, with a cluster per placement group."""
        return text.to_dot(self.heads, {n: check_shape(n, s) for n, s in shapes.items()})

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        names = [name_output(head) for head in self.heads[:4]] + ["..."] * (len(self) > 4)
        return f"<Symbol {self.name or ', '.join(names)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol.from_json, (self.to_json(),)

    def __copy__(self) -> "Symbol":
        return self.copy()


def apply(op: Op | str, /, *inputs: Operand, name: str | None = None) -> Symbol:
    """Add a node. An input that is None or left off becomes a variable, `<node>_<input>`."""
    op = check_op(op, {})
    name = name_node(op, name)
    names = op.input_names(len(inputs))
    sources = [None if value is None else _as_input(value) for value in inputs]
    sources += [None] * (len(names) - len(inputs))
    for i, input_name in enumerate(names):
        if sources[i] is None and (default := op.default_input(input_name)) is not None:
            sources[i] = apply(default, name=f"{name}_{input_name}").as_output
        elif sources[i] is None:
            declared = Variable(type=op.variable_dtype(input_name))
            sources[i] = Operation(declared, name=f"{name}_{input_name}").output(0)
    node = Operation(op, sources, name=name)
    recorder = SCOPE.get().recorder
    return Symbol(recorder(node) if recorder else node)


def _as_input(value: Operand) -> Output:
    if isinstance(value, Symbol):
        return value.as_output
    if type(value) in (bool, int, float):
        number = np.array(value if type(value) is not int or abs(value) < 2**63 else float(value))
        return apply(Constant(number, weak=True)).as_output
    return as_symbol(value).as_output


def as_symbol(value: Operand) -> Symbol:
    if isinstance(value, Symbol):
        return value
    return Symbol(value) if isinstance(value, Output) else apply(Constant(to_array(value)))


def list_tensors(tensors: Iterable[Operand]) -> list[Operand]:
    """Return the inputs of an op that takes any number of them, but none that is left open."""
    listed = list(tensors) if isinstance(tensors, Iterable) else []
    if not listed or any(tensor is None for tensor in listed):
        raise GraphError(f"expected one or more tensors ({locate_caller()}), not {tensors!r:.80}")
    return listed
