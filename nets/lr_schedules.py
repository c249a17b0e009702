"""Learning rates that change as training goes on."""

from dataclasses import dataclass, field

from ..core.checks import check_fields, integer, number
from .portable_math import cos_pi, power


@dataclass(frozen=True)
class Warmup:
    """A learning rate that rises in even steps to `rate`, at step `warmup_steps`, and stays."""

    rate: float
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        check_fields(self, rate=number(), warmup_steps=integer(0))

    def at(self, step: int, steps_per_epoch: int, n_steps: int) -> float:
        """Return the rate of a step, counted from 0."""
        rising = min(1.0, (step + 1) / max(self.warmup_steps, 1))
        return self.rate * rising * self._decay(step, steps_per_epoch, n_steps)

    def _decay(self, step: int, steps_per_epoch: int, n_steps: int) -> float:
        return 1.0


@dataclass(frozen=True)
class Cosine(Warmup):
    """A learning rate that, after the warm-up, falls along half a cosine to `floor * rate`."""

    floor: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, floor=number(zero=True, high=1))

    def _decay(self, step: int, steps_per_epoch: int, n_steps: int) -> float:
        done = max(0, step - self.warmup_steps) / max(1, n_steps - self.warmup_steps)
        return self.floor + (1 - self.floor) * (1 + float(cos_pi(min(done, 1.0)))) / 2


@dataclass(frozen=True)
class StepDecay(Warmup):
    """A learning rate that is multiplied by `factor` after every `every_epochs`."""

    every_epochs: int = field(kw_only=True)
    factor: float = field(default=0.1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, every_epochs=integer(1), factor=number(high=1))

    def _decay(self, step: int, steps_per_epoch: int, n_steps: int) -> float:
        return power(self.factor, step // (steps_per_epoch * self.every_epochs))


LR_SCHEDULES = {kind.__name__: kind for kind in (Warmup, Cosine, StepDecay)}
