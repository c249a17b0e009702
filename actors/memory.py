"""Giving a finished job's memory back to the system."""

import ctypes
import gc

import pyarrow as pa


def release_memory() -> None:
    """Collect garbage, and return the allocators' free memory to the system.

    A learner's buffers hang in cycles of few objects, which Python is in no hurry to collect. And
    allocators keep what was freed for the thread that took it, so call this on that thread.
    """
    gc.collect()
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
