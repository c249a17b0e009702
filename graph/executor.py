"""`Executor`: a symbol bound to arrays."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import numpy as np

from ..accumulators import AccumulatorRegistry
from ..core.checks import check_integer
from ..core.cpu.jit import Array
from ..core.cpu.threads import resolve_threads
from ..core.errors import GraphError, ShapeError, list_choices
from ..core.hashing import derive_key
from .ir.evaluation import read_only
from .ir.graph import Graph
from .ir.inference import infer_types
from .ir.leaves import Variable
from .ir.literals import read_value
from .ir.node import Operation, Output, add_node, index_variables, walk_from
from .ir.op import check_instance
from .ir.scopes import isolated
from .ir.types import FLOATS, TensorType, name_dtype
from .partition.hosting import PartitionedProgram, read_contexts
from .partition.placement import place_groups
from .passes.autodiff import differentiate
from .passes.backends import find_backend
from .passes.specialize import HIDDEN
from .runtime.arrays import BindArrays, adopt_arrays
from .runtime.lowered import lower
from .runtime.memory import Workspace, allocate, check_values_fit
from .runtime.program import Program


class BoundArrays(MutableMapping[str, Array]):
    """Arrays by name. Assigning to a name copies into its array, which stays in use."""

    def __init__(self, what: str, arrays: Mapping[str, Array]) -> None:
        self._what, self._arrays = what, arrays

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            raise KeyError(f"there is no {self._what} {name!r}; {list_choices(str(name), self)}")
        return self._arrays[name]

    def __setitem__(self, name: str, value: Any) -> None:
        np.copyto(self[name], _coerce(name, value, self[name]))

    def __delitem__(self, name: str) -> None:
        raise GraphError(f"{name!r} is bound, and cannot be removed")

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(self._arrays)


def _coerce(name: str, value: Any, target: Array) -> Array:
    """Return the value in the target's dtype. Nothing is broadcast."""
    if type(value) is not np.ndarray or value.dtype != target.dtype:
        value = read_value(name, value, name_dtype(target.dtype))
    if value.shape != target.shape:
        raise ShapeError(
            f"{name!r} is bound with the shape {target.shape}, not {value.shape}; for another "
            "shape, call simple_bind with shared_exec"
        )
    if not target.flags.writeable:
        raise GraphError(f"{name!r} is bound to a read-only array")
    return value  # type: ignore[no-any-return]


class Executor:
    """Runs a symbol on bound arrays. `Symbol.bind` and `Symbol.simple_bind` make one.

    It compiles each pass when that first runs. One thread may use it at a time, and that covers all
    the executors that share its memory.
    """

    def __init__(
        self,
        symbol: Graph,
        given: BindArrays,
        shared_exec: "Executor | None",
        backend: str | None,
        seed: int,
        threads: int | None,
        accumulators: AccumulatorRegistry | None,
        group2ctx: Mapping[str, Any] | None,
    ) -> None:
        arrays, types = adopt_arrays(symbol, given, seed)
        check_instance("shared_exec", shared_exec, Executor | None, "an Executor")
        check_instance(
            "accumulators", accumulators, AccumulatorRegistry | None, "an AccumulatorRegistry"
        )
        self.symbol, self.bound_arrays = symbol, arrays
        self.arg_dict = BoundArrays("argument", arrays.args)
        self.grad_dict = BoundArrays("gradient for", arrays.args_grad)
        self.aux_dict = BoundArrays("auxiliary state", arrays.aux_states)
        #: Where the accumulator ops find theirs.
        self.accumulators: AccumulatorRegistry = accumulators or (
            shared_exec.accumulators if shared_exec else AccumulatorRegistry()
        )
        self._workspace: Workspace = shared_exec._workspace if shared_exec else Workspace()
        self._backend = find_backend(symbol.backend if backend is None else backend)
        self._threads = resolve_threads(threads)
        self._seed = check_integer("seed", seed, 0)
        self._inputs = arrays.args | arrays.aux_states
        self._arrays = self._inputs | {_GRADIENT + n: g for n, g in arrays.args_grad.items()}
        self._output_types = [types[node][index] for node, index in symbol.heads]
        self._dynamic_outputs = [i for i, t in enumerate(self._output_types) if not t.is_static]
        check_values_fit({node: types[node][index] for node, index in symbol.heads})
        for i, value_type in enumerate(self._output_types):
            shape = tuple(n or 0 for n in value_type.shape or ())
            self._arrays[f"{_OUTPUT}{i}"] = allocate(shape, value_type.dtype)
        self._outputs = [read_only(self._arrays[f"{_OUTPUT}{i}"]) for i in range(len(symbol))]
        self._host, self._parts = read_contexts(group2ctx) if group2ctx else (None, {})
        self._heads = (place_groups(symbol, self._parts) if self._parts else symbol).heads
        self._nodes = walk_from(self._heads)
        self._has_modes = any(node.op.in_mode(True) is not node.op for node in self._nodes)
        self._programs: dict[bool, Program | PartitionedProgram] = {}
        self._last: Program | PartitionedProgram | None = None
        self._out_grads_are_ones = False
        self._gradient_error: GraphError | None = None

    @property
    def outputs(self) -> list[Array]:
        """Read-only views that the next `forward` overwrites. Copy what must outlast it."""
        return list(self._outputs)

    def forward(self, /, is_train: bool = False, **inputs: Any) -> list[Array]:
        """Copy `inputs` into their arrays, run the graph, and return `outputs`.

        If it raises, no auxiliary state has changed.
        """
        if not isinstance(is_train, bool | np.bool_ | int):
            raise GraphError("forward takes is_train, and then its inputs by name")
        is_train = bool(is_train)
        copies: list[tuple[Array, Array]] = []
        for name, value in inputs.items():
            if name not in self._inputs:
                raise GraphError(f"there is no input {name!r}; {list_choices(name, self._inputs)}")
            value = _coerce(name, value, self._inputs[name])
            # It may be the array of an earlier input, which is overwritten first.
            if copies and any(np.may_share_memory(value, target) for target, _ in copies):
                value = value.copy()
            copies.append((self._inputs[name], value))
        program, workspace = self._find_program(is_train), self._workspace
        n_passes = workspace.n_passes
        self._acquire()
        try:
            self._last = workspace.owner = None
            for target, value in copies:
                np.copyto(target, value)
            for name, stream in program.random_keys.items():
                key = derive_key(self._seed, "random key", is_train, n_passes[is_train], stream)
                self._arrays[name][...] = key
            program.accumulators = self.accumulators
            program.run(is_backward=False)
            n_passes[is_train] += 1
            self._last = workspace.owner = program
        finally:
            workspace.lock.release()
        for i in self._dynamic_outputs:
            self._outputs[i] = self._arrays[f"{_OUTPUT}{i}"]
        return self.outputs

    def backward(self, out_grads: Any = None) -> None:
        """Write or add the requested gradients of the last `forward`, in whichever mode that ran.

        `out_grads` has an array per output, or None for one that should not count. By default all
        are ones, which differentiates the sum of the outputs.
        """
        if self._last is None:
            raise GraphError("backward needs a forward pass before it")
        if self._gradient_error is not None:
            raise type(self._gradient_error)(str(self._gradient_error))
        if not self.grad_dict:
            raise GraphError("no gradient was requested; bind with another grad_req")
        self._acquire()
        try:
            if self._workspace.owner is not self._last:
                raise GraphError(
                    "an executor that shares this one's memory has run since its forward pass; "
                    "call forward again"
                )
            self._set_out_grads(out_grads)
            self._last.run(is_backward=True)
        finally:
            self._workspace.lock.release()

    def __reduce__(self) -> NoReturn:
        raise GraphError("an executor cannot be copied; copy its symbol and its arrays, and bind")

    def _acquire(self) -> None:
        if not self._workspace.lock.acquire(blocking=False):
            raise GraphError("this executor, or one that shares its memory, is already running")

    def _set_out_grads(self, out_grads: Any) -> None:
        if out_grads is None and self._out_grads_are_ones:
            return
        count = len(self._outputs)
        values = out_grads if isinstance(out_grads, list | tuple) else [out_grads]
        if out_grads is not None and len(values) != count:
            raise GraphError(f"there are {count} output(s), but out_grads has {len(values)}")
        self._out_grads_are_ones = False
        for i, (output, t) in enumerate(zip(self._outputs, self._output_types, strict=True)):
            if t.dtype in FLOATS:
                if not t.is_static:
                    self._arrays[f"{_OUT_GRAD}{i}"] = np.empty_like(output)
                target = self._arrays[f"{_OUT_GRAD}{i}"]
                if out_grads is None or values[i] is None:
                    target.fill(out_grads is None)
                else:
                    np.copyto(target, _coerce(f"out_grads[{i}]", values[i], target))
        self._out_grads_are_ones = out_grads is None and not self._dynamic_outputs

    def _find_program(self, is_train: bool) -> Program | PartitionedProgram:
        mode = is_train and self._has_modes
        if mode not in self._programs:
            with isolated():
                self._programs[mode] = self._compile(mode)
        return self._programs[mode]

    def _compile(self, is_train: bool) -> Program | PartitionedProgram:
        forward = {f"{_OUTPUT}{i}": head for i, head in enumerate(self._heads)}
        shapes = {name: array.shape for name, array in self._inputs.items()}
        dtypes = {name: name_dtype(array.dtype) for name, array in self._inputs.items()}
        try:
            backward = self._differentiate()
            types = infer_types(walk_from([*self._heads, *backward.values()]), shapes, dtypes)
        except GraphError as error:  # Which matters only to a caller of `backward`.
            self._gradient_error, backward = error, {}
            types = infer_types(self._nodes, shapes, dtypes)
        graph = lower(forward, backward, types, is_train=is_train, backend=self._backend)
        for name in graph.random_keys:
            self._arrays.setdefault(name, np.zeros((), np.int64))
        if self._parts:
            return PartitionedProgram(graph, self._arrays, self._host, self._threads)
        return Program(graph, self._arrays, self._workspace, self._threads)

    def _differentiate(self) -> dict[str, Output]:
        """Add the backward nodes, and return the value to write to each gradient's array."""
        if not self.grad_dict:
            return {}
        out_grads: list[Output | None] = [None] * len(self._output_types)
        for i, t in enumerate(self._output_types):
            if t.dtype in FLOATS:
                out_grads[i] = _hidden_variable(f"{_OUT_GRAD}{i}", t)
                if t.is_static:
                    self._arrays.setdefault(f"{_OUT_GRAD}{i}", allocate(t.sizes, t.dtype))
        variables = index_variables(self._nodes)
        targets = [variables[name].output(0) for name in self.grad_dict]
        gradients = differentiate(self._heads, out_grads, targets)
        writes = {}
        for (name, array), gradient in zip(self.grad_dict.items(), gradients, strict=True):
            if self.bound_arrays.grad_req[name] == "add":
                previous = _hidden_variable(_GRADIENT + name, TensorType.of(array))
                gradient = add_node("add", previous, gradient)[0]
            writes[_GRADIENT + name] = gradient
        return writes


_OUTPUT, _OUT_GRAD, _GRADIENT = (f"{HIDDEN}{role} " for role in ("output", "out_grad", "gradient"))


def _hidden_variable(name: str, value_type: TensorType) -> Output:
    node = Operation(Variable(value_type.shape, value_type.dtype), name="hidden")
    node.name = name
    return node.output(0)
