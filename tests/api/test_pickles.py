"""Pickles of version 0.1.0 open whole, and new ones name only public paths."""

import dataclasses
import importlib
import io
import pickle
from pathlib import Path

import pytest

import stampflow as sf
from pickled import X, make_objects
from support import run_python

SAVED = Path(__file__).parents[1] / "saved" / "pickles-v1.pickle"
OLD = pickle.loads(SAVED.read_bytes())
PUBLIC = (
    "stampflow",
    *(f"stampflow.{name}" for name in ("accumulators", "graph", "nets", "sklearn")),
)


@pytest.fixture(scope="module")
def objects():
    return make_objects()


def describe(value):
    """Return all that can be told of an object, in a form that can be compared."""
    if isinstance(value, sf.Model):  # Version 0.1.0 recorded no best round.
        return value.inspect() | {"best_round": None}, value.predict_raw(X).tolist()
    if isinstance(value, sf.CrossValidation):
        return list(map(describe, value.models))
    if hasattr(value, "get_params"):
        fitted = hasattr(value, "model_") and (describe(value.model_), value.predict(X).tolist())
        return type(value), value.get_params(), fitted
    if isinstance(value, sf.BoostedTrees):  # A depth that was not given follows `max_leaves`.
        return value, dataclasses.replace(value, max_leaves=4).max_depth
    if isinstance(value, Exception):
        return type(value), value.args, vars(value)
    return value.to_json() if isinstance(value, sf.graph.Symbol) else value


@pytest.mark.parametrize("name", OLD)
def test_an_old_pickle_opens_whole(objects, name):
    assert describe(pickle.loads(OLD[name])) == describe(objects[name])


@pytest.mark.slow
def test_old_pickles_open_before_stampflow_is_imported():
    run_python(
        "-c",
        f"import pickle; old = pickle.load(open({str(SAVED)!r}, 'rb'))\n"
        "assert len([pickle.loads(data) for data in reversed(old.values())]) > 15",
    )


@pytest.mark.parametrize("name", OLD)
def test_a_new_pickle_names_only_public_paths(objects, name):
    class Checker(pickle.Unpickler):
        def find_class(self, module, qualified):
            if module.startswith("stampflow"):
                assert module in PUBLIC
                assert qualified.partition(".")[0] in importlib.import_module(module).__all__
            return super().find_class(module, qualified)

    copy = Checker(io.BytesIO(pickle.dumps(objects[name]))).load()
    assert describe(copy) == describe(objects[name])


def test_a_function_that_settings_may_hold_is_named_by_its_public_path():
    assert pickle.loads(b"cstampflow.graph.ops.functions\nrelu\n.") is sf.graph.relu
    for package in sf.graph, sf.nets, sf.accumulators:
        for name in package.__all__:
            named = pickle.dumps(getattr(package, name), 0).decode().split()
            assert named[:2] == [f"c{package.__name__}", name]
