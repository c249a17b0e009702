"""The scratch memory of an executor, which others may share."""

import collections
import math
import threading

import numpy as np

from ...core.jit import Array
from ..types import DTYPES
from .memory import ALIGNMENT


def allocate(shape: tuple[int, ...], dtype: str) -> Array:
    """Return zeros that start on a cache line."""
    if dtype == "str":
        return np.zeros(shape, DTYPES[dtype])
    nbytes = math.prod(shape) * DTYPES[dtype].itemsize
    spare = np.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare[start : start + nbytes].view(dtype).reshape(shape)


class Workspace:
    def __init__(self) -> None:
        #: Held while any program runs here.
        self.lock = threading.Lock()
        #: The program whose forward values the arena holds.
        self.holder: object = None
        #: Passes so far, by mode. Random keys follow from it.
        self.passes: collections.Counter[bool] = collections.Counter()
        self._arena = allocate((0,), "uint8")

    def reserve(self, nbytes: int) -> Array:
        """Return the arena. If it must grow, those who have the old one keep using that."""
        if len(self._arena) < nbytes:
            self._arena = allocate((nbytes,), "uint8")
        return self._arena
