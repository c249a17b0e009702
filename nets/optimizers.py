"""The optimizers. Each holds its settings, and builds the graph of one update."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from ..core.checks import check_below_one, check_fields, check_flag, number
from ..core.errors import SettingError
from .lr_schedules import LR_SCHEDULES, Warmup

if TYPE_CHECKING:
    from ..graph import Symbol

#: The checks of the fields that are not a decay rate, such as `momentum` or `beta1`.
_CHECKS = {
    "learning_rate": lambda name, rate: rate if isinstance(rate, Warmup) else number()(name, rate),
    "epsilon": number(),
    "weight_decay": number(zero=True),
    "nesterov": check_flag,
}


@dataclass(frozen=True)
class Optimizer:
    """The base of `SGD`, `Adam`, `AdamW`, `Adamax` and `Adadelta`.

    `learning_rate` is a number, or a `Warmup`, `Cosine` or `StepDecay`. `weight_decay` times a
    weight is added to its gradient, after any clipping.
    """

    learning_rate: float | Warmup
    #: The fields whose powers the update is given.
    betas: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        check_fields(self, **{name: _CHECKS.get(name, check_below_one) for name in vars(self)})

    @property
    def rate(self) -> Warmup:
        """The learning rate as a schedule."""
        rate = self.learning_rate
        return rate if isinstance(rate, Warmup) else Warmup(rate)

    @property
    def n_states(self) -> int:
        """How many arrays like the weight it keeps."""
        return 2

    def update(self, w: Symbol, g: Symbol, rate: Symbol, more: Sequence[Symbol]) -> Symbol:
        """Return the op that updates `w`. `more` has the states, then the powers of `betas`."""
        raise NotImplementedError


def _create(op: str, *inputs: Symbol, **params: Any) -> Symbol:
    from ..graph import create  # Only now: `--help` reads this module.

    return create(op, *inputs, **params)


def _add_decay(g: Symbol, w: Symbol, weight_decay: float) -> Symbol:
    return g + weight_decay * w if weight_decay else g


@dataclass(frozen=True)
class SGD(Optimizer):
    learning_rate: float | Warmup = 0.01
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise SettingError("nesterov needs a momentum above 0")

    @property
    def n_states(self) -> int:
        return int(self.momentum > 0)

    def update(self, w: Symbol, g: Symbol, rate: Symbol, more: Sequence[Symbol]) -> Symbol:
        from ..graph import sgd_update

        g, velocity = _add_decay(g, w, self.weight_decay), more[0] if more else None
        return sgd_update(
            w, g, rate, momentum=self.momentum, nesterov=self.nesterov, velocity=velocity
        )


@dataclass(frozen=True)
class Adam(Optimizer):
    learning_rate: float | Warmup = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    betas: ClassVar[tuple[str, ...]] = ("beta1", "beta2")

    def update(self, w: Symbol, g: Symbol, rate: Symbol, more: Sequence[Symbol]) -> Symbol:
        return self._create("adam_update", w, _add_decay(g, w, self.weight_decay), rate, *more)

    def _create(self, op: str, *inputs: Symbol, **params: Any) -> Symbol:
        shared = {"beta1": self.beta1, "beta2": self.beta2, "epsilon": self.epsilon}
        return _create(op, *inputs, **shared | params)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose decay shrinks the weights themselves, by `learning_rate * weight_decay`."""

    weight_decay: float = 0.01

    def update(self, w: Symbol, g: Symbol, rate: Symbol, more: Sequence[Symbol]) -> Symbol:
        return self._create("adam_update", w, g, rate, *more, weight_decay=self.weight_decay)


@dataclass(frozen=True)
class Adamax(Adam):
    """Its norm is `max(|g|, beta2 * norm + epsilon)`, where PyTorch adds epsilon to `|g|`."""

    betas = ("beta1",)

    def update(self, w: Symbol, g: Symbol, rate: Symbol, more: Sequence[Symbol]) -> Symbol:
        return self._create("adamax_update", w, _add_decay(g, w, self.weight_decay), rate, *more)


@dataclass(frozen=True)
class Adadelta(Optimizer):
    learning_rate: float | Warmup = 1.0
    rho: float = 0.9
    epsilon: float = 1e-6
    weight_decay: float = 0.0

    def update(self, w: Symbol, g: Symbol, rate: Symbol, more: Sequence[Symbol]) -> Symbol:
        inputs = w, _add_decay(g, w, self.weight_decay), rate, *more
        return _create("adadelta_update", *inputs, rho=self.rho, epsilon=self.epsilon)


OPTIMIZERS: dict[str, type[Optimizer]] = {
    kind.__name__.lower(): kind for kind in (SGD, Adam, AdamW, Adamax, Adadelta)
}


def store_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    stored = {"name": type(optimizer).__name__.lower(), **asdict(optimizer)}
    if isinstance(optimizer.learning_rate, Warmup):
        stored["learning_rate"]["name"] = type(optimizer.learning_rate).__name__
    return stored


def restore_optimizer(stored: dict[str, Any]) -> Optimizer:
    fields = dict(stored)
    if isinstance(fields["learning_rate"], dict):
        rate = dict(fields["learning_rate"])
        fields["learning_rate"] = LR_SCHEDULES[rate.pop("name")](**rate)
    return OPTIMIZERS[fields.pop("name")](**fields)
