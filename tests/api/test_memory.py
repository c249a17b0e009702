"""What cannot fit in memory is refused by name, before it is allocated."""

import resource
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import stampflow as sf
import stampflow.graph as sg
from stampflow.core.cpu import memory
from support import fit

X = np.random.default_rng(0).normal(size=(5000, 3))
Y, CITIES = X.sum(axis=1), pd.DataFrame({"city": list("abcde") * 1000})
WIDE = scipy.sparse.eye_array(5000, 20_000, format="csr")
QUANTILES = sf.BoostedTrees(objective="quantile", quantiles=tuple(np.linspace(0.01, 0.99, 20_000)))


def run_graph(build):
    x = sg.variable("x", (10**6,))
    build(sg.expand_dims(x, 0), sg.expand_dims(x, 1)).simple_bind("null").forward()


def square_layer(inputs):
    return sg.dense(sg.dense(sg.dense(inputs.numbers, 10**6), 10**6, name="square"), 1)


CALLS = {
    "need 16,00[0-9,]+ bytes.*lower hidden": lambda: fit(X, Y, sf.MLP(hidden=(10**6, 10**6))),
    "lower hidden": lambda: fit(X, Y, sf.MLP(hidden=(10**12, 10**12))),
    "lower embedding_width": lambda: fit(CITIES, Y, sf.MLP(hidden=(2,), embedding_width=10**10)),
    "lower batch_size": lambda: fit(X, Y, sf.MLP(hidden=(10**6,), batch_size=5000)),
    "make 'square_weight'": lambda: fit(X, Y, sf.Network(square_layer)),
    "20,000 output.*fewer classes, quantiles": lambda: fit(X, Y, QUANTILES),
    "SHAP values of 5,000 rows": lambda: fit(WIDE, Y, sf.BoostedTrees(rounds=0)).explain(WIDE),
    "largest is .*'w_weight'": lambda: run_graph(lambda row, _: sg.dense(row, 10**6, name="w")),
    "largest is add": lambda: run_graph(lambda row, column: row + column),
    "largest is matmul": lambda: run_graph(lambda row, column: sg.sum(column @ row)),
    "a constant of shape": lambda: sg.constant(0, (10**6, 10**6)),
}


@pytest.mark.parametrize("message", CALLS)
def test_a_need_beyond_the_limit_is_named(message, monkeypatch, tmp_path):
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "memory.max").write_text(str(500 << 20))
    monkeypatch.setattr(memory, "CGROUP_PATHS", (tmp_path / "membership", tmp_path))
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (2 << 30), before[1]))
    try:
        with pytest.raises(sf.StampflowError, match=message) as caught:
            CALLS[message]()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert "there is 500.0 MiB" in str(caught.value)
