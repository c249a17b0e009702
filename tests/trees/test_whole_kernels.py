"""The kernels that grow a whole tree or boost whole rounds give the trees of single steps."""

import numpy as np
import pytest

import stampflow as sf
from stampflow.trees.backends.cpu import partition, whole_rounds, whole_tree
from stampflow.trees.boosting_loop import BoostingLoop
from support import fit

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20_000, 10))
SIGNAL = X[:, 0] * X[:, 1] + X[:, 2]
X[RNG.random(X.shape) < 0.02] = np.nan
CLASSES = np.digitize(SIGNAL, [-1, 0, 1]).astype(str)


@pytest.fixture
def single_rounds(monkeypatch):
    """The rounds that the loop has taken by itself."""
    taken, boost = [], BoostingLoop.boost
    monkeypatch.setattr(BoostingLoop, "boost", lambda *a: taken.append(a[1]) or boost(*a))
    return taken


def fit_by_steps(*arguments, **keywords):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(whole_tree, "_MOST_DEPTH", 0)
        return fit(*arguments, **keywords)


def test_threads_in_one_kernel_grow_the_trees_of_single_steps():
    settings = sf.BoostedTrees(rounds=30, colsample=0.5, subsample=0.8, min_leaf_rows=5)
    fingerprints = {fit(X, SIGNAL, settings, threads=n).fingerprint for n in (1, 2, 5)}
    assert fingerprints == {fit_by_steps(X, SIGNAL, settings).fingerprint}


@pytest.mark.parametrize("n_rows", [6000, 20_000])
@pytest.mark.parametrize(
    ("y", "changes", "keywords"),
    [
        (SIGNAL, {"l1": 0.5, "min_leaf_rows": 5, "random_cuts": 20}, {}),
        (SIGNAL > 0, {"max_depth": 1}, {"weight": 1 + RNG.random(len(X))}),
        (CLASSES, {"min_split_gain": 3.0}, {}),
        (2 + np.tanh(SIGNAL), {"objective": "poisson"}, {}),
    ],
)
def test_whole_rounds_give_the_trees_of_single_steps(n_rows, y, changes, keywords, single_rounds):
    data = X[:n_rows], y[:n_rows], sf.BoostedTrees(rounds=12, **changes)
    keywords = {name: values[:n_rows] for name, values in keywords.items()}
    models = [fit(*data, threads=n, **keywords) for n in (1, 2, 5)]
    assert single_rounds == [0, 0, 0]
    wanted = fit_by_steps(*data, **keywords)
    for model in models:
        assert (model.fingerprint, model.metrics) == (wanted.fingerprint, wanted.metrics)


def test_whole_rounds_stop_early_where_single_steps_do(single_rounds):
    settings = sf.BoostedTrees(rounds=200, learning_rate=0.8, early_stopping=3)
    data, valid = (X[:2000], CLASSES[:2000], settings), (X[2000:3000], CLASSES[2000:3000])
    model = fit(*data, valid=valid)
    assert single_rounds == [0]
    wanted = fit_by_steps(*data, valid=valid)
    assert wanted.best_round < 100
    assert (model.fingerprint, model.history) == (wanted.fingerprint, wanted.history)


def test_a_round_that_cannot_be_packed_is_left_to_the_loop(single_rounds, monkeypatch):
    monkeypatch.setattr(whole_rounds, "_PAUSE_ROUNDS", 4)
    y = SIGNAL[:3000] + 3000 * (X[:3000, 3] > 2)  # Until that is fitted, the rest are a crowd.
    data = X[:3000], y, sf.BoostedTrees(rounds=40, learning_rate=0.3)
    model = fit(*data)
    assert 3 < len(single_rounds) < 35
    assert model.fingerprint == fit_by_steps(*data).fingerprint


def test_whole_rounds_diverge_in_the_round_that_single_steps_do(single_rounds):
    settings = sf.BoostedTrees(learning_rate=1e90, l2=0.0, min_child_weight=0.0)
    for train, taken in (fit, [0]), (fit_by_steps, [0, 0, 1]):
        with pytest.raises(sf.TrainingError, match="diverged in round 2"):
            train(X[:3000], SIGNAL[:3000] > 0, settings)
        assert single_rounds == taken


def test_many_threads_continue_a_model_with_class_weights_as_single_steps_do(
    single_rounds, monkeypatch
):
    monkeypatch.setattr(whole_tree, "_CELLS_PER_THREAD", 1)
    monkeypatch.setattr(partition, "_LEAST_ROWS_PER_THREAD", 100)
    data = X[:3001], CLASSES[:3001], sf.BoostedTrees(rounds=4, class_weight="balanced")
    first = fit(*data)
    models = [fit(*data, init_model=first, threads=n) for n in (3, 64)]
    assert single_rounds == [0, 4, 4]
    assert {m.fingerprint for m in models} == {fit_by_steps(*data, init_model=first).fingerprint}
