"""`AccumulatorRegistry`: accumulators by name, as each worker has them."""

import threading
from collections.abc import Sequence

from ..core.errors import SettingError, list_choices
from .accumulator import StatsAccumulator


class AccumulatorRegistry:
    """Named accumulators, for callers that cannot agree on who creates one. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._accumulators: dict[str, StatsAccumulator] = {}

    def create(
        self,
        name: str,
        stamp: int,
        gradient_shape: Sequence[int] = (),
        hessian_shape: Sequence[int] = (),
    ) -> StatsAccumulator:
        """Return the accumulator of this name. One that exists keeps its stamp, shapes and sums."""
        accumulator = StatsAccumulator(stamp, gradient_shape, hessian_shape)
        with self._lock:
            return self._accumulators.setdefault(name, accumulator)

    def is_initialized(self, name: str) -> bool:
        with self._lock:
            return name in self._accumulators

    def __getitem__(self, name: str) -> StatsAccumulator:
        with self._lock:
            if name not in self._accumulators:
                hint = list_choices(name, self._accumulators)
                raise SettingError(f"no accumulator named {name!r} has been created; {hint}")
            return self._accumulators[name]
