"""Networks: their settings, layers and optimizers, and what a worker computes in a step."""

from typing import TYPE_CHECKING, Any

from ..core.public import publish_names
from .lr_schedules import Cosine, StepDecay, Warmup
from .optimizers import SGD, Adadelta, Adam, Adamax, AdamW, Optimizer
from .parameter_groups import ParameterGroup
from .settings import MLP, Network, TabularNet

if TYPE_CHECKING:
    from .initializers import Constant, Glorot, He, Initializer, Normal, Uniform
    from .inputs import Inputs
    from .layers import conv2d, dense, embedding, parameter

__all__ = [
    "MLP",
    "SGD",
    "Adadelta",
    "Adam",
    "AdamW",
    "Adamax",
    "Constant",
    "Cosine",
    "Glorot",
    "He",
    "Initializer",
    "Inputs",
    "Network",
    "Normal",
    "Optimizer",
    "ParameterGroup",
    "StepDecay",
    "TabularNet",
    "Uniform",
    "Warmup",
    "conv2d",
    "dense",
    "embedding",
    "parameter",
]

publish_names(globals())


def __getattr__(name: str) -> Any:
    """Import the names that need the graph library on first use, so that `--help` is quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import initializers, inputs, layers

    members = vars(initializers) | vars(inputs) | vars(layers)
    globals().update({key: members[key] for key in __all__ if key in members})
    publish_names(globals())
    return members[name]


def __dir__() -> list[str]:
    return list(__all__)
