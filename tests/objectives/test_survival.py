"""Cox and AFT, against XGBoost, SciPy and finite differences."""

import pickle

import numpy as np
import pytest
import scipy.stats
import xgboost

import stampflow as sf
from simulation import lose_a_worker
from stampflow.objectives.survival import _fill_aft_terms
from support import fit


def make_patients(n_rows, seed):
    """Return features, times with ties, and whether each ended in an event."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, 5)).astype(np.float32)
    times = np.exp(3 + x[:, 0] - 0.5 * x[:, 1] * x[:, 2] + 0.8 * rng.normal(size=n_rows))
    ends = rng.exponential(80, n_rows)
    return x, np.ceil(np.minimum(times, ends)), times < ends


X, TIMES, EVENTS = make_patients(4000, 0)
LATER = make_patients(3000, 1)


def to_matrix(x, times, events):
    bounds = {"label_lower_bound": times, "label_upper_bound": np.where(events, times, np.inf)}
    return xgboost.DMatrix(x, np.where(events, times, -times), **bounds)


@pytest.mark.parametrize(
    "keywords",
    [{"objective": "cox"}]
    + [
        {"objective": "aft", "aft_distribution": name} for name in ("normal", "logistic", "extreme")
    ],
    ids=["cox", "normal", "logistic", "extreme"],
)
def test_held_out_loss_is_as_good_as_xgboosts_and_measured_alike(keywords, tmp_path):
    settings = sf.BoostedTrees(rounds=60, max_depth=4, **keywords)
    valid, name = (LATER[0], np.stack(LATER[1:], axis=1)), keywords["objective"]
    model = fit(X, np.stack([TIMES, EVENTS], axis=1), settings, valid=valid)
    parameters = {"objective": f"survival:{name}", "eta": 0.1, "max_depth": 4, "nthread": 1}
    if name == "aft":
        parameters["aft_loss_distribution"] = keywords["aft_distribution"]
    peer, later = xgboost.train(parameters, to_matrix(X, TIMES, EVENTS), 60), to_matrix(*LATER)
    loss = model.metrics[f"{name}_nloglik"]
    assert loss < 1.02 * float(peer.eval(later).split(":")[-1])
    model.export(tmp_path / "model.json", "xgboost")
    exported = xgboost.Booster(model_file=tmp_path / "model.json")
    np.testing.assert_allclose(exported.predict(later), model.predict(LATER[0]), rtol=1e-4)
    # For Cox, XGBoost's metric takes a row out of the risk set of the rows that it is tied with.
    assert loss == pytest.approx(float(exported.eval(later).split(":")[-1]), rel=1e-2)
    assert pickle.loads(pickle.dumps(model)).evaluate(*valid) == model.metrics


@pytest.mark.parametrize("objective", ["cox", "aft"])
def test_each_way_to_write_the_labels_gives_one_model_on_any_workers(objective):
    settings, weight = sf.BoostedTrees(rounds=5, objective=objective), 1 + X[:, 4] ** 2
    model = fit(X, np.stack([TIMES, EVENTS], axis=1), settings, weight=weight)
    bounds = np.stack([TIMES, np.where(EVENTS, TIMES, np.inf)], axis=1)
    shared = fit(X, bounds, settings, weight=weight, workers=3)
    assert (shared.fingerprint, shared.metrics) == (model.fingerprint, model.metrics)
    signed = lose_a_worker(X, np.where(EVENTS, TIMES, -TIMES), 2, settings=settings, weight=weight)
    assert (signed.recoveries, signed.fingerprint) == (1, model.fingerprint)
    with pytest.raises(sf.DataError, match=r"no upper bound below it; a row has \[9.0, 2.0\]"):
        fit(X[:2], np.array([[1, 2], [9, 2]]), settings)


@pytest.mark.parametrize("objective", ["cox", "aft"])
def test_the_concordance_and_the_partial_likelihood_are_those_of_all_pairs(objective):
    x, t, events, w = X[:500], TIMES[:500], EVENTS[:500], 1.0 + X[:500, 4] ** 2
    settings = sf.BoostedTrees(rounds=2, max_depth=2, objective=objective)
    model = fit(x, np.stack([t, events], axis=1), settings, weight=w, workers=2)
    s = model.predict_raw(x)
    is_before = events[:, None] & ((t[:, None] < t) | ((t[:, None] == t) & ~events))
    pairs = is_before * np.outer(w.astype(float), w)
    right = (1 + np.sign(s[:, None] - s) * (1 if objective == "cox" else -1)) / 2
    assert model.metrics["concordance"] == pytest.approx((pairs * right).sum() / pairs.sum())
    if objective == "cox":
        losses = np.log((t[:, None] <= t) @ (w * np.exp(s))) - s
        assert model.metrics["cox_nloglik"] == pytest.approx(np.average(losses, weights=w * events))


@pytest.mark.parametrize("kind", range(3))
def test_aft_has_the_likelihood_of_scipy_and_its_derivatives(kind):
    law = [scipy.stats.norm, scipy.stats.logistic, scipy.stats.gumbel_l][kind]
    bounds = np.repeat([[0.5, 0.5, -np.inf, 0.5], [0.5, np.inf, 0.5, 1.5]], 25, axis=1)
    scores, scale = np.tile(np.linspace(-2, 6, 25), 4), 0.8

    def find_terms(at):
        terms = np.empty((3, 100))
        _fill_aft_terms(0, np.zeros(1, int), kind, scale, bounds, at, terms)
        return terms

    low, high = (bounds - scores) / scale
    chances = np.where(low > 0, law.sf(low) - law.sf(high), law.cdf(high) - law.cdf(low))
    chances[:25] = law.pdf(low[:25]) / scale / np.exp(0.5)
    np.testing.assert_allclose(find_terms(scores)[0], -np.log(chances), rtol=1e-8, atol=1e-11)
    slopes = (find_terms(scores + 1e-5) - find_terms(scores - 1e-5)) / 2e-5
    np.testing.assert_allclose(find_terms(scores)[1:], slopes[:2], rtol=1e-4, atol=1e-5)
