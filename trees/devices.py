"""Choosing where to bin and to predict. Nothing of the GPU's is imported until it is chosen."""

from typing import TYPE_CHECKING

from ..tables.trained_model import TrainedModel
from .binning.bins import BinMapper
from .model.ensemble import Ensemble

if TYPE_CHECKING:
    from .backends.cuda.values import DeviceBinner


def make_binner(bins: BinMapper, device: str) -> "BinMapper | DeviceBinner":
    if device == "cpu":
        return bins
    from .backends.cuda.values import DeviceBinner

    return DeviceBinner(device, bins)


def place_model(model: TrainedModel, device: str) -> TrainedModel:
    """Return the model, with its dense rows scored on this device if it is trees."""
    if device == "cpu" or not isinstance(model, Ensemble):
        return model
    from .backends.cuda.values import DeviceEnsemble

    return DeviceEnsemble.of(device, model)
