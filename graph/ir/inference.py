"""Shape and dtype inference. Knowledge flows both ways along edges, until none is new."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ...core.errors import GraphError, ShapeError, StampflowError, list_choices
from .leaves import Constant, Variable
from .node import Operation, Output, index_variables
from .op import BaseOp, as_tuple
from .shapes import PartialShape, check_shape, merge_shapes
from .types import FLOATS, TensorType, name_dtype

Types: TypeAlias = tuple[TensorType, ...]


def infer_types(
    nodes: Sequence[Operation],
    shapes: Mapping[str, PartialShape] | None = None,
    dtypes: Mapping[str, str] | None = None,
) -> dict[Operation, Types]:
    """Return the types of each node's outputs and new states, given some variables' by name.

    A shape must agree with the variable's own, while a dtype overrides it.
    """
    shapes, dtypes = shapes or {}, dtypes or {}
    variables = index_variables(nodes)
    for name in (*shapes, *dtypes):
        if name not in variables:
            raise GraphError(f"the graph has no input {name!r}; {list_choices(name, variables)}")
    solver = _Solver(nodes)
    for name, node in variables.items():
        solver.declare(node, shapes.get(name), dtypes.get(name))
    return solver.solve()


def infer_node(node: Operation, inputs: Types, outputs: Types | None = None) -> tuple[Types, Types]:
    """Apply one node's rules. Return what is then known of its inputs and of its outputs."""
    if isinstance(node.op, Constant):
        return (), (node.op.type,)
    try:
        return apply_rules(node.op, inputs, outputs)
    except StampflowError as error:
        raise annotate_error(node, inputs, error) from None
    except Exception as error:
        raise annotate_error(node, inputs, error) from error


def annotate_error(
    node: Operation, inputs: Sequence[TensorType], error: Exception
) -> StampflowError:
    """Return a copy of the error that names the node, the user's line and the inputs' types."""
    described = ", ".join(f"{n}: {t}" for n, t in zip(node.input_names, inputs, strict=False))
    tail = f" [{described}]" if described else ""
    if isinstance(error, StampflowError):
        return type(error)(f"{node}: {error}{tail}")
    return GraphError(f"{node}: {type(error).__name__}: {error}{tail}")


@functools.lru_cache(maxsize=4096)
def apply_rules(op: BaseOp, inputs: Types, known: Types | None) -> tuple[Types, Types]:
    """Run an op's shape and dtype rules. Return the types of its inputs and of its outputs."""
    names, count = op.input_names(len(inputs)), len(op.output_names(len(inputs)))
    known_shapes = [t.shape for t in known[:count]] if known else [None] * count
    shapes = [t.shape for t in inputs]
    for name, required in op.input_shapes(tuple(shapes), known_shapes).items():
        i = names.index(name)
        try:
            shapes[i] = merge_shapes(shapes[i], required)
        except ShapeError:
            raise ShapeError(f"{name} needs the shape {required}, not {shapes[i]}") from None
    inputs = tuple(t._replace(shape=s) for t, s in zip(inputs, shapes, strict=True))

    dtypes = as_tuple(op.dtype(*op.operand_dtypes(*inputs)))
    output_shapes: Sequence[PartialShape] = [None] * count
    if None not in shapes:
        output_shapes = [op.shape(*shapes)] if count == 1 else op.shape(*shapes)
        output_shapes = [None if s is None else check_shape("an output", s) for s in output_shapes]
    outputs = []
    dtypes = dtypes * count if len(dtypes) == 1 else dtypes
    for shape, required, dtype in zip(output_shapes, known_shapes, dtypes, strict=True):
        try:
            outputs.append(TensorType(merge_shapes(shape, required), name_dtype(dtype)))
        except ShapeError:
            raise ShapeError(f"it gives the shape {shape}, where {required} is needed") from None
    return inputs, (*outputs, *(inputs[names.index(state)] for state in op.states))


class _Solver:
    """Applies the nodes' rules until no type changes.

    A value is refined only a few times, so the work is linear in the size of the graph.
    """

    def __init__(self, nodes: Sequence[Operation]) -> None:
        self._nodes = nodes
        self._types: dict[Operation, Types] = {}
        self._untyped: set[Operation] = set()
        self._pending: dict[Operation, None] = collections.OrderedDict()

    def declare(self, node: Operation, shape: PartialShape, dtype: str | None) -> None:
        assert isinstance(node.op, Variable)
        try:
            shape = merge_shapes(node.op.dims, shape)
        except ShapeError:
            raise ShapeError(f"{node} has the shape {node.op.dims}, not {shape}") from None
        if not (dtype or node.op.type):
            self._untyped.add(node)
        self._types[node] = (TensorType(shape, dtype or node.op.type or "float32"),)

    def solve(self) -> dict[Operation, Types]:
        for node in self._nodes:
            if not node.is_variable:
                if self._untyped:
                    self._infer_variable_dtypes(node)
                self._visit(node)
        while self._pending:
            node = next(iter(self._pending))
            del self._pending[node]
            self._visit(node)
        return self._types

    def _infer_variable_dtypes(self, node: Operation) -> None:
        """A variable without a dtype takes that of the floats which it first meets."""
        untyped = self._untyped.intersection(source.operation for source in node.inputs)
        typed = [self._types[s.operation][s.index] for s in node.inputs if s[0] not in untyped]
        floats = (t.dtype for t in typed if t.dtype in FLOATS and not t.weak)
        dtype = next(floats, "float32")
        for variable in untyped:
            self._types[variable] = (self._types[variable][0]._replace(dtype=dtype),)
        self._untyped -= untyped

    def _visit(self, node: Operation) -> None:
        sources, before = node.inputs, self._types.get(node)
        known = tuple([self._types[operation][index] for operation, index in sources])
        inputs, self._types[node] = infer_node(node, known, before)
        if before is not None and before != self._types[node]:
            self._revisit(node)
        if inputs != known:
            for source, old, new in zip(sources, known, inputs, strict=True):
                if old != new:
                    self._refine(source, new)

    def _refine(self, source: Output, value_type: TensorType) -> None:
        """If one value is two inputs of a node that disagree, its next visit will say so."""
        types = list(self._types[source.operation])
        types[source.index] = value_type
        self._types[source.operation] = tuple(types)
        self._revisit(source.operation)

    def _revisit(self, changed: Operation) -> None:
        for node in (changed, *self._consumers[changed]):
            if node in self._types and not node.is_variable:
                self._pending[node] = None

    @functools.cached_property
    def _consumers(self) -> dict[Operation, list[Operation]]:
        consumers = collections.defaultdict(list)
        for node in self._nodes:
            for source in node.inputs:
                consumers[source.operation].append(node)
        return consumers
