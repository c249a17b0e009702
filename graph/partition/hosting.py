"""Running the parts of a bound graph: on threads of this process, or wherever a `Host` has them."""

import threading
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ...accumulators import AccumulatorRegistry
from ...core.cpu.jit import Array
from ...core.cpu.threads import STEP_DEADLINE_S
from ...core.errors import GraphError, LinkError
from ..passes.specialize import HIDDEN
from ..runtime.lowered import Lowered
from ..runtime.program import Program
from ..runtime.signals import Port
from ..runtime.workspace import Workspace, allocate
from .cut import cut

Arrays: TypeAlias = Mapping[str, Array]
#: `run(is_backward, arrays by part, accumulators)` returns what each part wrote.
Runner: TypeAlias = Callable[[bool, Mapping[int, Arrays], AccumulatorRegistry], list[Arrays]]


class Host(Protocol):
    def load(self, parts: Mapping[int, Lowered]) -> Runner:
        """Keep the parts, each in the place of its number, for as long as the result is kept."""


class Context(NamedTuple):
    """A place that `group2ctx` can name."""

    host: Host
    number: int


def read_contexts(group2ctx: Any) -> tuple[Host | None, dict[str, int]]:
    """Return the host, or None for this process, and the part of each group."""
    if not isinstance(group2ctx, Mapping) or not all(
        isinstance(c, Hashable) for c in group2ctx.values()
    ):
        raise GraphError(f"group2ctx must map names of groups to places, not {group2ctx!r:.80}")
    places = list(dict.fromkeys(group2ctx.values()))
    hosts = {place.host if isinstance(place, Context) else None for place in places}
    if len(hosts) > 1:
        raise GraphError("the places in group2ctx must be all of one cluster, or all of none")
    numbers = [p.number if isinstance(p, Context) else i for i, p in enumerate(places)]
    return hosts.pop(), {group: numbers[places.index(at)] for group, at in group2ctx.items()}


class HostedPart:
    """One part, with arrays of its own."""

    def __init__(self, part: Lowered, threads: int) -> None:
        self._passes = part.forward, part.backward
        values = part.list_variables() | part.forward.writes | part.backward.writes
        self._arrays = {
            name: allocate(value.type.sizes, value.type.dtype)
            for name, value in values.items()
            if value.type.is_static
        }
        self._fixed = set(self._arrays)
        self._program = Program(part, self._arrays, Workspace(), threads)

    def run(
        self, is_backward: bool, given: Arrays, port: Port, accumulators: AccumulatorRegistry
    ) -> Arrays:
        for name, array in given.items():
            if name in self._fixed:
                np.copyto(self._arrays[name], array)
            else:
                self._arrays[name] = array
        self._program.port, self._program.accumulators = port, accumulators
        for call in self._program.backward if is_backward else self._program.forward:
            call()
        return {name: self._arrays[name] for name in self._passes[is_backward].writes}


class PlacedProgram:
    """Stands in for a `Program`. `arrays` changes only once every part has succeeded."""

    def __init__(
        self, graph: Lowered, arrays: MutableMapping[str, Array], host: Host | None, threads: int
    ) -> None:
        self.keys, self.parts, self._arrays = graph.keys, cut(graph), arrays
        self.accumulators = AccumulatorRegistry()
        self._run = _LocalRunner(self.parts, threads) if host is None else host.load(self.parts)
        self._variables = {
            number: list(part.list_variables()) for number, part in self.parts.items()
        }
        writes = graph.forward.writes | graph.backward.writes
        self._fixed = {name for name, value in writes.items() if value.type.is_static}
        self.forward, self.backward = [lambda: self._pass(False)], [lambda: self._pass(True)]

    def _pass(self, is_backward: bool) -> None:
        def is_due(name: str) -> bool:
            return is_backward == (name.startswith(HIDDEN) and name not in self.keys)

        given = {
            number: {name: self._arrays[name] for name in names if is_due(name)}
            for number, names in self._variables.items()
        }
        for written in self._run(is_backward, given, self.accumulators):
            for name, array in written.items():
                if name in self._fixed:
                    np.copyto(self._arrays[name], array)
                else:
                    self._arrays[name] = array.copy()
                    self._arrays[name].flags.writeable = False


class _LocalRunner:
    def __init__(self, parts: Mapping[int, Lowered], threads: int) -> None:
        self._parts = {number: HostedPart(part, threads) for number, part in parts.items()}
        self._threads = ThreadPoolExecutor(len(parts), thread_name_prefix="stampflow-part")

    def __call__(
        self, is_backward: bool, given: Mapping[int, Arrays], accumulators: AccumulatorRegistry
    ) -> list[Arrays]:
        port = _LocalPort()

        def run(number: int) -> Arrays:
            try:
                return self._parts[number].run(is_backward, given[number], port, accumulators)
            except BaseException:
                port.close()
                raise

        futures = [self._threads.submit(run, number) for number in self._parts]
        if errors := [error for f in futures if (error := f.exception(STEP_DEADLINE_S))]:
            raise min(errors, key=lambda error: isinstance(error, LinkError))
        return [future.result() for future in futures]


class _LocalPort:
    """All the parts share it, since each transfer has a number of its own."""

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
