"""Two kinds of GPU: the simulator's, which runs the kernels' source on the CPU, and a real one."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

import stampflow as sf
from stampflow.actors.devices import open_device
from stampflow.trees.backends.cuda.device import Device


@pytest.fixture(scope="session")
def simulator_module():
    if not shutil.which("g++") or sys.platform != "linux":
        pytest.skip("the simulator needs g++ on Linux")
    path = Path(__file__).with_name("simulator") / "cupy.py"
    spec = importlib.util.spec_from_file_location("cupy", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def simulator(simulator_module, monkeypatch):
    """The simulator, in CuPy's place. Its first GPU has been opened, and its counts are 0."""
    monkeypatch.setitem(sys.modules, "cupy", simulator_module)
    open_device("cuda")
    simulator_module.calls.clear()
    simulator_module.calls_by_device.clear()
    return simulator_module


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Makes "cuda" one kind and then the other."""
    request.getfixturevalue("simulator" if request.param == "simulated" else "real_gpu")


@pytest.fixture
def real_gpu():
    try:
        Device("cuda")
    except sf.SettingError as error:
        pytest.skip(str(error))
    open_device.cache_clear()
