"""The nodes of a graph and their outputs: adding them, and sorting them topologically."""

import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...core.errors import GraphError, GraphIndexError
from .leaves import Constant, LeafOp, Variable
from .literals import to_array
from .op import BaseOp, make_op
from .scopes import SCOPE, check_name, locate_caller, read_attr
from .types import TensorType

#: A symbol with one output, an `Output`, or a literal such as `constant` takes.
Operand: TypeAlias = Any


class Output(NamedTuple):
    """One value of the graph: a node, and which of its outputs."""

    operation: "Operation"
    index: int  # type: ignore[assignment]

    @property
    def name(self) -> str:
        return f"{self.operation.name}:{self.index}"

    @property
    def type(self) -> TensorType:
        """The shape and dtype. Only nodes that are being compiled or traced carry them."""
        assert self.operation.types is not None
        return self.operation.types[self.index]


class Operation:
    """A node: an op applied to inputs. It is equal only to itself.

    An input given as None is bound later, by `bind_input`. Control inputs run first, but are not
    inputs. If `op` is a name, `params` are its parameters.
    """

    __slots__ = (
        "_has_consumer", "_inputs", "attrs", "control_inputs", "location", "name", "num_outputs",
        "op", "types",
    )  # fmt: skip

    def __init__(
        self,
        op: BaseOp | str,
        inputs: Sequence[Any] = (),
        *,
        name: str | None = None,
        control_inputs: Iterable["Operation"] = (),
        **params: Any,
    ) -> None:
        self.op = _check_op(op, params)
        scope = SCOPE.get()
        self.name: str = _name_node(self.op, name)
        self.location: str = scope.location or locate_caller()
        #: Replaced as a whole when it changes, since nodes share it.
        self.attrs: Mapping[str, str] = scope.attrs
        self.types: tuple[TensorType, ...] | None = None
        self.control_inputs: tuple[Operation, ...] = ()
        self._has_consumer = False
        names = self.op.input_names(len(inputs))
        if len(names) != len(inputs):
            raise GraphError(
                f"{self} takes {len(names)} inputs ({', '.join(names)}), not {len(inputs)}"
            )
        self.num_outputs = len(self.op.output_names(len(inputs)))
        self._inputs: tuple[Any, ...] = tuple(
            None if source is None else self._connect(input_name, source)
            for input_name, source in zip(names, inputs, strict=True)
        )
        inherited = () if isinstance(self.op, LeafOp) else scope.control_inputs
        for earlier in (*control_inputs, *inherited):
            self.add_control_input(earlier)

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def input_names(self) -> tuple[str, ...]:
        return self.op.input_names(len(self._inputs))

    @property
    def inputs(self) -> tuple[Output, ...]:
        if None in self._inputs:
            return tuple(map(self.input, range(len(self._inputs))))  # Raises.
        return self._inputs

    @property
    def outputs(self) -> tuple[Output, ...]:
        """All the outputs. A node that is being compiled also has one for each new state."""
        return tuple([Output(self, i) for i in range(len(self.types or ()) or self.num_outputs)])

    @property
    def is_variable(self) -> bool:
        return isinstance(self.op, Variable)

    @property
    def group(self) -> str | None:
        """The placement group that the node is tagged with."""
        return read_attr(self.attrs, "ctx_group") if self.attrs else None

    def input(self, index: int) -> Output:
        """Return the value that feeds an input."""
        source: Output | None = self._inputs[self._check_index(index, len(self._inputs), "input")]
        if source is None:
            raise GraphError(f"input {index} ({self.input_names[index]}) of {self} is not bound")
        return source

    def output(self, index: int) -> Output:
        return Output(self, self._check_index(index, self.num_outputs, "output"))

    def bind_input(self, index: int, source: Any) -> None:
        """Fill an input that was left open. One that is bound stays as it is."""
        index = self._check_index(index, len(self._inputs), "input")
        if self._inputs[index] is not None:
            raise GraphError(f"input {index} of {self} is already bound")
        self._refuse_cycle(to_output(source).operation)
        bound = self._connect(self.input_names[index], source)
        self._inputs = (*self._inputs[:index], bound, *self._inputs[index + 1 :])

    def add_control_input(self, earlier: "Operation") -> None:
        """Make `earlier` run whenever this node does, and before it."""
        if not isinstance(earlier, Operation):
            raise GraphError(f"a control input is an Operation, not {earlier!r}")
        if isinstance(self.op, LeafOp):
            raise GraphError(f"{self} does not run, so it cannot have a control input")
        if earlier not in self.control_inputs:
            self._refuse_cycle(earlier)
            earlier._has_consumer = True
            self.control_inputs = (*self.control_inputs, earlier)

    def copy_with(
        self,
        inputs: tuple[Output, ...],
        control_inputs: tuple["Operation", ...] = (),
        op: BaseOp | None = None,
        types: tuple[TensorType, ...] | None = None,
    ) -> "Operation":
        """Return a node with this one's name, line and attributes. Nothing is checked.

        It has the same op and outputs too, unless another `op` and its output `types` are given.
        """
        copy = object.__new__(Operation)
        copy.op, copy._inputs, copy.control_inputs = op or self.op, inputs, control_inputs
        copy.name, copy.location, copy.attrs = self.name, self.location, self.attrs
        copy.num_outputs = len(types) if types else self.num_outputs
        copy.types, copy._has_consumer = types or self.types, True
        return copy

    def list_states(self) -> list["Operation"]:
        """Return the variables that this node updates."""
        names = self.input_names if self.op.states else ()
        return [self.input(names.index(state)).operation for state in self.op.states]

    def _connect(self, input_name: str, source: Any) -> Output:
        output = to_output(source)
        if input_name in self.op.states and not output.operation.is_variable:
            raise GraphError(
                f"{self} updates its input {input_name!r}, which must therefore be a variable, "
                f"not {output.operation}"
            )
        output.operation._has_consumer = True
        return output

    def _refuse_cycle(self, earlier: "Operation") -> None:
        # A node that nothing uses closes no cycle, so building in order never searches the graph.
        if earlier is self or (self._has_consumer and self in walk([earlier], edges=_bound_edges)):
            raise GraphError(f"{self} cannot depend on {earlier}: that would make a cycle")

    def _check_index(self, index: Any, count: int, what: str) -> int:
        if isinstance(index, bool) or not hasattr(index, "__index__") or not 0 <= index < count:
            raise GraphIndexError(f"{self} has {count} {what}(s), so it has no {what} {index!r}")
        return operator.index(index)

    def __str__(self) -> str:
        return f"{self.op.name} {self.name!r} ({self.location})"

    def __repr__(self) -> str:
        return f"<Operation {self}>"


def add_node(op: BaseOp | str, /, *inputs: Operand, name: str | None = None) -> Sequence[Output]:
    """Add a node and return its outputs, or those that the scope's recorder puts in their place.

    An input that is None or left off becomes a variable, `<node>_<input>`.
    """
    op = _check_op(op, {})
    name = _name_node(op, name)
    input_names = op.input_names(len(inputs))
    sources = [None if value is None else _as_input(value) for value in inputs]
    sources += [None] * (len(input_names) - len(inputs))
    for i, input_name in enumerate(input_names):
        if sources[i] is None and (default := op.default_input(input_name)) is not None:
            sources[i] = add_node(default, name=f"{name}_{input_name}")[0]
        elif sources[i] is None:
            variable = Variable(type=op.variable_dtype(input_name))
            sources[i] = Operation(variable, name=f"{name}_{input_name}").output(0)
    node = Operation(op, sources, name=name)
    recorder = SCOPE.get().recorder
    return recorder(node) if recorder else node.outputs


def _as_input(value: Operand) -> Output:
    """A Python number becomes a weak constant, which takes the dtype of the other inputs."""
    if type(value) in (bool, int, float):
        number = np.array(value if type(value) is not int or abs(value) < 2**63 else float(value))
        return add_node(Constant(number, weak=True))[0]
    return as_output(value)


def as_output(value: Operand) -> Output:
    """Return a symbol's one output, or add a constant for a literal."""
    if isinstance(value, Output):
        return to_output(value)
    return getattr(value, "as_output", None) or add_node(Constant(to_array(value)))[0]


def _check_op(op: BaseOp | str, params: Mapping[str, Any]) -> BaseOp:
    """Return a registered op, given itself or its name and parameters."""
    if isinstance(op, str):
        return make_op(op, params)
    if not isinstance(op, BaseOp) or params:
        raise GraphError(f"expected an op's name with parameters, or an Op without, not {op!r}")
    if "name" not in vars(type(op)):
        raise GraphError(f"{type(op).__name__} must be registered with @register_op before use")
    return op


def _name_node(op: BaseOp, name: str | None) -> str:
    """Return the name for a new node: the user's, the scope's, or a numbered one."""
    if name is not None:
        return check_name(name)
    return SCOPE.get().name or f"{op.name}{next(SCOPE.get().counters[op.name])}"


def to_output(source: Any) -> Output:
    """Accept an `Output`, or a symbol that has just one."""
    output = source if isinstance(source, Output) else getattr(source, "as_output", None)
    if not isinstance(output, Output) or not isinstance(output.operation, Operation):
        raise GraphError(f"expected a Symbol or an Output, not {source!r:.80}")
    if output.operation.types is None:
        output.operation._check_index(output.index, output.operation.num_outputs, "output")
    return output


def all_edges(node: Operation) -> Iterable[Operation]:
    """Return the nodes that must run before this one: its inputs and its control inputs."""
    return [source.operation for source in node.inputs] + list(node.control_inputs)


def data_edges(node: Operation) -> Iterable[Operation]:
    return [source.operation for source in node.inputs]


def _bound_edges(node: Operation) -> Iterable[Operation]:
    return [source.operation for source in node._inputs if source] + list(node.control_inputs)


def walk(
    roots: Iterable[Operation],
    skip: Container[Operation] = (),
    edges: Callable[[Operation], Iterable[Operation]] = all_edges,
) -> list[Operation]:
    """Return the roots and all that they depend on, depth first: each node after its inputs."""
    order: list[Operation] = []
    seen: set[Operation] = set()
    path: list[Operation] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen and node not in skip:
                seen.add(node)
                path.append(node)
                pending.append(iter(edges(node)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def walk_from(heads: Iterable[Output]) -> list[Operation]:
    """Return the nodes of the graph that has these outputs, in the order of `walk`."""
    return walk(head.operation for head in heads)


def index_variables(nodes: Iterable[Operation]) -> dict[str, Operation]:
    """Return the variables by name, in order."""
    variables: dict[str, Operation] = {}
    for node in nodes:
        if node.is_variable and variables.setdefault(node.name, node) is not node:
            raise GraphError(
                f"two variables are named {node.name!r}, from {variables[node.name].location} and "
                f"{node.location}; rename one, or use one symbol in both places to share it"
            )
    return variables


def split_variables(nodes: Sequence[Operation]) -> tuple[list[Operation], list[Operation]]:
    """Return the arguments, and the auxiliary states: the variables that some op updates."""
    updated = {state for node in nodes for state in node.list_states()}
    variables = [node for node in nodes if node.is_variable]
    return [v for v in variables if v not in updated], [v for v in variables if v in updated]


def name_output(output: Output) -> str:
    """Return the name under which `list_outputs` shows a value."""
    node = output.operation
    if node.is_variable:
        return node.name
    return f"{node.name}_{node.op.output_names(node.num_inputs)[output.index]}"
