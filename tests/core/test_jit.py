from support import run_python

PROGRAM = """
from stampflow.core.hashing import uniforms
from stampflow.core.jit import announcing_compiles
with announcing_compiles(print):
    uniforms(1, 0, 4)
"""


def test_a_first_compile_is_announced_once_and_then_cached(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_python("-c", PROGRAM, env=env).stdout.count("Compiling kernels") == 1
    assert list(tmp_path.rglob("*.nbc"))
    assert run_python("-c", PROGRAM, env=env).stdout == ""
