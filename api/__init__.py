"""Stampflow trains models on tables, and gives the same bits on any number of workers."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .core.errors import (
    ArchiveError,
    ClusterError,
    DataError,
    SettingError,
    StampError,
    StampflowError,
    StampflowWarning,
    TrainingError,
    WorkerLostError,
)
from .core.public import publish_names
from .old_pickles import MovedModuleFinder

if TYPE_CHECKING:
    from . import accumulators, graph, nets
    from .actors.auto.settings import Auto
    from .cluster import Cluster
    from .cross_validation import CrossValidation, cross_validate
    from .dataset import Dataset
    from .importing import import_model
    from .model import Model, load
    from .nets import MLP, Network, TabularNet
    from .tables.formats.read_options import Files
    from .trainer import Trainer
    from .training import train
    from .trees import BoostedTrees

__version__ = "0.2.0"

__all__ = [
    "MLP",
    "ArchiveError",
    "Auto",
    "BoostedTrees",
    "Cluster",
    "ClusterError",
    "CrossValidation",
    "DataError",
    "Dataset",
    "Files",
    "Model",
    "Network",
    "SettingError",
    "StampError",
    "StampflowError",
    "StampflowWarning",
    "TabularNet",
    "Trainer",
    "TrainingError",
    "WorkerLostError",
    "__version__",
    "accumulators",
    "cross_validate",
    "graph",
    "import_model",
    "load",
    "nets",
    "train",
]

publish_names(globals())
sys.meta_path.append(MovedModuleFinder())

# Numba and Arrow take a second to import, which `stampflow --help` should not wait for.
_HOMES = {
    "Auto": "actors.auto.settings",
    "BoostedTrees": "trees",
    "Cluster": "cluster",
    "CrossValidation": "cross_validation",
    "Dataset": "dataset",
    "Files": "tables.formats.read_options",
    "MLP": "nets",
    "Model": "model",
    "Network": "nets",
    "TabularNet": "nets",
    "Trainer": "trainer",
    "cross_validate": "cross_validation",
    "import_model": "importing",
    "load": "model",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name in ("accumulators", "graph", "nets"):
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
