"""The disk cache of machine code."""

import pytest

from stampflow.core.hashing import uniforms
from support import run_python

PROGRAM = """
from stampflow.core.hashing import uniforms
from stampflow.core.cpu.jit import announcing_compiles
with announcing_compiles(print):
    uniforms(1, 0, 4)
"""

KERNEL = """
from stampflow.core.cpu.jit import kernel
from middle import LIMIT, middle

@kernel
def compute(x: int) -> int:
    return middle(x) + LIMIT

print(compute(1))
"""


def test_a_first_compile_is_announced_once_and_then_cached(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_python("-c", PROGRAM, env=env).stdout.count("Compiling kernels") == 1
    assert list(tmp_path.rglob("*.nbc"))
    assert run_python("-c", PROGRAM, env=env).stdout == ""

    for entry in tmp_path.rglob("*.nbi"):
        entry.write_bytes(b"")
    assert run_python("-c", PROGRAM, env=env).stdout.count("Compiling kernels") == 1


def test_an_unusable_folder_is_passed_over(tmp_path):
    (tmp_path / "file").touch()
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "file"), "XDG_CACHE_HOME": str(tmp_path)}
    run_python("-c", PROGRAM, env=env)
    assert list((tmp_path / "stampflow").rglob("*.nbc"))


def test_a_change_to_a_helpers_helper_or_to_an_imported_constant_is_noticed(tmp_path):
    def run(factor, limit):
        header = "from stampflow.core.cpu.jit import inline\n"
        files = {
            "limits": f"LIMIT = {limit}\n",
            "inner": f"{header}@inline\ndef inner(x): return {factor} * x\n",
            "middle": f"{header}from inner import inner\nfrom limits import LIMIT\n"
            "@inline\ndef middle(x): return inner(x)\n",
            "main": KERNEL,
        }
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        env = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return int(run_python("-B", tmp_path / "main.py", env=env).stdout)

    assert [run(2, 10), run(3, 10), run(3, 20)] == [12, 13, 23]


@pytest.mark.slow
def test_unlike_cpus_share_no_file_of_the_cache(tmp_path):
    def list_files(**env):
        run_python("-c", PROGRAM, env={"NUMBA_CACHE_DIR": str(tmp_path), **env})
        return {path: path.read_bytes() for path in tmp_path.rglob("*.nb?")}

    own, both = list_files(), list_files(NUMBA_CPU_NAME="generic")
    assert len(both) == 2 * len(own)
    assert own.items() <= both.items()


AHEAD = """
import sys, time
from stampflow.core.cpu.ahead import compiling_ahead
from stampflow.core.cpu.jit import announcing_compiles, is_compiled
from stampflow.core.hashing import _fill_uniforms, uniforms
with compiling_ahead([_fill_uniforms], threads=2):
    deadline = time.monotonic() + 100
    while not is_compiled(_fill_uniforms) and time.monotonic() < deadline:
        time.sleep(0.05)
with announcing_compiles(print):
    print(uniforms(1, 0, 1)[0], "numba.np.linalg" in sys.modules)
"""


@pytest.mark.slow
def test_a_kernel_that_another_process_compiled_ahead_loads_without_the_compiler(tmp_path):
    done = run_python("-c", AHEAD, env={"NUMBA_CACHE_DIR": str(tmp_path)})
    assert done.stdout.split() == [str(uniforms(1, 0, 1)[0]), "False"]


SMALL_FITS = """
import numpy as np, stampflow as sf
from stampflow.core.cpu.jit import is_compiled
from stampflow.trees.backends.cpu import whole_tree
x, calls = np.random.default_rng(0).normal(size=(200, 3)), []
grow = whole_tree.WholeTreeGrower.grow
whole_tree.WholeTreeGrower.grow = lambda *arguments: calls.append(1) or grow(*arguments)
whole_tree.is_compiled = lambda kernel: False
for _ in range(2):
    print(sf.train(x, x[:, 0] * x[:, 1], sf.BoostedTrees(rounds=300)).fingerprint, len(calls))
print(is_compiled(whole_tree.grow_tree))
"""


@pytest.mark.slow
def test_the_kernel_for_small_tables_is_compiled_only_after_many_rounds():
    first, n_before, second, n_after, is_stored = run_python("-c", SMALL_FITS).stdout.split()
    assert (n_before, n_after, is_stored) == ("0", "1", "True")  # The first of 300 rounds.
    assert first == second
