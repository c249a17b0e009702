"""`TabularNet`, and the rows that it and an `MLP` hold out."""

import pickle
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest

import stampflow as sf
import stampflow.graph as sg
from simulation import Schedule, SimulatedCluster
from stampflow.nets.calendar_parts import split_time
from stampflow.nets.planning.holdout import Holdout
from stampflow.nets.tabular import find_edges
from support import fit, for_label, make_table

pytestmark = pytest.mark.filterwarnings("ignore:.* workers idle", "ignore:.*not seen in training")

SMALL = sf.TabularNet(members=4, hidden=(8,), epochs=3, batch_size=64, micro_batches=2, dropout=0.1)


def make_mixed(n_rows, seed=0):
    """Return a weighted table with numbers, few and many categories, and times, all with gaps."""
    rng = np.random.default_rng(seed)
    seconds = rng.integers(-(10**9), 2 * 10**9, n_rows)
    table = for_label(make_table(n_rows, seed), "grade", weighted=True)
    table = table.append_column("shop", [[f"s{k}" for k in rng.zipf(1.2, n_rows) % 99]])
    return table.append_column("at", pa.array(seconds, pa.timestamp("s"), mask=seconds % 9 == 0))


MIXED = make_mixed(384)


@pytest.fixture(scope="module")
def alone():
    return fit(MIXED, "grade", SMALL, weight="w", threads=1)


@pytest.mark.parametrize(("workers", "stages"), [(2, 1), (5, 2)])
def test_one_fingerprint_on_any_workers(alone, workers, stages):
    settings = replace(SMALL, stages=stages)
    model = fit(MIXED, "grade", settings, weight="w", workers=workers, link="shared_memory")
    assert (model.fingerprint, model.metrics) == (alone.fingerprint, alone.metrics)
    assert alone.evaluate(MIXED) == alone.metrics


def test_one_fingerprint_through_a_lost_worker_and_a_checkpoint(alone, tmp_path):
    cluster = SimulatedCluster(2, Schedule(0, {}, 0), waits=(0,))

    def strike(step, _losses):
        if step == 6:
            cluster._workers.pool._ranks[1].is_dead = True
        if step == 12:
            raise KeyboardInterrupt

    keywords = {"weight": "w", "checkpoint_dir": tmp_path / "run", "log": tmp_path / "log"}
    with pytest.raises(KeyboardInterrupt):
        sf.train(MIXED, "grade", SMALL, cluster=cluster, callbacks=strike, quiet=True, **keywords)
    assert fit(MIXED, "grade", SMALL, **keywords).fingerprint == alone.fingerprint
    assert {"recovered", "resumed"} <= set(pd.read_json(tmp_path / "log", lines=True)["event"])


def test_it_is_saved_and_exported_whole(alone, tmp_path):
    later = make_mixed(50, 1)
    later = later.set_column(1, "b", pa.array([None, 1e30, *later["b"].to_pylist()[2:]]))
    wanted = alone.predict_proba(later)
    alone.save(tmp_path / "model")
    for again in sf.load(tmp_path / "model"), pickle.loads(pickle.dumps(alone)):
        assert again.settings == SMALL
        assert np.array_equal(again.predict_proba(later[3:6]), wanted[3:6])

    alone.export(tmp_path / "model.onnx")
    feed = {name: later[name].fill_null("").to_numpy() for name in ("city", "shop")}
    later = later.set_column(later.column_names.index("at"), "at", later["at"].cast("int64"))
    for name in set(alone.features) - feed.keys():
        feed[name] = np.array(later[name].to_pylist(), float)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["predict_proba"], feed)
    assert exported == pytest.approx(wanted, abs=1e-4)


def test_calendar_parts_are_those_of_pandas():
    seconds = np.random.default_rng(0).integers(-9 * 10**9, 9 * 10**9, 20_000)
    parts = sg.group(*(part for part, _ in split_time(sg.constant(seconds, dtype="float64"))))
    hour, weekday, of_month, of_year = parts.bind({}).forward()
    times = pd.to_datetime(seconds, unit="s")
    march = pd.to_datetime({"year": times.year - (times.month < 3), "month": 3, "day": 1})
    wanted = times.hour, times.day_of_week, times.day - 1, (times - pd.DatetimeIndex(march)).days
    assert np.array_equal([hour // 1, weekday, of_month, of_year], wanted)


def test_a_common_value_leaves_the_bins_to_the_others():
    edges = find_edges(np.r_[np.zeros(10_000), np.arange(1, 311)])
    assert (edges[0], edges[-1], len(edges)) == (0, 310, 32)
    assert set(np.diff(edges)) <= {9, 10, 11}


def test_the_estimate_from_two_members_is_the_loss_of_all():
    holdout, rng, n = Holdout(8), np.random.default_rng(0), 8000
    members = rng.normal(size=n) + 2 * rng.normal(size=(8, 1, n))
    is_held, is_watched = holdout.mark(rng.permutation(n), n)
    assert is_watched.all()
    assert (is_held.sum(0) == n / 4).all()
    # A member that has learned from a row fits it, and so must not count.
    scores = np.concatenate([members[:1] * 0, members * is_held.T[:, None]])
    estimate = holdout.estimate_loss(scores, is_held, lambda x: np.mean(x**2))
    assert estimate == pytest.approx(np.mean(members.mean(0) ** 2), 0.06)


@pytest.mark.parametrize(
    "settings", [sf.MLP(), pytest.param(sf.TabularNet(), marks=pytest.mark.slow)]
)
def test_ids_and_a_random_label_teach_it_nothing(settings):
    rng = np.random.default_rng(0)
    ids, y = rng.integers(0, 600, 8000).astype(str), rng.integers(0, 2, 8000)
    table = pa.table({"id": np.char.add("u", ids), "x": rng.normal(size=8000), "y": y})
    losses = fit(table[:3000], "y", settings, valid=table[3000:]).metrics
    assert losses["log_loss"] < 1.02 * np.log(2)
    if isinstance(settings, sf.MLP):
        losses = fit(table[:3000], "y", sf.MLP(holdout=0), valid=table[3000:]).metrics
        assert losses["log_loss"] > 1.1 * np.log(2)


def test_an_mlp_holds_the_same_rows_out_on_any_workers():
    settings = sf.MLP(hidden=(8,), epochs=3, micro_batches=2)
    wanted = fit(MIXED, "grade", replace(settings, holdout=0.1))
    assert fit(MIXED, "grade", replace(settings, holdout=0)).fingerprint != wanted.fingerprint
    model = fit(MIXED, "grade", replace(settings, stages=2), workers=5)
    assert (model.fingerprint, model.metrics) == (wanted.fingerprint, wanted.metrics)


@pytest.mark.slow
def test_it_learns_the_calendar_and_a_threshold_beside_an_outlier():
    rng = np.random.default_rng(0)
    times = pd.to_datetime(rng.integers(1.5e9, 1.7e9, 4000), unit="s")
    x = np.r_[1e12, rng.normal(size=3999)]
    y = 3.0 * (times.day_of_week > 4) * (times.hour > 11) + (x > 0.3) + rng.normal(0, 0.3, 4000)
    table = pd.DataFrame({"at": times, "x": x, "y": y})
    model = fit(table[:3000], "y", sf.TabularNet(epochs=10), valid=table[3000:])
    assert model.metrics["rmse"] < 0.38


@pytest.mark.slow
@pytest.mark.parametrize(
    "columns",
    [
        {"x": [True, False, True]},
        {"x": ["p", "q", "r"]},
        {"x": [1.0, 2.0, 3.0], "gap": pa.array([None, None, 1.0])},
        {"x": pa.array([[1, 2], [3, 4], [5, 7]], pa.list_(pa.float32(), 2))},
    ],
)
def test_three_rows_of_one_kind_of_column(columns):
    table = pa.table(columns)
    model = fit(table, [1.0, 2.0, 4.0], sf.TabularNet(members=3, hidden=(), epochs=1))
    assert model.predict(table) == pytest.approx([7 / 3] * 3, abs=0.5)


def test_init_model_goes_on_with_the_first_table_s_bins(alone):
    later, loaded = make_mixed(384, seed=1), pickle.loads(pickle.dumps(alone))
    kept = fit(later, "grade", replace(SMALL, epochs=0), init_model=loaded)
    np.testing.assert_array_equal(kept.predict_raw(MIXED), alone.predict_raw(MIXED))
    one, two = (fit(later, "grade", None, init_model=loaded, workers=n) for n in (1, 2))
    assert one.fingerprint == two.fingerprint
    assert one.metrics["log_loss"] < kept.metrics["log_loss"]
    with pytest.raises(sf.SettingError, match="init_model has members=4"):
        fit(later, "grade", replace(SMALL, members=5), init_model=alone)
