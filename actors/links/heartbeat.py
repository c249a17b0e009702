"""Heartbeats, which tell a peer that is silent from one that is slow."""

import struct
import threading

from .channel import MessageQueue, QueueChannel

_BEAT = struct.Struct("<d")
_MAX_INTERVAL_S = 0.5


def choose_interval_s(timeout_s: float) -> float:
    return min(_MAX_INTERVAL_S, timeout_s / 10)


class Peer:
    """The queues to and from one peer, and how long it has been silent. Thread-safe.

    A link is two connections, and each end hears beats on one of them. So a beat says how long its
    sender has heard nothing, and both ends notice when either connection is cut.

    Ticks are counted, not the clock, so a pause of this process is not blamed on the peer.
    """

    def __init__(self) -> None:
        self.outbox, self.inbox = MessageQueue(), MessageQueue()
        self.channel = QueueChannel(self.outbox, self.inbox)
        self._lock = threading.Lock()
        self._unheard_s = self._silent_s = 0.0
        self.is_silent = False

    def make_beat(self) -> bytes:
        return _BEAT.pack(self._unheard_s)

    def receive_beat(self, beat: bytes) -> None:
        with self._lock:
            self._unheard_s = 0.0
            self._silent_s = min(self._silent_s, _BEAT.unpack(beat)[0])

    def tick(self, interval_s: float, timeout_s: float) -> None:
        """Count one interval, and fail the rank's waits while the silence exceeds `timeout_s`."""
        with self._lock:
            self._unheard_s += interval_s
            self._silent_s += interval_s
            self.is_silent = self._silent_s > timeout_s
        reason = None
        if self.is_silent:
            reason = f"it has been silent for {timeout_s:g} s: it is frozen, or the network is cut"
        self.outbox.fail_waits("put", reason)
        self.inbox.fail_waits("get", reason)
