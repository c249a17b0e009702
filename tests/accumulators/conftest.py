import pytest

from stampflow.accumulators import StatsAccumulator
from support import make_sharded


@pytest.fixture(params=["local", "1 owner", "3 owners"])
def make_accumulator(request):
    """Every kind of stats accumulator must pass the same tests."""
    if request.param == "local":
        return StatsAccumulator
    return lambda *args: make_sharded(int(request.param[0]), *args)[0]
