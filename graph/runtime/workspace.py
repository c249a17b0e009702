"""The scratch memory of an executor, which others may share."""

import collections
import threading

import numpy as np

from ...core import tensors
from ...core.cpu.jit import Array
from ..ir.types import DTYPES


def allocate(shape: tuple[int, ...], dtype: str) -> Array:
    """Return zeros of any of a graph's dtypes. Numbers start on a cache line."""
    return np.zeros(shape, DTYPES[dtype]) if dtype == "str" else tensors.allocate(shape, dtype)


class Workspace:
    """The arena that holds intermediate values. Programs that share it must take turns."""

    def __init__(self) -> None:
        #: Held while any program runs here.
        self.lock = threading.Lock()
        #: The program whose forward values the arena holds.
        self.owner: object = None
        #: The forward passes so far, by `is_train`. Random keys follow from it.
        self.n_passes: collections.Counter[bool] = collections.Counter()
        self._arena = allocate((0,), "uint8")

    def reserve(self, nbytes: int) -> Array:
        """Return the arena. If it must grow, those who have the old one keep using that."""
        if len(self._arena) < nbytes:
            self._arena = allocate((nbytes,), "uint8")
        return self._arena
