"""The optimizers' settings. Each builds the graph of its update, from the ops of that name."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from .. import graph
from ..core.checks import check_fields, check_flag, check_number
from ..core.errors import SettingError
from ..graph import Symbol
from .lr_schedules import RATES, Warmup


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
        if not isinstance(self.learning_rate, Warmup):
            check_fields(self, check_number, "learning_rate", zero=False)
        for name in vars(self).keys() - {"learning_rate", "nesterov"}:
            check_fields(self, check_number, name, zero=name != "epsilon")
            if name not in ("epsilon", "weight_decay") and getattr(self, name) >= 1:
                raise SettingError(f"{name} must be below 1, not {getattr(self, name)}")

    @property
    def rate(self) -> Warmup:
        given = self.learning_rate
        return given if isinstance(given, Warmup) else Warmup(given)

    @property
    def n_states(self) -> int:
        """How many arrays like the weight it keeps."""
        return 2

    def update(self, w: Symbol, g: Symbol, rate: Symbol, more: Sequence[Symbol]) -> Symbol:
        """`more` has the states, and then the powers of `betas`."""
        raise NotImplementedError


def _decay(g: Symbol, w: Symbol, weight_decay: float) -> Symbol:
    return g + weight_decay * w if weight_decay else g


@dataclass(frozen=True)
class SGD(Optimizer):
    learning_rate: float | Warmup = 0.01
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, check_flag, "nesterov")
        if self.nesterov and not self.momentum:
            raise SettingError("nesterov needs a momentum above 0")

    @property
    def n_states(self) -> int:
        return int(self.momentum > 0)

    def update(self, w: Symbol, g: Symbol, rate: Symbol, more: Sequence[Symbol]) -> Symbol:
        g, velocity = _decay(g, w, self.weight_decay), more[0] if more else None
        return graph.sgd_update(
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
        return self._create("adam_update", w, _decay(g, w, self.weight_decay), rate, *more)

    def _create(self, op: str, *inputs: Symbol, **params: Any) -> Symbol:
        shared = {"beta1": self.beta1, "beta2": self.beta2, "epsilon": self.epsilon}
        return graph.create(op, *inputs, name=None, **shared | params)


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
        return self._create("adamax_update", w, _decay(g, w, self.weight_decay), rate, *more)


@dataclass(frozen=True)
class Adadelta(Optimizer):
    learning_rate: float | Warmup = 1.0
    rho: float = 0.9
    epsilon: float = 1e-6
    weight_decay: float = 0.0

    def update(self, w: Symbol, g: Symbol, rate: Symbol, more: Sequence[Symbol]) -> Symbol:
        inputs = w, _decay(g, w, self.weight_decay), rate, *more
        return graph.create("adadelta_update", *inputs, rho=self.rho, epsilon=self.epsilon)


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
        fields["learning_rate"] = RATES[rate.pop("name")](**rate)
    return OPTIMIZERS[fields.pop("name")](**fields)
