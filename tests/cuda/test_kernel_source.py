"""The kernels under NVIDIA's own compiler, and the simulator that stands in for their GPU."""

import json
import re
import sys

import numpy as np
import pytest

from stampflow.trees.backends.cuda.source import read_source
from support import run_python

#: It adds the options that CuPy would, and fails as CuPy would if the headers are not installed.
COMPILE = """
import json, cupy
from cupy_backends.cuda.libs import nvrtc
from stampflow.trees.backends.cuda.source import OPTIONS, read_source

options = [*cupy._core.core.assemble_cupy_compiler_options(OPTIONS), "-ftz=true"]
options += ["--device-as-default-execution-space", "--ptxas-options=-v"]
for target in ("sm_80", "sm_90"):
    program = nvrtc.createProgram(read_source(), "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, f"-arch={target}", "-no-cache"])
    except nvrtc.NVRTCError:
        raise SystemExit(nvrtc.getProgramLog(program))
    code = nvrtc.getCUBIN(program).decode("latin-1"), nvrtc.getPTX(program).decode()
    print(json.dumps([target, *code, nvrtc.getProgramLog(program)]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")
def test_every_kernel_compiles_for_a100_and_h100_with_no_operation_fused():
    kernels = set(re.findall(r"KERNEL (\w+)\(", read_source()))
    results = list(map(json.loads, run_python("-c", COMPILE).stdout.splitlines()))
    assert [result[0] for result in results] == ["sm_80", "sm_90"]
    for target, cubin, ptx, log in results:
        assert f".target {target}" in ptx
        assert set(re.findall(r"\.entry (\w+)", ptx)) == kernels
        assert all(f".text.{name}" in cubin for name in kernels)
        assert "warning" not in log
        # No array has fallen out of the registers.
        assert max(map(int, re.findall(r"(\d+) bytes stack", log))) <= 16
        # PTX promises to fuse no operation that names its rounding.
        arithmetic = set(re.findall(r"\b(?:add|sub|mul|div|rcp|fma|mad)\.\S*f(?:32|64)", ptx))
        assert "mul.rn.f64" in arithmetic
        assert all(re.fullmatch(r"(add|sub|mul|div|rcp)\.rn\.f64", name) for name in arithmetic)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("own[t] = t; __syncthreads(); out[b * 256 + t] = own[255 - t];", None),
        ("own[t] = t; __syncthreads(); own[t] = own[255 - t];", "a race"),
        ("if (t == 0) out[0] = b;", "a race"),
        ("if (t == b) out[t] = 0; __syncthreads(); atomicAdd(out + b, 1ll); out[b] = 1;", "a race"),
        ("out[b * 256 + t + 1] = 0;", "out of bounds"),
        ("out[b * 256 + t] = own[t];", "never written"),
        ("if (t < 9) __syncthreads();", "a barrier that not all threads reach"),
    ],
)
def test_the_simulator_finds_faults(simulator, request, body, fault):
    bodies = [case[0] for case in request.node.get_closest_marker("parametrize").args[1]]
    code = '#define KERNEL extern "C" void\n' + "".join(
        f"KERNEL k{i}(long long* out) {{ __shared__ int own[256]; "
        f"int t = threadIdx.x, b = blockIdx.x; {text} }}\n"
        for i, text in enumerate(bodies)
    )
    library = simulator.build(code)
    arguments = f"k{bodies.index(body)}", (2,), (256,), [np.uint64(library.sim_malloc(8 * 512))]
    for _ in range(2):  # In both orders of turns.
        if fault is None:
            simulator.launch(library, *arguments)
        else:
            with pytest.raises(AssertionError, match=fault):
                simulator.launch(library, *arguments)
