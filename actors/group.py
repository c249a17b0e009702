"""Sending and receiving stamped arrays between the ranks of a job."""

import time
from collections.abc import Mapping, Sequence

from ..core.cpu.jit import Array
from ..core.cpu.threads import STEP_DEADLINE_S
from ..core.errors import LinkError
from ..core.group import QUEUE_MESSAGES
from ..core.stamps import describe_stamp
from ..core.tensors import allocate
from .links.channel import Channel, Message
from .links.shared_memory import Region, SharedMemoryChannel

_ALL_TO_ALL_TAG = -1


class LinkedGroup:
    """A `Group` over one channel to each peer. With no channels, it is a group of one."""

    def __init__(
        self,
        rank: int = 0,
        channels: Mapping[int, Channel] | None = None,
        timeout_s: float = STEP_DEADLINE_S,
        is_networked: bool = False,
    ) -> None:
        self._channels, self.is_networked = dict(channels or {}), is_networked
        self.rank, self.size = rank, len(self._channels) + 1
        self._timeout_s = timeout_s
        #: The stamp, tag and array of the messages that each peer has sent early.
        self._pending: dict[int, list[tuple[int, int, Array]]] = {p: [] for p in self._channels}
        self._is_closed = False
        #: The time that `receive` has spent waiting, and the size of all that was sent.
        self.waited_s, self.sent_bytes = 0.0, 0

    def allocate(self, size: int, dtype: str) -> Array:
        if any(isinstance(channel, SharedMemoryChannel) for channel in self._channels.values()):
            return Region.allocate(size, dtype)
        return allocate((size,), dtype)

    def send(
        self, peer: int, stamp: int, array: Array, tag: int = 0, *, lend: bool = False
    ) -> None:
        self.sent_bytes += array.nbytes
        try:
            self._channels[peer].send(Message.wrap(stamp, tag, array, lend), self._timeout_s)
        except OSError as error:
            raise self._failure("send to", peer, stamp, error) from None

    def receive(self, peer: int, stamp: int, tag: int = 0) -> Array:
        pending = self._pending[peer]
        pending[:] = [message for message in pending if message[0] >= stamp]
        for index, message in enumerate(pending):
            if message[:2] == (stamp, tag):
                return pending.pop(index)[2]
        deadline = time.monotonic() + self._timeout_s
        try:
            while (remaining := deadline - time.monotonic()) > 0:
                message = self._channels[peer].receive(remaining).unwrap()
                self.waited_s += time.monotonic() - (deadline - remaining)
                if message[:2] == (stamp, tag):
                    return message[2]
                if message[0] >= stamp:
                    pending.append(message)
                if len(pending) > QUEUE_MESSAGES:
                    raise OSError(f"it has sent {len(pending)} later messages instead")
            raise TimeoutError
        except OSError as error:
            raise self._failure("receive from", peer, stamp, error) from None

    def all_to_all(self, stamp: int, parts: Sequence[Array], *, lend: bool = False) -> list[Array]:
        if self._is_closed:  # This is also how a rank with no peers learns that its job has ended.
            raise LinkError(f"the job of worker {self.rank} has ended")
        assert len(parts) == self.size
        # Each rank begins with a different peer, so that none is everyone's first.
        for distance in range(1, self.size):
            peer = (self.rank + distance) % self.size
            self.send(peer, stamp, parts[peer], _ALL_TO_ALL_TAG, lend=lend)
        received = list(parts)
        for distance in range(1, self.size):
            peer = (self.rank - distance) % self.size
            received[peer] = self.receive(peer, stamp, _ALL_TO_ALL_TAG)
        return received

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
            f"{reason}",
            (self.rank, peer),
        )
