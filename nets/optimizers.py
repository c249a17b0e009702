"""The optimizers' settings. Each names the graph op that makes its update."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from ..core.checks import check_below_one, check_fields, check_flag, number
from ..core.errors import SettingError
from .lr_schedules import LR_SCHEDULES, Warmup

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
    #: The op that makes the update. The other fields are its parameters.
    op: ClassVar[str]
    #: Whether that op takes `weight_decay` too, which then is not added to the gradient.
    op_decays: ClassVar[bool] = False
    #: The fields whose powers the op is given.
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
        """How many arrays of the weights' shape it keeps."""
        return 2


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with or without momentum."""

    op = "momentum_update"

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


@dataclass(frozen=True)
class Adam(Optimizer):
    """Scales each step by running means of the gradient and of its square."""

    op = "adam_update"
    betas: ClassVar[tuple[str, ...]] = ("beta1", "beta2")

    learning_rate: float | Warmup = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose decay shrinks the weights themselves, by `learning_rate * weight_decay`."""

    op_decays = True

    weight_decay: float = 0.01


@dataclass(frozen=True)
class Adamax(Adam):
    """Adam with the norm `max(|g|, beta2 * norm + epsilon)`. PyTorch adds epsilon to `|g|`."""

    op = "adamax_update"
    betas = ("beta1",)


@dataclass(frozen=True)
class Adadelta(Optimizer):
    """Scales each step by running means of the squares of the gradients and of the steps."""

    op = "adadelta_update"

    learning_rate: float | Warmup = 1.0
    rho: float = 0.9
    epsilon: float = 1e-6
    weight_decay: float = 0.0


OPTIMIZERS: dict[str, type[Optimizer]] = {
    kind.__name__.lower(): kind for kind in (SGD, Adam, AdamW, Adamax, Adadelta)
}


def store_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    stored = {"name": type(optimizer).__name__.lower(), **asdict(optimizer)}
    if isinstance(optimizer.learning_rate, Warmup):
        stored["learning_rate"]["name"] = type(optimizer.learning_rate).__name__
    return stored


def restore_optimizer(stored: dict[str, Any]) -> Optimizer:
    keywords = dict(stored)
    if isinstance(keywords["learning_rate"], dict):
        rate = dict(keywords["learning_rate"])
        keywords["learning_rate"] = LR_SCHEDULES[rate.pop("name")](**rate)
    return OPTIMIZERS[keywords.pop("name")](**keywords)
