"""Adds that wait to be sent, and the thread that sends all that have gathered as one batch."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from ..core.cpu.threads import STEP_DEADLINE_S
from ..core.errors import ClusterError
from .stats import ROW_ARRAYS, Rows, Shapes
from .summary import SlotSums, sum_rows

#: An add with fewer values waits as a copy of its rows, since they are summed sooner together.
_SMALL_VALUES = 1 << 15
#: A caller waits while the queue has this many values. An add counts as at least `_LEAST_VALUES`.
_MOST_VALUES, _LEAST_VALUES = 1 << 22, 1 << 8


class Add(NamedTuple):
    """One call of `add`: its rows, or their sums by slot."""

    stamp: int
    sender: str | None
    values: Rows | SlotSums


def sum_adds(adds: Sequence[Add], shapes: Shapes) -> SlotSums:
    """Return the sums of these adds, which are left as they are."""
    parts = [add.values for add in adds if isinstance(add.values, SlotSums)]
    if small := [vars(add.values) for add in adds if isinstance(add.values, Rows)]:
        joined = {name: np.concatenate([rows[name] for rows in small]) for name in ROW_ARRAYS}
        parts.append(sum_rows(Rows(**joined)))
    if len(parts) == 1:
        return parts[0]
    total = SlotSums(shapes)
    for part in parts:
        total.merge(part)
    return total


class AddQueue:
    """Passes adds to `send` in order, on a thread that lasts while any wait. Thread-safe."""

    def __init__(self, send: Callable[[list[Add]], list[bool]]) -> None:
        self._send, self._changed = send, threading.Condition()
        self._waiting: list[tuple[Add, Future[bool]]] = []
        self._n_values, self._is_sending = 0, False
        self._error: Exception | None = None

    def put(self, stamp: int, rows: Rows, sender: str | None) -> Future[bool]:
        n_values, outcome = rows.gradients.size + rows.hessians.size, Future[bool]()
        outcome.set_running_or_notify_cancel()  # It cannot be called back.
        copy = _copy(rows) if n_values < _SMALL_VALUES else None
        add = Add(stamp, sender, copy or sum_rows(rows))
        with self._changed:
            self._wait_for(lambda: self._n_values < _MOST_VALUES)
            self._waiting.append((add, outcome))
            self._n_values += max(n_values, _LEAST_VALUES)
            if not self._is_sending:
                self._is_sending = True
                threading.Thread(target=self._send_all, name="stampflow-adds").start()
        return outcome

    def wait(self) -> None:
        """Wait until all have been sent, and raise the first error since the last wait."""
        with self._changed:
            self._wait_for(lambda: not self._is_sending)
            error, self._error = self._error, None
        if error is not None:
            raise error

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        if not self._changed.wait_for(condition, STEP_DEADLINE_S):
            raise ClusterError(f"earlier adds have not been sent in {STEP_DEADLINE_S:g} s")

    def _send_all(self) -> None:
        while True:
            with self._changed:
                batch, self._waiting, self._n_values = self._waiting, [], 0
                self._is_sending = bool(batch)
                self._changed.notify_all()
            if not batch:
                return
            try:
                verdicts = self._send([add for add, _ in batch])
            except Exception as error:
                self._error = self._error or error
                for _, outcome in batch:
                    outcome.set_exception(error)
            else:
                for (_, outcome), is_accepted in zip(batch, verdicts, strict=True):
                    outcome.set_result(is_accepted)


def _copy(rows: Rows) -> Rows | None:
    """Return a copy in the types that are summed, or None if a value is not finite."""
    ids = rows.partition_ids.astype(np.int64), rows.feature_ids.astype(np.int64)
    gradients, hessians = rows.gradients.astype(np.float64), rows.hessians.astype(np.float64)
    is_finite = np.isfinite(gradients).all() and np.isfinite(hessians).all()
    return Rows(*ids, gradients, hessians) if is_finite else None
