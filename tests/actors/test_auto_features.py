"""`Auto`'s derived features, against pandas."""

import numpy as np
import pandas as pd
import pytest

from stampflow.accumulators.exchange import Exchange
from stampflow.actors.auto.features import statistics
from stampflow.actors.auto.features.formulas import Evaluator, Formula
from stampflow.objectives.base import Derivatives
from support import run_ranks

KEY = Formula("key", (Formula.column(0), Formula.column(1)))
COUNT, MEAN = Formula("count", (KEY,)), Formula("mean", (KEY,))


def compute(formula, *columns):
    return Evaluator.on_arrays(np.array(columns, float), None).compute(formula)


def test_calendar_parts_are_those_of_pandas():
    seconds = np.random.default_rng(0).integers(-9 * 10**9, 9 * 10**9, 50_000)
    times = pd.to_datetime(seconds, unit="s")
    wanted = {
        "hour": times.hour + times.minute / 60 + times.second / 3600,
        "weekday": times.day_of_week,
        "day": times.day - 1,
        "month": times.month - 1,
        # A date has one number in every year.
        "yearday": times.day_of_year - 1 + ((times.month > 2) & ~times.is_leap_year),
    }
    for part, values in wanted.items():
        found = compute(Formula(part, (Formula.column(0),)), [*seconds, np.nan])
        np.testing.assert_allclose(found, [*values, np.nan], atol=1e-9)


def test_keys_seldom_collide_and_take_any_value():
    first, second = np.divmod(np.arange(90_000), 300)
    assert len(np.unique(compute(KEY, first, second / 100))) > 0.995 * 90_000
    odd = compute(KEY, [np.nan, np.inf, -1e300, 0, -3], [1] * 5)
    assert len(set(odd[:3])) == 1
    assert len(set(odd)) == 3


def fit_tables(keys, folds, gradients, n_ranks):
    def run(group):
        rows = np.array_split(np.arange(len(keys)), n_ranks)[group.rank]
        slopes = Derivatives(gradients[None, rows], np.ones((1, len(rows))), np.ones((1, 2)))
        exchange = Exchange(group, 0)
        found = statistics.fit_statistics([COUNT, MEAN], keys[rows], folds[rows], slopes, exchange)
        return statistics.Statistics(dict(found))

    return run_ranks(n_ranks, run)[-1]


@pytest.mark.parametrize("n_ranks", [1, 3])
def test_a_training_row_gets_the_statistics_of_the_other_folds(n_ranks):
    rng = np.random.default_rng(0)
    keys, gradients = rng.zipf(1.5, 600).clip(0, 99) * 1.0, rng.uniform(-1, 1, 600)
    folds = rng.integers(0, statistics.N_FOLDS, 600).astype(np.uint8)
    tables = fit_tables(keys, folds, gradients, n_ranks)
    is_like = keys[:, None] == keys
    for seen, own_folds in [(is_like, None), (is_like & (folds[:, None] != folds), folds)]:
        wanted = -(seen @ gradients) / (seen.sum(axis=1) + statistics.PRIOR_ROWS)
        np.testing.assert_allclose(tables.look_up(MEAN, keys, own_folds), wanted, atol=1e-5)
    assert np.array_equal(tables.look_up(COUNT, keys, folds), is_like.sum(axis=1) - 1)
    assert tables.look_up(MEAN, np.array([100.0, 0.0])).tolist() == [0, 0]
    gradients[7] *= -1
    changed = fit_tables(keys, folds, gradients, n_ranks)
    assert changed.look_up(MEAN, keys, folds)[7] == tables.look_up(MEAN, keys, folds)[7]


def test_only_the_most_frequent_keys_are_kept(monkeypatch):
    monkeypatch.setattr(statistics, "_MOST_KEYS", 2)
    keys = np.array([5.0, 1, 9, 9, 5, 5, 3])
    tables = fit_tables(keys, np.zeros(7, np.uint8), np.ones(7), 2)
    assert tables.look_up(COUNT, keys).tolist() == [3, 0, 2, 2, 3, 3, 0]
