"""A checkpoint notices when the code of a custom op has changed."""

import sys
import types

import numpy as np
import pytest

import stampflow as sf
from stampflow.graph.ir import op
from support import fit, run_python

X = np.random.default_rng(0).normal(size=(64, 2))
PROGRAM = """
import functools
import numpy as np
import stampflow as sf
import stampflow.graph as sg

SLOPE, TABLE, OPTIONS, NAMES = 0.5, np.array([1.0]), {"shift": 0.0}, {"a", "b", "c"}
n_calls = 0

@functools.cache
def find_slope(factor=1):
    return SLOPE * factor

def make_scaler(scale):
    return lambda x: scale * x

scaler = make_scaler(1.0)

@sg.register_op("changing.inner")
class Inner(sg.Op):
    def shape(self, x):
        return x

    def kernel(self, x):
        return x * len(NAMES) / 3

    def gradient(self, g, y, x):
        return g

class Base(sg.Op):
    def shape(self, x):
        return x

    def gradient(self, g, y, x):
        return sg.create("changing.inner", g) * 0.5

@sg.register_op("changing")
class Changing(Base):
    power: int = 1

    def kernel(self, x):
        'Halve.'
        global n_calls
        n_calls += 1
        return np.positive(scaler(x) ** self.power * find_slope() * TABLE[0]) + OPTIONS["shift"]

def make_settings(family, steps):
    if family == "trees":
        loss = lambda y, s: (sg.apply(Changing(), s) - y) ** 2
        return sf.BoostedTrees(objective=loss, rounds=steps)
    return sf.Network(lambda i: sg.apply(Changing(), sg.dense(i.numbers, 1)), epochs=steps)
"""
CHANGES = {
    "kernel": ("np.positive", "np.negative"),
    "inherited gradient": ("g) * 0.5", "g) * 0.6"),
    "default": ("int = 1", "int = 3"),
    "constant": ("= 0.5,", "= 0.25,"),
    "array": ("[1.0]", "[2.0]"),
    "dict": ("0.0}", "1.0}"),
    "cached helper": ("factor=1", "factor=2"),
    "closure": ("make_scaler(1.0)", "make_scaler(2.0)"),
    "op of its gradient": ("/ 3", "/ 4"),
}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(op, "_REGISTRY", dict(op._REGISTRY))

    def train(program, family, steps, folder=tmp_path):
        monkeypatch.setitem(sys.modules, "users_ops", module := types.ModuleType("users_ops"))
        exec(program, vars(module))
        return fit(X, X.sum(axis=1), module.make_settings(family, steps), checkpoint_dir=folder)

    return train


@pytest.mark.parametrize("family", ["network", "trees"])
def test_changed_code_is_refused_and_changed_comments_are_not(family, train):
    train(PROGRAM, family, 1)
    for old, new in CHANGES.values():
        assert PROGRAM.count(old) == 1
        with pytest.raises(sf.SettingError, match="the code of op 'changing' has changed"):
            train(PROGRAM.replace(old, new), family, 2)
    reworded = "# A comment.\n" + PROGRAM.replace("Halve.", "Take half.")
    assert train(reworded, family, 2).fingerprint == train(PROGRAM, family, 2, None).fingerprint


def test_a_checkpoint_that_has_no_hash_of_the_code_resumes(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("stampflow.nets.planning.strategy.hash_custom_ops", lambda _: {})
        train(PROGRAM, "network", 1)
    resumed, wanted = train(PROGRAM, "network", 2), train(PROGRAM, "network", 2, None)
    assert resumed.fingerprint == wanted.fingerprint


@pytest.mark.slow
def test_the_hash_is_the_same_in_another_process():
    show = """
from stampflow.graph.ir.code_hash import hash_custom_ops
print(hash_custom_ops(sg.apply(Changing(), sg.variable("x")).heads))
"""
    runs = [run_python("-c", PROGRAM + show, env={"PYTHONHASHSEED": seed}) for seed in "12"]
    assert "hash" in runs[0].stdout
    assert runs[0].stdout == runs[1].stdout
