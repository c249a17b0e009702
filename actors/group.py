"""The `Group` of `core.group`, over one channel to each peer."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from ..core.errors import LinkError
from ..core.jit import Array
from ..core.stamps import describe_stamp
from ..core.threads import STEP_DEADLINE_S
from .links.channel import QUEUE_MESSAGES, Channel, Message

_DEAL, _GATHER_SUMS = -1, -2


class LinkedGroup:
    """With no channels, it is the group of one process."""

    def __init__(
        self,
        rank: int = 0,
        channels: Mapping[int, Channel] | None = None,
        timeout_s: float = STEP_DEADLINE_S,
    ) -> None:
        self._channels = dict(channels or {})
        self.rank, self.size = rank, len(self._channels) + 1
        self._timeout_s = timeout_s
        self._early: dict[int, list[tuple[int, int, Array]]] = {peer: [] for peer in self._channels}
        self._is_closed = False

    def send(self, peer: int, stamp: int, array: Array, tag: int = 0) -> None:
        try:
            self._channels[peer].send(Message.wrap(stamp, tag, array), self._timeout_s)
        except OSError as error:
            raise self._failure("send to", peer, stamp, error) from None

    def receive(self, peer: int, stamp: int, tag: int = 0) -> Array:
        early = self._early[peer]
        early[:] = [message for message in early if message[0] >= stamp]
        for index, message in enumerate(early):
            if message[:2] == (stamp, tag):
                return early.pop(index)[2]
        deadline = time.monotonic() + self._timeout_s
        try:
            while (remaining := deadline - time.monotonic()) > 0:
                message = self._channels[peer].receive(remaining).unwrap()
                if message[:2] == (stamp, tag):
                    return message[2]
                if message[0] >= stamp:
                    early.append(message)
                if len(early) > QUEUE_MESSAGES:
                    raise OSError(f"it has sent {len(early)} later messages instead")
            raise TimeoutError
        except OSError as error:
            raise self._failure("receive from", peer, stamp, error) from None

    def all_to_all(self, stamp: int, parts: Sequence[Array], tag: int = _DEAL) -> list[Array]:
        if self._is_closed:  # This is also how a rank with no peers learns that its job has ended.
            raise LinkError(f"the job of worker {self.rank} has ended")
        assert len(parts) == self.size
        received = list(parts)
        # Each rank begins with a different peer, so that none is everyone's first.
        for step in range(1, self.size):
            peer = (self.rank + step) % self.size
            self.send(peer, stamp, parts[peer], tag)
        for step in range(1, self.size):
            peer = (self.rank - step) % self.size
            received[peer] = self.receive(peer, stamp, tag)
        return received

    def all_gather(self, stamp: int, array: Array) -> list[Array]:
        return self.all_to_all(stamp, [array] * self.size)

    def broadcast(self, stamp: int, array: Array, root: int = 0) -> Array:
        # The others send nothing but a signal, which keeps the root from running ahead of them.
        return self.all_gather(stamp, array if self.rank == root else np.empty(0))[root]

    def reduce_scatter(self, stamp: int, parts: Sequence[Array]) -> Array:
        first, *others = self.all_to_all(stamp, parts)
        total = first.copy()
        for rank, part in enumerate(others, start=1):
            if (part.shape, part.dtype) != (total.shape, total.dtype):
                raise LinkError(
                    f"cannot sum worker 0's {total.dtype}{list(total.shape)} and worker {rank}'s "
                    f"{part.dtype}{list(part.shape)} in {describe_stamp(stamp)}"
                )
            total += part
        return total

    def all_reduce(self, stamp: int, array: Array) -> Array:
        own = self.reduce_scatter(stamp, np.array_split(array.reshape(-1), self.size))
        sums = self.all_to_all(stamp, [own] * self.size, _GATHER_SUMS)
        return np.concatenate(sums).reshape(array.shape)

    def barrier(self, stamp: int) -> None:
        self.all_gather(stamp, np.empty(0))

    def close(self) -> None:
        """Make waiting and later calls fail, here and at every peer. Any thread may call this."""
        self._is_closed = True
        for channel in self._channels.values():
            channel.close()

    def _failure(self, action: str, peer: int, stamp: int, error: OSError) -> LinkError:
        is_late = isinstance(error, TimeoutError)
        reason = f"nothing happened for {self._timeout_s:g} s" if is_late else error
        return LinkError(
            f"worker {self.rank} could not {action} worker {peer} in {describe_stamp(stamp)}: "
            f"{reason}"
        )
