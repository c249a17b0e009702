"""Graphs in files: old ones open, and damaged ones say what is wrong."""

import json
import pickle
import pickletools
import re

import numpy as np
import pytest

import stampflow as sf
import stampflow.graph as sg
from support import REPOSITORY, run_python

SAVED = REPOSITORY / "tests" / "saved" / "graph-v1.json"


def test_format_1_opens_whole():
    symbol = sg.load(SAVED)
    assert symbol.list_arguments() == ["x", "fc_weight", "fc_bias"]
    assert symbol.list_auxiliary_states() == ["calls"]
    assert symbol.attr_dict()["fc"] == {"ctx_group": "first"}
    assert symbol.backend == "fused"
    x, w, b = np.array([[1.0, -2]]), np.array([[0.5, 1], [2, -1]]), np.array([0.25, 0])
    executor = symbol.simple_bind(backend="numpy", x=x, fc_weight=w, fc_bias=b, calls=0.0)
    half, strings, limits = executor.forward()
    np.testing.assert_allclose(half, np.tanh(x @ w.T + b)[:, 1:] * 2 + 1, 1e-6)
    assert (strings.tolist(), limits.tolist()) == (["a", "é"], [-np.inf, 1.5])
    assert executor.aux_dict["calls"] == 1


def test_a_file_round_trips_and_is_strict_json(tmp_path):
    symbol = sg.load(SAVED)
    symbol.save(tmp_path / "graph.json")
    assert sg.load(tmp_path / "graph.json").to_json() == symbol.to_json()
    assert json.loads(symbol.to_json(), parse_constant=pytest.fail)["version"] == 1


def damage(**changes):
    document = json.loads(sg.exp(sg.relu(sg.variable("x"), name="act")).to_json())
    for key, value in changes.items():
        (document if key in document else document["nodes"][1])[key] = value
    return json.dumps(document)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": [[2, 0]]}, "node 1: .* cycle"),
        ({"inputs": [[1, 0]]}, "node 1: .* cycle"),
        ({"control_inputs": [2]}, "node 1: .* cycle"),
        ({"inputs": [[9, 0]]}, "node 1: a dangling input: there is no node 9"),
        ({"inputs": [[-1, 0]]}, "dangling"),
        ({"inputs": []}, "takes 1 inputs"),
        ({"inputs": [[0, 1]]}, "node 1: variable 'x' .* has no output 1"),
        ({"heads": [[2, 5]]}, "heads: exp .* has no output 5"),
        ({"heads": []}, "heads: there are none"),
        ({"op": "my_op"}, "no op named 'my_op' is registered.*custom op must be registered"),
        ({"params": {"slope": 1}}, "relu has no parameter 'slope'"),
        ({"attrs": {"a": 1}}, "strings"),
        ({"version": 2}, "format version 2, .* upgrade"),
        ({"version": "1"}, "no valid format version"),
        ({"nodes": [3]}, "node 0 is malformed"),
    ],
)
def test_a_damaged_graph_is_refused(tmp_path, changes, message):
    (tmp_path / "bad.json").write_text(damage(**changes))
    with pytest.raises(sg.GraphError, match=f"bad.json.*{message}"):
        sg.load(tmp_path / "bad.json")


def test_every_truncation_is_refused():
    text = SAVED.read_bytes().rstrip()
    for length in range(0, len(text), 7):
        with pytest.raises(sg.GraphError, match="truncated"):
            sg.from_json(text[:length])


def test_any_value_changed_gives_a_graph_or_our_error():
    text, rng, refused = SAVED.read_text(), np.random.default_rng(0), 0
    tokens = list(re.finditer(r'"[^"]*"|-?[\d.]+|\[[\d, ]*\]', text))
    values = ["null", "-1", "1e99", "99999999999999999999", '"x"', "[]", "{}", "true", "[[0]]"]
    for _ in range(600):
        token = tokens[rng.integers(len(tokens))]
        try:
            graph = sg.from_json(text[: token.start()] + rng.choice(values) + text[token.end() :])
            graph.infer_shape_partial()
        except sg.GraphError:
            refused += 1
    assert refused > 300


def test_paths_that_cannot_be_used(tmp_path):
    with pytest.raises(sf.StampflowError, match="cannot read .*absent.json"):
        sg.load(tmp_path / "absent.json")
    with pytest.raises(sf.StampflowError, match="cannot write"):
        sg.variable("x").save(tmp_path)


def test_a_pickle_names_only_a_public_function():
    symbol = sg.tanh(sg.variable("x"))
    pickled = pickle.dumps(symbol, protocol=2)
    names = [argument for code, argument, _ in pickletools.genops(pickled) if code.name == "GLOBAL"]
    assert names == ["stampflow.graph from_json"]
    assert pickle.loads(pickled).to_json() == symbol.to_json()


def test_loops_are_cached_on_disk_and_hold_nothing_from_the_file(tmp_path):
    name = "x'); raise SystemExit('ran') #{0}"
    with sg.attr_scope(note=name):
        sg.tanh(sg.variable(name, (3,)) * 1234.5, name=name + "!").save(tmp_path / "graph.json")
    program = """
import numba.core.event, stampflow.graph as sg
with numba.core.event.install_recorder("numba:compile") as compiles:
    sg.load("graph.json").simple_bind().forward()
print(len(compiles.buffer) > 0)
"""
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    runs = [run_python("-c", program, cwd=tmp_path, env=env).stdout for _ in range(2)]
    assert runs == ["True\n", "False\n"]
    (source,) = (path.read_text() for path in (tmp_path / "cache").rglob("*generated*.py"))
    assert "tanh(" in source
    assert "SystemExit" not in source
    assert "1234" not in source
