"""A round's gradients on the device, and their rounding to the integers of `cpu/quantize.py`."""

import numpy as np

from ....accumulators.exchange import Exchange
from ....core.cpu.jit import Floats, Floats2, Ints
from ....objectives.base import LOG_LOSS, Derivatives, Objective
from ..base import Scale
from ..precision import Precision
from .device import Device, DeviceArray, count_blocks


class DeviceGradients:
    """Holds `values`: the (outputs, rows) gradients, followed by the hessians."""

    values: DeviceArray
    #: As in `Derivatives`.
    peaks: Floats2
    #: (channels, rows): what `quantize` made of one tree's outputs.
    quantized: DeviceArray

    def __init__(
        self, device: Device, objective: Objective, precision: Precision, exchange: Exchange
    ) -> None:
        self._device, self._objective = device, objective
        self._precision, self._exchange = precision, exchange
        self._targets: list[DeviceArray | None] = []

    def differentiate(self, scores: DeviceArray) -> None:
        """Compute the objective's `GradientFormula` at these scores."""
        device, rows, (n_outputs, n_rows) = self._device, self._objective.rows, scores.shape
        if not self._targets:
            arrays = rows.labels, rows.weights, rows.offsets
            self._targets = [None if a is None else device.upload(a) for a in arrays]
            self.values = device.empty((2 * n_outputs, n_rows), np.float64)
        formula, (labels, weights, offsets) = self._objective.find_formula(), self._targets
        inputs, n_blocks = (scores, offsets, len(offsets or ()), n_rows), count_blocks(n_rows)
        if formula.kind == LOG_LOSS and n_outputs > 1:
            device.launch("softmax", (n_blocks,), *inputs, n_outputs, self.values)
        peaks = device.zeros((n_outputs, 2), np.float64)
        targets = labels, len(rows.labels), weights
        grid = n_blocks, n_outputs
        device.launch("differentiate", grid, *inputs, *formula, *targets, self.values, peaks)
        self.peaks = self._exchange.max(device.download(peaks))

    def upload(self, derivatives: Derivatives) -> None:
        """Take derivatives that the CPU computed."""
        gradients, hessians = derivatives.gradients, derivatives.hessians
        if "values" not in vars(self):
            shape = len(gradients) + len(hessians), gradients.shape[1]
            self.values = self._device.empty(shape, np.float64)
        self._device.upload(gradients, self.values[: len(gradients)])
        self._device.upload(hessians, self.values[len(gradients) :])
        self.peaks = derivatives.peaks

    def download(self, outputs: slice) -> Derivatives:
        parts = self.values[outputs], self.values[len(self.peaks) :][outputs]
        gradients, hessians = map(self._device.download, parts)
        return Derivatives(gradients, hessians, self.peaks[outputs])

    def quantize(self, outputs: slice, key: int, first_id: int) -> Scale:
        """Round the derivatives of one tree's outputs into `quantized`."""
        device, precision, n_rows = self._device, self._precision, self.values.shape[1]
        vars(self).pop("quantized", None)  # Its memory serves again.
        if precision.may_pack and outputs.stop - outputs.start == 1:
            scale = precision.fit_scale(self.peaks[outputs], is_packed=True)
            parts = self.values[outputs], self.values[len(self.peaks) :][outputs]
            packed = device.empty((1, n_rows), np.int64)
            counts = device.zeros((256,), np.int64) if self._objective.has_outliers else None
            inputs = *parts, n_rows, *scale, key, first_id
            device.launch("pack", (count_blocks(n_rows),), *inputs, packed, counts)
            if counts is None or not precision.is_too_coarse(device.download(counts)):
                self.quantized = packed
                return scale
        scale, sources, scales = self.list_precise_channels(outputs)
        self.quantized = device.empty((len(sources), n_rows), np.int64)
        grid = count_blocks(n_rows), len(sources)
        device.launch("round_precisely", grid, self.values, n_rows, sources, scales, self.quantized)
        return scale

    def list_precise_channels(self, outputs: slice) -> tuple[Scale, Ints, Floats]:
        """Return the scale of precise sums, and each channel's row of `values` and factor."""
        scale = self._precision.fit_scale(self.peaks[outputs], is_packed=False)
        n_outputs = len(self.peaks)
        sources = np.array([outputs.start, n_outputs + outputs.start])
        if outputs.stop - outputs.start > 1:  # Vector leaves take them all.
            sources = np.arange(len(self.values))
        return scale, sources, np.where(sources < n_outputs, scale.gradient, scale.hessian)
