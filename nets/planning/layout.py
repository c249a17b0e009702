"""Where a stage's parameters lie in its flat buffers, and the buckets in which they are summed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from ...core.cpu.jit import Array
from .grid import split_evenly
from .parameters import Parameter, Role

#: Parameters, and the replicas' shares of a bucket, begin at multiples of this many elements.
BLOCK = 64
#: A smaller bucket would cost more in messages than it could hide behind the backward pass.
_LEAST_BUCKET, _MOST_BUCKETS = 1 << 18, 6


class Bucket(NamedTuple):
    """A run of the flat buffer whose gradients are reduced together."""

    names: tuple[str, ...]
    start: int
    stop: int
    is_state: bool

    def find_share(self, replica: int, n_replicas: int) -> slice:
        """Return the part of the flat buffer that a replica sums and updates."""
        blocks = split_evenly((self.stop - self.start) // BLOCK, replica, n_replicas)
        return slice(self.start + blocks.start * BLOCK, self.start + blocks.stop * BLOCK)


@dataclass(frozen=True)
class Layout:
    """The offsets of a stage's parameters in one flat buffer.

    The last layer comes first, as its gradient does. Ops' states have the last bucket.
    """

    parameters: Sequence[Parameter]
    offsets: Mapping[str, int]
    buckets: Sequence[Bucket]

    @classmethod
    def arrange(cls, parameters: Sequence[Parameter]) -> Self:
        offsets: dict[str, int] = {}
        buckets: list[Bucket] = []
        start = stop = 0
        for role in (Role.DENSE, Role.STATE):
            members = [parameter for parameter in reversed(parameters) if parameter.role is role]
            least = max(_LEAST_BUCKET, sum(member.size for member in members) // _MOST_BUCKETS)
            names: list[str] = []
            for parameter in members:
                offsets[parameter.name] = stop
                names.append(parameter.name)
                stop += -(-parameter.size // BLOCK) * BLOCK
                if parameter is members[-1] or (role is Role.DENSE and stop - start >= least):
                    buckets.append(Bucket(tuple(names), start, stop, role is Role.STATE))
                    start, names = stop, []
        return cls(parameters, offsets, buckets)

    @property
    def size(self) -> int:
        return self.buckets[-1].stop if self.buckets else 0

    @property
    def tables(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.role is Role.SPARSE]

    def view(self, flat: Array) -> dict[str, Array]:
        """Return each parameter's part of a flat buffer."""
        members = (p for p in self.parameters if p.name in self.offsets)
        return {p.name: flat[self.offsets[p.name] :][: p.size].reshape(p.shape) for p in members}
