"""Running the parts of a bound graph: on threads of this process, or wherever a `Host` has them."""

import threading
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ...accumulators import AccumulatorRegistry
from ...core.cpu.jit import Array
from ...core.cpu.threads import STEP_DEADLINE_S, run_cancellable
from ...core.errors import GraphError, LinkError
from ..passes.specialize import HIDDEN
from ..runtime.communication import Transport
from ..runtime.lowered import LoweredGraph
from ..runtime.memory import Workspace, allocate
from ..runtime.program import Program
from .cut import cut_graph

Arrays: TypeAlias = Mapping[str, Array]
#: `run(is_backward, arrays by part, accumulators)` returns what each part wrote.
Runner: TypeAlias = Callable[[bool, Mapping[int, Arrays], AccumulatorRegistry], list[Arrays]]


class Host(Protocol):
    """Somewhere other than this process that can run parts, such as a cluster."""

    def load(self, parts: Mapping[int, LoweredGraph]) -> Runner:
        """Load part `i` on worker `i`. The parts stay there for as long as the result is alive."""


class Context(NamedTuple):
    """A worker of a host, as a value of `group2ctx`."""

    host: Host
    number: int


def read_contexts(group2ctx: Any) -> tuple[Host | None, dict[str, int]]:
    """Return the host, or None for this process, and the part of each group."""
    is_mapping = isinstance(group2ctx, Mapping)
    if not is_mapping or not all(isinstance(c, Hashable) for c in group2ctx.values()):
        raise GraphError(f"group2ctx must map names of groups to places, not {group2ctx!r:.80}")
    contexts = list(dict.fromkeys(group2ctx.values()))
    hosts = {context.host if isinstance(context, Context) else None for context in contexts}
    if len(hosts) > 1:
        raise GraphError("the places in group2ctx must be all of one cluster, or all of none")
    numbers = [p.number if isinstance(p, Context) else i for i, p in enumerate(contexts)]
    return hosts.pop(), {group: numbers[contexts.index(at)] for group, at in group2ctx.items()}


class HostedPart:
    """One part of a graph, compiled, with arrays of its own."""

    def __init__(self, part: LoweredGraph, threads: int) -> None:
        self._passes = part.forward, part.backward
        values = part.list_variables() | part.forward.writes | part.backward.writes
        self._arrays = {
            name: allocate(value.type.sizes, value.type.dtype)
            for name, value in values.items()
            if value.type.is_static
        }
        self._static = set(self._arrays)
        self._program = Program(part, self._arrays, Workspace(), threads)

    def run(
        self,
        is_backward: bool,
        inputs: Arrays,
        transport: Transport,
        accumulators: AccumulatorRegistry,
    ) -> Arrays:
        """Copy the inputs in, run one pass, and return the arrays that it wrote."""
        for name, array in inputs.items():
            if name in self._static:
                np.copyto(self._arrays[name], array)
            else:
                self._arrays[name] = array
        self._program.transport, self._program.accumulators = transport, accumulators
        self._program.run(is_backward)
        return {name: self._arrays[name] for name in self._passes[is_backward].writes}


class PartitionedProgram:
    """Like `Program`, for a graph that is cut into parts."""

    def __init__(
        self,
        graph: LoweredGraph,
        arrays: MutableMapping[str, Array],
        host: Host | None,
        threads: int,
    ) -> None:
        self.random_keys, self.parts, self._arrays = graph.random_keys, cut_graph(graph), arrays
        self.accumulators = AccumulatorRegistry()
        self._run = _LocalRunner(self.parts, threads) if host is None else host.load(self.parts)
        self._variables = {i: list(part.list_variables()) for i, part in self.parts.items()}
        writes = graph.forward.writes | graph.backward.writes
        self._static = {name for name, value in writes.items() if value.type.is_static}

    def run(self, is_backward: bool) -> None:
        """Run one pass of every part. The arrays change only once all have succeeded."""

        def is_needed(name: str) -> bool:
            return is_backward == (name.startswith(HIDDEN) and name not in self.random_keys)

        inputs = {
            number: {name: self._arrays[name] for name in names if is_needed(name)}
            for number, names in self._variables.items()
        }
        for written in self._run(is_backward, inputs, self.accumulators):
            for name, array in written.items():
                if name in self._static:
                    np.copyto(self._arrays[name], array)
                else:
                    self._arrays[name] = array.copy()
                    self._arrays[name].flags.writeable = False


class _LocalRunner:
    """A `Runner` that gives each part a thread of this process."""

    def __init__(self, parts: Mapping[int, LoweredGraph], threads: int) -> None:
        self._parts = {number: HostedPart(part, threads) for number, part in parts.items()}
        self._threads = ThreadPoolExecutor(len(parts), thread_name_prefix="stampflow-part")

    def __call__(
        self, is_backward: bool, inputs: Mapping[int, Arrays], accumulators: AccumulatorRegistry
    ) -> list[Arrays]:
        transport, has_left = _LocalTransport(), threading.Event()

        def run(number: int) -> Arrays:
            try:
                return self._parts[number].run(is_backward, inputs[number], transport, accumulators)
            except BaseException:
                transport.close()
                raise

        futures = []
        try:
            for number in self._parts:
                futures.append(self._threads.submit(run_cancellable, (has_left,), run, number))
            errors = [error for f in futures if (error := f.exception(STEP_DEADLINE_S))]
        except BaseException:  # After Ctrl-C, the parts must stop before the next pass begins.
            has_left.set()
            transport.close()
            wait(futures, STEP_DEADLINE_S)
            raise
        if errors:
            raise min(errors, key=lambda error: isinstance(error, LinkError))
        return [future.result() for future in futures]


class _LocalTransport:
    """A `Transport` between threads, which all the parts share."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sent: dict[int, Array] = {}
        self._is_closed = False

    def send(self, part: int, number: int, array: Array) -> None:
        with self._changed:
            self._sent[number] = array.copy()
            self._changed.notify_all()

    def receive(self, part: int, number: int) -> Array:
        with self._changed:
            self._changed.wait_for(lambda: number in self._sent or self._is_closed, STEP_DEADLINE_S)
            if number not in self._sent:
                raise LinkError(f"part {part} of the graph did not send its value")
            return self._sent.pop(number)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
