"""The `Group` of `core.group`, over one channel to each peer."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from ..core.cpu.jit import Array
from ..core.cpu.threads import STEP_DEADLINE_S
from ..core.errors import LinkError
from ..core.group import QUEUE_MESSAGES
from ..core.stamps import describe_stamp
from ..core.tensors import allocate
from .links.channel import Channel, Message
from .links.shared_memory import Region, SharedMemoryChannel

_DEAL, _DONE, _FIRST_CHUNK = -1, -2, -3
#: Up to this size, every rank sums the whole of an all-reduce, which takes one round of messages.
_SMALL_BYTES = 1 << 17
#: A larger one goes in chunks, so that sending one overlaps with summing the one before.
_CHUNK_BYTES = 1 << 23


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
        #: The time that `receive` has spent waiting.
        self.waited_s = 0.0

    def allocate(self, size: int, dtype: str) -> Array:
        if any(isinstance(channel, SharedMemoryChannel) for channel in self._channels.values()):
            return Region.allocate(size, dtype)
        return allocate((size,), dtype)

    def send(
        self, peer: int, stamp: int, array: Array, tag: int = 0, *, lend: bool = False
    ) -> None:
        try:
            self._channels[peer].send(Message.wrap(stamp, tag, array, lend), self._timeout_s)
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
                self.waited_s += time.monotonic() - (deadline - remaining)
                if message[:2] == (stamp, tag):
                    return message[2]
                if message[0] >= stamp:
                    early.append(message)
                if len(early) > QUEUE_MESSAGES:
                    raise OSError(f"it has sent {len(early)} later messages instead")
            raise TimeoutError
        except OSError as error:
            raise self._failure("receive from", peer, stamp, error) from None

    def all_to_all(self, stamp: int, parts: Sequence[Array], *, lend: bool = False) -> list[Array]:
        self._send_each(stamp, parts, _DEAL, lend)
        return self._receive_each(stamp, parts[self.rank], _DEAL)

    def all_gather(self, stamp: int, array: Array) -> list[Array]:
        return self.all_to_all(stamp, [array] * self.size)

    def broadcast(self, stamp: int, array: Array, root: int = 0) -> Array:
        # The others send nothing but a signal, which keeps the root from running ahead of them.
        return self.all_gather(stamp, array if self.rank == root else np.empty(0))[root]

    def reduce_scatter(self, stamp: int, parts: Sequence[Array]) -> Array:
        return self._add_up(stamp, self.all_to_all(stamp, parts), np.empty_like(parts[self.rank]))

    def all_reduce(self, stamp: int, array: Array, out: Array | None = None) -> Array:
        out = np.empty(array.shape, array.dtype) if out is None else out
        assert out.flags.c_contiguous
        if array.nbytes * (self.size - 1) <= _SMALL_BYTES:
            return self._add_up(stamp, self.all_gather(stamp, array), out)
        step = self.size * _CHUNK_BYTES // array.itemsize
        given, sums = (
            [np.array_split(flat[at : at + step], self.size) for at in range(0, len(flat), step)]
            for flat in (array.reshape(-1), out.reshape(-1))
        )
        # A share that was lent is overwritten only by its sum, which shows that it has been read.
        for turn in range(len(given) + 2):
            if turn < len(given):
                self._send_each(stamp, given[turn], _FIRST_CHUNK - 2 * turn, lend=True)
            if 0 <= (chunk := turn - 1) < len(given):
                terms = self._receive_each(stamp, given[chunk][self.rank], _FIRST_CHUNK - 2 * chunk)
                total = self._add_up(stamp, terms, sums[chunk][self.rank])
                self._send_each(stamp, [total] * self.size, _FIRST_CHUNK - 2 * chunk - 1, lend=True)
            if (chunk := turn - 2) >= 0:
                own = sums[chunk][self.rank]
                shares = self._receive_each(stamp, own, _FIRST_CHUNK - 2 * chunk - 1)
                for peer in self._channels:
                    sums[chunk][peer][:] = shares[peer]
        self._send_each(stamp, [np.empty(0)] * self.size, _DONE)
        self._receive_each(stamp, np.empty(0), _DONE)
        return out

    def barrier(self, stamp: int) -> None:
        self.all_gather(stamp, np.empty(0))

    def close(self) -> None:
        """Make waiting and later calls fail, here and at every peer. Any thread may call this."""
        self._is_closed = True
        for channel in self._channels.values():
            channel.close()

    def _send_each(self, stamp: int, parts: Sequence[Array], tag: int, lend: bool = False) -> None:
        """Each rank begins with a different peer, so that none is everyone's first."""
        if self._is_closed:  # This is also how a rank with no peers learns that its job has ended.
            raise LinkError(f"the job of worker {self.rank} has ended")
        assert len(parts) == self.size
        for step in range(1, self.size):
            peer = (self.rank + step) % self.size
            self.send(peer, stamp, parts[peer], tag, lend=lend)

    def _receive_each(self, stamp: int, own: Array, tag: int) -> list[Array]:
        received = [own] * self.size
        for step in range(1, self.size):
            peer = (self.rank - step) % self.size
            received[peer] = self.receive(peer, stamp, tag)
        return received

    def _add_up(self, stamp: int, terms: Sequence[Array], out: Array) -> Array:
        """Sum in rank order. `out` may be this rank's own term."""
        total = terms[0]
        for rank, term in enumerate(terms[1:], start=1):
            if (term.shape, term.dtype) != (total.shape, total.dtype):
                raise LinkError(
                    f"cannot sum worker 0's {total.dtype}{list(total.shape)} and worker {rank}'s "
                    f"{term.dtype}{list(term.shape)} in {describe_stamp(stamp)}"
                )
            total = np.add(total, term, out=out if rank >= self.rank else None)
        if total is not out:
            np.copyto(out, total)
        return out

    def _failure(self, action: str, peer: int, stamp: int, error: OSError) -> LinkError:
        is_late = isinstance(error, TimeoutError)
        reason = f"nothing happened for {self._timeout_s:g} s" if is_late else error
        return LinkError(
            f"worker {self.rank} could not {action} worker {peer} in {describe_stamp(stamp)}: "
            f"{reason}",
            (self.rank, peer),
        )
