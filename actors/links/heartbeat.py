"""Heartbeats, which tell a peer that is frozen or cut off from one that is only slow."""

import threading

_MAX_INTERVAL_S = 0.5


def choose_interval_s(timeout_s: float) -> float:
    return min(_MAX_INTERVAL_S, timeout_s / 10)


class Silence:
    """How long a link has been silent in either direction. Thread-safe.

    A beat says how long its sender has heard nothing, so both ends notice a cut of one direction.
    Ticks are counted, not the clock, so a pause of this process is not blamed on the peer.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.unheard_s = self._silent_s = 0.0

    def hear(self, peers_unheard_s: float) -> None:
        with self._lock:
            self.unheard_s, self._silent_s = 0.0, min(self._silent_s, peers_unheard_s)

    def tick(self, interval_s: float, timeout_s: float) -> str | None:
        """Count one interval. Return what is wrong, while the silence exceeds `timeout_s`."""
        with self._lock:
            self.unheard_s += interval_s
            self._silent_s += interval_s
            return describe_silence(timeout_s) if self._silent_s > timeout_s else None


def describe_silence(timeout_s: float) -> str:
    return f"it has been silent for {timeout_s:g} s: it is frozen, or the network is cut"
