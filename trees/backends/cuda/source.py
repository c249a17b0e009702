"""The CUDA C source of all kernels, with the constants that they share with Python."""

import functools
from pathlib import Path

from ....objectives import base as objectives
from ....objectives.regression import POISSON_DAMPING
from ... import structure
from ...binning.bins import N_BINS
from .. import base
from ..cpu import cuts

#: The threads of every block.
THREADS = 256
#: The rows that one block partitions.
TILE_ROWS = 8 * THREADS
#: The features whose histograms one block sums: 32 KiB of shared memory.
STRIP = 16
#: A node's *record* has the sizes of its two children, and from this column on its split.
SPLIT = 2
#: No multiplication and addition may be fused, since the CPU's kernels round after each.
OPTIONS = "--std=c++17", "--fmad=false"

_FILES = "common", "gradients", "partition", "histograms", "splitter", "leaves", "values"
_BORROWED = {
    objectives: "HUBER PINBALL DEVIANCE LEAST_HESSIAN",
    structure: "GAIN FEATURE LAST_BIN MID_STEP MASK SPLIT_SIZE",
    base: "BUILT CACHED PARENT SIBLING",
    cuts: "L1 L2 MIN_HESSIAN MIN_GAIN MIN_ROWS NOISE PRIOR_ROWS "
    "FEATURE_ID OFFSET BIN_COUNT IS_CATEGORICAL DIRECTION",
}


@functools.cache
def read_source() -> str:
    constants = {
        "THREADS": THREADS,
        "TILE_ROWS": TILE_ROWS,
        "STRIP": STRIP,
        "SPLIT": SPLIT,
        "SHARED_LEAVES": 2048,
        "N_BINS": N_BINS,
        "FEATURE_SIZE": cuts.DIRECTION + 1,
        "POISSON_DAMPING": POISSON_DAMPING,
    }
    for module, names in _BORROWED.items():
        constants |= {name: getattr(module, name) for name in names.split()}
    parts = [f"constexpr auto {name} = {value!r};" for name, value in constants.items()]
    for name in _FILES:
        path = Path(__file__).with_name("kernels") / f"{name}.cu"
        parts += [f'#line 1 "{path.name}"', path.read_text(encoding="utf-8")]
    return "\n".join(parts)
