"""`Graph`: a list of outputs, and the queries, copies and files of the nodes behind them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from ...core.errors import GraphError, GraphIndexError, ShapeError, list_choices
from ...core.files import as_archive_error, write_atomically
from . import printing, serialization
from .inference import infer_types
from .node import (
    Operand,
    Operation,
    Output,
    as_output,
    index_variables,
    name_output,
    split_variables,
    to_output,
    walk_from,
)
from .scopes import locate_caller, read_attr, update_attrs
from .shapes import PartialShape, check_shape
from .types import DTYPES, TensorType, name_dtype

_Shapes: TypeAlias = tuple[list[PartialShape], list[PartialShape], list[PartialShape]]


class Graph:
    """Some outputs, its `heads`, and all the nodes that they depend on.

    Users know it as `Symbol`, the subclass that adds operators and binding. The compiler, on which
    binding depends, knows only this class.
    """

    __slots__ = ("backend", "heads")

    def __init__(
        self, heads: Operation | Output | Iterable[Output], backend: str | None = None
    ) -> None:
        if isinstance(heads, Operation):
            heads = heads.outputs[: heads.num_outputs]
        self.heads = tuple(map(to_output, [heads] if isinstance(heads, Output) else heads))
        #: The backend that binding uses unless it is given another. None means the default.
        self.backend = backend
        if not self.heads:
            raise GraphError("a symbol needs at least one output")

    def _select(self, heads: Output | Iterable[Output]) -> Self:
        return type(self)(heads, self.backend)

    def __len__(self) -> int:
        return len(self.heads)

    def __iter__(self) -> Iterator[Self]:
        return (self._select(head) for head in self.heads)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.list_outputs()

    def __getitem__(self, key: int | str | slice) -> Self:
        """Select outputs by position, or by a name from `list_outputs`."""
        if isinstance(key, str):
            names = self.list_outputs()
            matches = {head for head, name in zip(self.heads, names, strict=True) if name == key}
            if len(matches) > 1:
                raise GraphError(f"{len(matches)} outputs are named {key!r}; select by position")
            if not matches:
                raise GraphIndexError(f"there is no output {key!r}; {list_choices(key, names)}")
            return self._select(matches)
        try:
            return self._select(self.heads[key])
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
        """The node that all the outputs belong to."""
        if self.name is None:
            raise GraphError(f"{self!r} has outputs of several nodes; select one, as in symbol[0]")
        return self.heads[0].operation

    @property
    def as_output(self) -> Output:
        """The only output."""
        if len(self.heads) > 1:
            raise GraphError(
                f"{self!r} has {len(self)} outputs where one is needed ({locate_caller()}); "
                "select one, as in symbol[0]"
            )
        return self.heads[0]

    @property
    def type(self) -> TensorType:
        """The shape and dtype of the only output."""
        node, index = self.as_output
        return (node.types or infer_types(walk_from(self.heads))[node])[index]

    @property
    def shape(self) -> PartialShape:
        """The shape that the variables' shapes imply. In `run_model`, that is the real shape."""
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.type.dtype]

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
        """Return the outputs' names: `<node>_<output>`, or a variable's name."""
        return list(map(name_output, self.heads))

    def get_internals(self) -> Self:
        """Return every variable and every node's outputs, depth first."""
        nodes = walk_from(self.heads)
        return self._select(node.output(i) for node in nodes for i in range(node.num_outputs))

    def copy(self) -> Self:
        """Return the same graph made of new nodes, so that their attributes can be set apart."""
        return self.substitute()

    def substitute(self, /, **replacements: Operand) -> Self:
        """Return a copy of the graph in which the named variables are other symbols."""
        nodes = walk_from(self.heads)
        variables = index_variables(nodes) if replacements else {}
        copies: dict[Output, Output] = {}
        for name, value in replacements.items():
            if name not in variables:
                raise GraphError(f"there is no input {name!r}; {list_choices(name, variables)}")
            copies[variables[name].output(0)] = as_output(value)
        for node in nodes:
            if node.output(0) not in copies:
                controls = tuple(copies[c.output(0)].operation for c in node.control_inputs)
                copy = node.copy_with(tuple(copies[source] for source in node.inputs), controls)
                copy.types = None
                if not all(state.is_variable for state in copy.list_states()):
                    raise GraphError(f"only a variable can replace a state that {node} updates")
                copies.update(zip(node.outputs, copy.outputs, strict=False))
        return self._select(copies[head] for head in self.heads)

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
        inferred = self.infer_shape_partial(**shapes)
        names = self.list_arguments() + self.list_auxiliary_states()
        pairs = zip(names, inferred[0] + inferred[2], strict=True)
        if unknown := [name for name, shape in pairs if shape is None]:
            raise ShapeError(
                f"the shapes of {unknown[:8]} cannot be inferred; give more shapes, or use "
                "infer_shape_partial"
            )
        return inferred

    def infer_shape_partial(self, /, **shapes: Sequence[int | None]) -> _Shapes:
        """Like `infer_shape`, with None for each shape whose rank is unknown."""
        checked = {name: None if s is None else check_shape(name, s) for name, s in shapes.items()}
        arguments, outputs, states = ([t.shape for t in part] for part in self._infer(checked, {}))
        return arguments, outputs, states

    def infer_type(self, /, **dtypes: Any) -> tuple[list[np.dtype[Any]], ...]:
        """Return dtypes in the order of `infer_shape`. Those given override the variables' own."""
        checked = {name: name_dtype(dtype) for name, dtype in dtypes.items()}
        return tuple([DTYPES[t.dtype] for t in part] for part in self._infer({}, checked))

    def _infer(
        self, shapes: Mapping[str, PartialShape], dtypes: Mapping[str, str]
    ) -> Iterator[list[TensorType]]:
        nodes = walk_from(self.heads)
        types = infer_types(nodes, shapes, dtypes)
        arguments, states = split_variables(nodes)
        yield [types[node][0] for node in arguments]
        yield [types[node][index] for node, index in self.heads]
        yield [types[node][0] for node in states]

    def to_json(self) -> str:
        """Return the graph as text that `from_json` reads. Equal graphs give equal text."""
        return serialization.encode(self.heads, self.backend)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_json` to a file, whole or not at all."""
        text = self.to_json()
        with as_archive_error(f"write {path}"), write_atomically(path) as file:
            file.write(text.encode())

    def to_text(self, /, **shapes: Sequence[int | None]) -> str:
        """Return a line per node, with the types that follow from `shapes`."""
        return printing.to_text(self.heads, shapes)

    def to_dot(self, /, **shapes: Sequence[int | None]) -> str:
        """Return the graph in Graphviz's language, with a cluster per placement group."""
        return printing.to_dot(self.heads, shapes)

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        names = [name_output(head) for head in self.heads[:4]] + ["..."] * (len(self) > 4)
        return f"<Symbol {self.name or ', '.join(names)}>"

    def __copy__(self) -> Self:
        return self.copy()
