"""A network that starts from another model's weights."""

import numpy as np
import pandas as pd
import pytest

import stampflow as sf
from stampflow import graph, nets
from support import fit


def make_frame(seed, shares, shift):
    rng = np.random.default_rng(seed)
    city = rng.choice(list(shares), 300, p=list(shares.values()))
    x = np.where(rng.random(300) < 0.1 * seed, np.nan, rng.normal(shift, 1 + shift, 300))
    return pd.DataFrame({"x": x, "city": city, "y": np.nan_to_num(x) + 3 * (city == "a")})


FIRST = make_frame(0, {"a": 0.6, "b": 0.3, "c": 0.1}, 0)
LATER = make_frame(1, {"c": 0.5, "new": 0.3, "a": 0.15, "b": 0.05}, 4)


def embedded(inputs):
    return nets.dense(inputs.joined(2), 1)


def one_hot(inputs):
    return nets.dense(graph.one_hot(inputs["city"], 5), 1)


@pytest.mark.filterwarnings("ignore:categories not seen")
def test_on_another_table_it_starts_as_that_model_predicts(tmp_path):
    fit(FIRST, "y", sf.Network(embedded, epochs=2)).save(tmp_path / "model")
    first = sf.load(tmp_path / "model")
    start = fit(LATER, "y", sf.Network(embedded, epochs=0, weights={**first.weights}))
    assert start.predict(LATER).tolist() == first.predict(LATER).tolist()


def test_weights_that_cannot_be_matched_are_refused_unless_copied():
    weights = fit(FIRST, "y", sf.Network(one_hot, epochs=0)).weights
    network = sf.Network(one_hot, epochs=0, weights=weights)
    with pytest.raises(sf.SettingError, match="categories of 'city' have other ids"):
        fit(LATER, "y", network)
    with pytest.raises(sf.SettingError, match="read the numbers 'x' where this table has the cat"):
        fit(FIRST[["city", "x", "y"]], "y", network)
    copies = {name: array.copy() for name, array in weights.items()}
    model = fit(LATER, "y", sf.Network(one_hot, epochs=0, weights=copies))
    np.testing.assert_equal(model.weights, weights)
