"""`Symbol`, the user's handle on a graph: its operators, and binding, loading and pickling it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..accumulators import AccumulatorRegistry
from ..core.checks import check_integer
from ..core.cpu.jit import Array
from ..core.errors import GraphError
from .executor import Executor
from .ir import serialization
from .ir.graph import Graph
from .ir.node import Operand as Operand
from .ir.node import Output, add_node, as_output
from .ir.op import BaseOp, check_instance
from .ir.scopes import SCOPE, locate_caller
from .ir.shapes import check_shape
from .partition.placement import balance_stages, regroup
from .passes.backends import find_backend, run_passes
from .runtime.arrays import ArrayArguments, ExecutorArrays, GradReq, make_arrays

_Operator: TypeAlias = Callable[["Symbol", Operand], "Symbol"]


def _binary(op_name: str) -> tuple[_Operator, _Operator]:
    """Return the two methods of an operator, such as `__add__` and `__radd__`."""

    def direct(self: "Symbol", other: Operand) -> "Symbol":
        return apply(op_name, self, other) if isinstance(other, _OPERANDS) else NotImplemented

    def reflected(self: "Symbol", other: Operand) -> "Symbol":
        return apply(op_name, other, self) if isinstance(other, _OPERANDS) else NotImplemented

    return direct, reflected


_OPERANDS = Graph, Output, int, float, str, list, tuple, np.ndarray, np.generic


class Symbol(Graph):
    """Outputs of a graph. Operators build new nodes, `==` included; indexing selects an output."""

    __slots__ = ()
    __array_ufunc__ = None  # So that `array + symbol` comes here, whole.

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

    def get_backend_symbol(self, name: str) -> "Symbol":
        """Return a copy that binds on this backend, after its rewrites that need no shapes."""
        backend = find_backend(name)
        passes = backend.graph_passes + backend.partition_passes
        return Symbol(run_passes(self.copy().heads, passes), backend.name)

    def partition(self, n_stages: int, /, **shapes: Sequence[int]) -> "Symbol":
        """Return a copy in the groups "stage0", "stage1" and so on, of about equal cost to train.

        `shapes` are those of the data. The other arguments count as weights.
        """
        data_shapes = {name: check_shape(name, shape) for name, shape in shapes.items()}
        weights = [name for name in self.list_arguments() if name not in shapes]
        stages = balance_stages(self, check_integer("n_stages", n_stages, 1), data_shapes, weights)
        return regroup(self, [f"stage{stage}" for stage in stages])

    def infer_args_map(self, known: Mapping[str, Any], *, seed: int = 0) -> dict[str, Array]:
        """Return an array for each argument. `known` has shapes, and arrays to use as they are."""
        return self.infer_executor_arrays(known, "null", seed=seed).args

    def infer_executor_arrays(
        self, known: Mapping[str, Any], grad_req: GradReq = "write", *, seed: int = 0
    ) -> ExecutorArrays:
        """Like `infer_args_map`, but return all that `bind(*arrays)` takes."""
        return make_arrays(self, known, grad_req, seed=seed, shared=None, copy=False)

    def simple_bind(
        self,
        /,
        grad_req: GradReq = "write",
        *,
        shared_exec: Executor | None = None,
        backend: str | None = None,
        seed: int = 0,
        threads: int | None = None,
        accumulators: AccumulatorRegistry | None = None,
        group2ctx: Mapping[str, Any] | None = None,
        **shapes_or_arrays: Any,
    ) -> Executor:
        """Return an executor with arrays of its own. A tuple is a shape; anything else is copied.

        Arrays that are not given are inferred and initialised from `seed`, or are those of
        `shared_exec` if it has them in the same shape.
        """
        check_instance("shared_exec", shared_exec, Executor | None, "an Executor")
        shared = shared_exec.bound_arrays if shared_exec else None
        arrays = make_arrays(self, shapes_or_arrays, grad_req, seed=seed, shared=shared, copy=True)
        return Executor(self, arrays, shared_exec, backend, seed, threads, accumulators, group2ctx)

    def bind(
        self,
        args: ArrayArguments,
        args_grad: ArrayArguments | None = None,
        grad_req: GradReq = "write",
        aux_states: ArrayArguments | None = None,
        *,
        shared_exec: Executor | None = None,
        backend: str | None = None,
        seed: int = 0,
        threads: int | None = None,
        accumulators: AccumulatorRegistry | None = None,
        group2ctx: Mapping[str, Any] | None = None,
    ) -> Executor:
        """Return an executor that works in the caller's arrays, given by name or in listed order.

        Gradients and auxiliary states that are not given are made. `group2ctx` gives each placement
        group a context: a `Cluster.context`, or any other value for a thread of this process.
        """
        arrays = args, args_grad, grad_req, aux_states
        return Executor(self, arrays, shared_exec, backend, seed, threads, accumulators, group2ctx)

    @staticmethod
    def from_json(json: str | bytes) -> "Symbol":
        """Undo `to_json`, or read MXNet's JSON."""
        return from_json(json)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_json, (self.to_json(),)


def from_json(text: str | bytes) -> Symbol:
    """Undo `Symbol.to_json`, or read MXNet's JSON."""
    return Symbol(*serialization.decode(text, "the JSON"))


def load(path: str | os.PathLike[str]) -> Symbol:
    """Read a file from `Symbol.save`, or an MXNet `-symbol.json`. No code in it is run."""
    return Symbol(*serialization.decode(serialization.read(path), os.fspath(path)))


def apply(op: BaseOp | str, /, *inputs: Operand, name: str | None = None) -> Symbol:
    """Add a node. An input that is None or left off becomes a variable, `<node>_<input>`."""
    return Symbol(add_node(op, *inputs, name=name))


def as_symbol(value: Operand) -> Symbol:
    """Return a symbol as it is, and an `Output` or a literal as a symbol."""
    return value if isinstance(value, Symbol) else Symbol(as_output(value))


def list_tensors(tensors: Iterable[Operand]) -> list[Operand]:
    """Return the inputs of an op that takes any number of them. None of them may be omitted."""
    listed = list(tensors) if isinstance(tensors, Iterable) else []
    if not listed or any(tensor is None for tensor in listed):
        raise GraphError(f"expected one or more tensors ({locate_caller()}), not {tensors!r:.80}")
    return listed
