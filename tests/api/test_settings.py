"""One field is all that a new setting takes."""

import dataclasses
import json
import pickle
import re

import numpy as np
import pytest

import stampflow as sf
from stampflow.cli.flags import MODEL_FLAGS, READING_FLAGS, choose_settings, parse_flags
from stampflow.objectives.registry import list_objectives
from support import run_python

#: Adds a field to the source of one module as it is imported, and then uses that field.
WITH_A_NEW_FIELD = """
import importlib.machinery, sys

class Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        field = '    patience: int = setting(3, integer(1), "How long to wait.")\\n'
        return compile(self.get_source(name).replace(ANCHOR, field + ANCHOR), self.path, "exec")

class Finder:
    def find_spec(self, name, path, target=None):
        if name == MODULE:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            spec.loader = Loader(name, spec.origin)
            return spec

MODULE, ANCHOR, MODEL, ESTIMATOR = sys.argv[1:]
sys.meta_path.insert(0, Finder())

import pytest, sklearn.base, stampflow as sf, stampflow.sklearn
from stampflow.cli.app import app

train = f"train t.csv --label y --out m --quiet --model {MODEL}"
for flags, wanted in ("", 3), ("--patience 4", 4), ("--config job.toml", 5):
    app(f"{train} {flags}".split(), standalone_mode=False)
    assert sf.load("m").settings.patience == wanted
assert "patience: How long to wait." in type(sf.load("m").settings).__doc__
with pytest.raises(sf.SettingError, match="patience must be a whole number of 1 or more"):
    app(f"{train} --patience 0".split(), standalone_mode=False)

estimator = sklearn.base.clone(getattr(stampflow.sklearn, ESTIMATOR)(patience=6))
assert repr(estimator) == f"{ESTIMATOR}(patience=6)"
assert estimator.fit([[i] for i in range(20)], [0, 1] * 10).model_.settings.patience == 6
"""


@pytest.mark.parametrize("cls", [sf.BoostedTrees, sf.MLP, sf.TabularNet, sf.Network, sf.Files])
def test_every_keyword_is_documented_and_is_a_flag(cls):
    names = {field.name for field in dataclasses.fields(cls)}
    assert names == set(re.findall(r"(?m)^    (\w+): ", cls.__doc__))
    only_in_python = "fn loss weights raw max_length shared frozen groups path"
    assert names - MODEL_FLAGS.keys() - READING_FLAGS.keys() <= set(only_in_python.split())


def test_the_objectives_that_the_help_names_exist():
    text = re.search(r"(?s)objective: A loss, such as (.*?);", sf.MLP.__doc__)[1]
    names = set(re.findall(r"\w+", text)) - {"or", "for", "trees"}
    assert len(names) >= 10
    assert names <= set(list_objectives())


def test_a_flag_is_parsed_by_the_type_of_its_field():
    typed = {
        "hidden": ["8,4", "2"],
        "quantiles": ["0.1,0.9"],
        "monotone": ["a=b=1", "c=-1"],
        "class_weight": ["balanced"],
        "interactions": ['a,"b,c"', "d"],
        "names": ['a,"b,c"'],
        "missing": ["a,b"],
    }
    assert parse_flags(typed) == {
        "hidden": [8, 4, 2],
        "quantiles": [0.1, 0.9],
        "monotone": {"a=b": 1, "c": -1},
        "class_weight": "balanced",
        "interactions": [["a", "b,c"], ["d"]],
        "names": ["a", "b,c"],
        "missing": ["a,b"],
    }


def test_flags_make_an_optimizer():
    flags = {"optimizer": "SGD", "momentum": 0.9, "decay": "step", "decay_epochs": 2}
    wanted = sf.nets.SGD(sf.nets.StepDecay(0.01, every_epochs=2), momentum=0.9)
    assert choose_settings("mlp", flags, None) == sf.MLP(optimizer=wanted)
    assert choose_settings("mlp", {}, None) == sf.MLP()
    assert choose_settings("tabular_net", {"members": 4}, None) == sf.TabularNet(members=4)


def test_settings_hold_plain_values_and_can_be_hashed_and_pickled():
    settings = sf.BoostedTrees(
        objective="quantile", quantiles=np.array([0.1, 0.9]), monotone={np.int64(2): np.int8(1)}
    )
    assert json.dumps([settings.quantiles, settings.monotone]) == '[[0.1, 0.9], {"2": 1}]'
    assert pickle.loads(pickle.dumps(settings)) in {settings}
    with pytest.raises(sf.SettingError, match="rounds must be a whole number"):
        sf.BoostedTrees(rounds=None)


@pytest.mark.parametrize(
    "arguments",
    [
        ("stampflow.trees.settings", "    rounds: int", "trees", "BoostedTreesClassifier"),
        ("stampflow.nets.settings", "    epochs: int", "mlp", "MLPRegressor"),
    ],
)
def test_a_new_field_is_checked_and_is_a_flag_a_key_and_a_parameter(tmp_path, arguments):
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{i % 7},{i % 2}\n" for i in range(20)))
    (tmp_path / "job.toml").write_text("patience = 5")
    run_python("-c", WITH_A_NEW_FIELD, *arguments, cwd=tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sf.BoostedTrees(n_estimators=5), "no keyword 'n_estimators'; ours is rounds"),
        (lambda: sf.BoostedTrees(max_dept=5), "did you mean 'max_depth'"),
        (lambda: sf.MLP(random_state=5), "ours is seed"),
        (lambda: sf.train([], "y", eval_set=[]), "train has no keyword 'eval_set'; ours is valid"),
        (lambda: sf.train([], "y", eta=0.3), "ours is learning_rate, where it applies"),
        (lambda: sf.cross_validate([], "y", nfold=3), "ours is folds"),
    ],
)
def test_another_librarys_keyword_is_answered_with_ours(call, message):
    with pytest.raises(sf.SettingError, match=message):
        call()
