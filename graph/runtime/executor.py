"""`Executor`: a symbol bound to arrays."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ...accumulators import AccumulatorRegistry
from ...core.checks import check_integer
from ...core.cpu.jit import Array
from ...core.cpu.threads import resolve_threads
from ...core.errors import GraphError, ShapeError, list_choices
from ...core.hashing import derive_key
from ..autodiff import differentiate
from ..ir.evaluation import read_only
from ..ir.inference import Types, infer_types
from ..ir.literals import read_value
from ..ir.node import Operation, Output, index_variables, walk
from ..ir.params import check_kind
from ..ir.scopes import isolated
from ..ir.sources import Variable
from ..ir.types import FLOATS, TensorType, name_dtype
from ..partition.hosting import PlacedProgram, read_contexts
from ..partition.placement import place
from ..passes.backends import find_backend
from ..passes.specialize import HIDDEN
from ..symbol import Symbol
from .arrays import ExecutorArrays
from .lowered import lower
from .program import Program
from .workspace import Workspace, allocate


class BoundArrays(MutableMapping[str, Array]):
    """Arrays by name. Assigning to a name copies into its array, which stays in use."""

    def __init__(self, what: str, arrays: Mapping[str, Array]) -> None:
        self._what, self._arrays = what, arrays

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            raise KeyError(f"there is no {self._what} {name!r}; {list_choices(str(name), self)}")
        return self._arrays[name]

    def __setitem__(self, name: str, value: Any) -> None:
        np.copyto(self[name], _fit(name, value, self[name]))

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


def _fit(name: str, value: Any, target: Array) -> Array:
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
    """Made by `Symbol.bind` and `Symbol.simple_bind`. It compiles each pass when that first runs.

    One thread may use it at a time, and that covers all the executors that share its memory.
    """

    def __init__(
        self,
        symbol: Symbol,
        arrays: ExecutorArrays,
        types: Mapping[Operation, Types],
        backend: str | None,
        seed: int,
        threads: int | None,
        accumulators: AccumulatorRegistry | None,
        shared_exec: "Executor | None",
        group2ctx: Mapping[str, Any] | None,
    ) -> None:
        check_kind("shared_exec", shared_exec, Executor | None, "an Executor")
        check_kind(
            "accumulators", accumulators, AccumulatorRegistry | None, "an AccumulatorRegistry"
        )
        self.symbol = symbol
        self.arg_dict = BoundArrays("argument", arrays.args)
        self.grad_dict = BoundArrays("gradient for", arrays.args_grad)
        self.aux_dict = BoundArrays("auxiliary state", arrays.aux_states)
        #: Where the accumulator ops find theirs.
        self.accumulators: AccumulatorRegistry = accumulators or (
            shared_exec.accumulators if shared_exec else AccumulatorRegistry()
        )
        self._workspace: Workspace = shared_exec._workspace if shared_exec else Workspace()
        self._backend, self._threads = find_backend(backend), resolve_threads(threads)
        self._seed, self._requests = check_integer("seed", seed, 0), arrays.grad_req
        self._inputs = arrays.args | arrays.aux_states
        self._arrays = self._inputs | {_GRADIENT + n: g for n, g in arrays.args_grad.items()}
        self._output_types = [types[node][index] for node, index in symbol.heads]
        for i, kind in enumerate(self._output_types):
            shape = tuple(n or 0 for n in kind.shape or ())
            self._arrays[f"{_OUTPUT}{i}"] = allocate(shape, kind.dtype)
        self._views = [read_only(self._arrays[f"{_OUTPUT}{i}"]) for i in range(len(symbol))]
        self._host, self._parts = read_contexts(group2ctx) if group2ctx else (None, {})
        self._heads = (place(symbol, self._parts) if self._parts else symbol).heads
        self._nodes = walk(head.operation for head in self._heads)
        self._has_modes = any(node.op.in_mode(True) is not node.op for node in self._nodes)
        self._programs: dict[bool, Program | PlacedProgram] = {}
        self._last: Program | PlacedProgram | None = None
        self._seeds_are_ones = False
        self._no_gradient: GraphError | None = None

    @property
    def outputs(self) -> list[Array]:
        """Read-only views that the next `forward` overwrites. Copy what must outlast it."""
        return list(self._views)

    def forward(self, /, is_train: bool = False, **inputs: Any) -> list[Array]:
        """Copy `inputs` into their arrays, run the graph, and return `outputs`.

        If it raises, no auxiliary state has changed.
        """
        if not isinstance(is_train, bool | np.bool_ | int):
            raise GraphError("forward takes is_train, and then its inputs by name")
        is_train, given = bool(is_train), []
        for name, value in inputs.items():
            if name not in self._inputs:
                raise GraphError(f"there is no input {name!r}; {list_choices(name, self._inputs)}")
            given.append((self._inputs[name], _fit(name, value, self._inputs[name])))
        if len(given) > 1:  # A value may be the array of another input, which is overwritten first.
            given = [
                (
                    target,
                    value.copy()
                    if any(np.may_share_memory(value, t) for t, _ in given[:i])
                    else value,
                )
                for i, (target, value) in enumerate(given)
            ]
        program, workspace = self._find_program(is_train), self._workspace
        self._acquire()
        try:
            self._last = workspace.holder = None
            for target, value in given:
                np.copyto(target, value)
            for name, stream in program.keys.items():
                counters = is_train, workspace.passes[is_train], stream
                self._arrays[name][...] = derive_key(self._seed, "random key", *counters)
            program.accumulators = self.accumulators
            _run(program.forward)
            workspace.passes[is_train] += 1
            self._last = workspace.holder = program
        finally:
            workspace.lock.release()
        for i, kind in enumerate(self._output_types):
            if not kind.is_static:
                self._views[i] = self._arrays[f"{_OUTPUT}{i}"]
        return self.outputs

    def backward(self, out_grads: Any = None) -> None:
        """Write or add the requested gradients of the last `forward`, in whichever mode that ran.

        `out_grads` has an array per output, or None for one that should not count. By default all
        are ones, which differentiates the sum of the outputs.
        """
        if self._last is None:
            raise GraphError("backward needs a forward pass before it")
        if self._no_gradient is not None:
            raise type(self._no_gradient)(str(self._no_gradient))
        if not self.grad_dict:
            raise GraphError("no gradient was requested; bind with another grad_req")
        self._acquire()
        try:
            if self._workspace.holder is not self._last:
                raise GraphError(
                    "an executor that shares this one's memory has run since its forward pass; "
                    "call forward again"
                )
            self._set_seeds(out_grads)
            _run(self._last.backward)
        finally:
            self._workspace.lock.release()

    def __reduce__(self) -> NoReturn:
        raise GraphError("an executor cannot be copied; copy its symbol and its arrays, and bind")

    def _acquire(self) -> None:
        if not self._workspace.lock.acquire(blocking=False):
            raise GraphError("this executor, or one that shares its memory, is already running")

    def _set_seeds(self, out_grads: Any) -> None:
        if out_grads is None and self._seeds_are_ones:
            return
        count = len(self._views)
        given = out_grads if isinstance(out_grads, list | tuple) else [out_grads]
        if out_grads is not None and len(given) != count:
            raise GraphError(f"there are {count} output(s), but out_grads has {len(given)}")
        self._seeds_are_ones = False
        for i, (output, kind) in enumerate(zip(self._views, self._output_types, strict=True)):
            if kind.dtype in FLOATS:
                if not kind.is_static:
                    self._arrays[f"{_SEED}{i}"] = np.empty_like(output)
                seed = self._arrays[f"{_SEED}{i}"]
                if out_grads is None or given[i] is None:
                    seed.fill(out_grads is None)
                else:
                    np.copyto(seed, _fit(f"out_grads[{i}]", given[i], seed))
        self._seeds_are_ones = out_grads is None and all(t.is_static for t in self._output_types)

    def _find_program(self, is_train: bool) -> Program | PlacedProgram:
        mode = is_train and self._has_modes
        if mode not in self._programs:
            with isolated():
                self._programs[mode] = self._compile(mode)
        return self._programs[mode]

    def _compile(self, is_train: bool) -> Program | PlacedProgram:
        forward = {f"{_OUTPUT}{i}": head for i, head in enumerate(self._heads)}
        known = {name: TensorType.of(array) for name, array in self._inputs.items()}
        shapes, dtypes = (
            {n: t.shape for n, t in known.items()},
            {n: t.dtype for n, t in known.items()},
        )
        try:
            backward = self._differentiate()
            later = walk((value.operation for value in backward.values()), skip=set(self._nodes))
            types = infer_types(self._nodes + later, shapes, dtypes)
        except GraphError as error:  # Which matters only to a caller of `backward`.
            self._no_gradient, backward, later = error, {}, []
            types = infer_types(self._nodes, shapes, dtypes)
        nodes, n_forward = self._nodes + later, len(self._nodes)
        graph = lower(forward, backward, nodes, n_forward, types, is_train, self._backend)
        for name in graph.keys:
            self._arrays.setdefault(name, np.zeros((), np.int64))
        if self._parts:
            return PlacedProgram(graph, self._arrays, self._host, self._threads)
        return Program(graph, self._arrays, self._workspace, self._threads)

    def _differentiate(self) -> dict[str, Output]:
        if not self.grad_dict:
            return {}
        seeds: list[Symbol | None] = [None] * len(self._output_types)
        for i, kind in enumerate(self._output_types):
            if kind.dtype in FLOATS:
                seeds[i] = _hidden_variable(f"{_SEED}{i}", kind)
                if kind.is_static:
                    self._arrays.setdefault(f"{_SEED}{i}", allocate(kind.sizes, kind.dtype))
        variables = index_variables(self._nodes)
        targets = [variables[name].output(0) for name in self.grad_dict]
        gradients = differentiate(self._heads, seeds, targets, {})
        writes = {}
        for (name, array), gradient in zip(self.grad_dict.items(), gradients, strict=True):
            if self._requests[name] == "add":
                gradient = _hidden_variable(_GRADIENT + name, TensorType.of(array)) + gradient
            writes[_GRADIENT + name] = gradient.as_output
        return writes


_OUTPUT, _SEED, _GRADIENT = (f"{HIDDEN}{word} " for word in ("output", "out_grad", "gradient"))


def _hidden_variable(name: str, kind: TensorType) -> Symbol:
    node = Operation(Variable(kind.shape, kind.dtype), name="hidden")
    node.name = name
    return Symbol(node)


def _run(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()
