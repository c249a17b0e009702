"""Networks: their settings, layers and optimizers, and what a worker computes in a step."""

from ..core.public import publish_classes
from .initializers import Constant, Glorot, He, Initializer, Normal, Uniform
from .inputs import Inputs
from .layers import conv2d, dense, embedding, parameter
from .lr_schedules import Cosine, StepDecay, Warmup
from .optimizers import SGD, Adadelta, Adam, Adamax, AdamW, Optimizer
from .settings import MLP, Network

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
    "StepDecay",
    "Uniform",
    "Warmup",
    "conv2d",
    "dense",
    "embedding",
    "parameter",
]

publish_classes(globals())
