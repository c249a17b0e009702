"""Binning and predicting on the device, a block of (features, rows) values at a time."""

from dataclasses import dataclass, field, fields

import numpy as np

from ....core.cpu.jit import Array, Bytes, Bytes2, Floats2
from ...binning.bins import BinMapper
from ...model.ensemble import Ensemble
from ...model.forest import Forest
from .device import Device, count_blocks


class DeviceBinner:
    """Does the work of `BinMapper.bin_block`. The bins go back to the host, for any later fit."""

    def __init__(self, device_name: str, bins: BinMapper) -> None:
        self._device = device = Device(device_name)
        self._sources = bins.sources
        self._tables = device.upload(bins.edges), device.upload(bins.high_rows)
        device.synchronize()

    def bin_block(self, values: Floats2, start: int, columns: Bytes2, marks: Bytes) -> None:
        device, n_rows = self._device, values.shape[1]
        values = values[self._sources] if len(self._sources) > len(values) else values
        out = device.empty((len(columns) + 1, n_rows), np.uint8)
        inputs = device.upload(values), *values.shape, *self._tables
        device.launch("bin_values", (count_blocks(n_rows),), *inputs, out, out[-1:])
        found = device.download(out)
        columns[:, start : start + n_rows], marks[start : start + n_rows] = found[:-1], found[-1]


class DevicePredictor:
    """An ensemble's nodes on the device. Any thread may score with it."""

    def __init__(self, device_name: str, ensemble: Ensemble) -> None:
        self._device, self._n_outputs = Device(device_name), len(ensemble.base_scores)
        forest, upload = Forest.of(ensemble), self._device.upload
        routing: tuple[Array, ...] = forest.routing
        roots, nodes, thresholds, masks = map(upload, routing)
        leaves = upload(forest.outputs), upload(forest.values), ensemble.tree_width
        splits = roots, ensemble.n_trees, nodes, thresholds, masks, masks.shape[1]
        self._model = *splits, *leaves, upload(ensemble.base_scores)
        self._device.synchronize()

    def score_levels(self, values: Floats2) -> Floats2:
        device, n_rows = self._device, values.shape[1]
        scores = device.empty((self._n_outputs, n_rows), np.float64)
        grid = count_blocks(n_rows), self._n_outputs
        device.launch("predict", grid, device.upload(values), n_rows, *self._model, scores)
        return device.download(scores)


@dataclass(frozen=True, eq=False)
class DeviceEnsemble(Ensemble):
    """The same trees, which score dense rows on a GPU."""

    predictor: DevicePredictor = field(kw_only=True)

    @classmethod
    def of(cls, device_name: str, ensemble: Ensemble) -> "DeviceEnsemble":
        parts = (getattr(ensemble, declared.name) for declared in fields(Ensemble))
        return cls(*parts, predictor=DevicePredictor(device_name, ensemble))

    def score_levels(self, values: Floats2) -> Floats2:
        return self.predictor.score_levels(values)
