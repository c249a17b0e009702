"""What a network makes of a table, of its settings and of a user's function."""

import math
import pickle
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

import stampflow as sf
import stampflow.graph as sg
from stampflow import nets
from stampflow.cluster.datasets import DatasetHandle
from stampflow.cluster.loading import TrainingData
from stampflow.core.archive import read_archive, write_archive
from stampflow.tables.table_spec import TableSpec
from support import BUSY_MLP, REPOSITORY, fit, for_label, make_table, write

TABLE = for_label(make_table(300), "grade")


def show(table, pick, later=None, **keywords):
    """Return the value that `pick(inputs)` has for each row, by an untrained network."""
    settings = sf.Network(
        lambda inputs: pick(inputs) + nets.parameter("w", (1,), nets.Constant()),
        lambda s, y: s * sg.expand_dims(y, 1),
        epochs=0,
    )
    model = fit(table, np.arange(len(table)), settings, **keywords)
    return model.predict(table if later is None else later)


def test_numbers_are_standardised_before_float32_can_merge_them():
    table = pa.table({"id": [2**40, 2**40 + 1, 2**40 + 2, None], "same": [7.0] * 4})
    np.testing.assert_allclose(show(table, lambda i: i["id"]), np.array([-1, 0, 1, 0]) * 1.5**0.5)
    assert show(table, lambda i: sg.gather(i.numbers, 2, 1)).tolist() == [0, 0, 0, 1]
    later = pa.table({"id": [0, 0], "same": [9.0, 1e99]})
    assert show(table, lambda i: i["same"], later).tolist() == [2, 1e6]


def test_a_missing_or_new_category_has_the_id_0():
    table, later = (
        pa.table({"kind": ["b", "a", "b", None]}),
        pa.table({"kind": ["a", "b", None, "c"]}),
    )
    with pytest.warns(sf.StampflowWarning, match="1 in 'kind'"):
        assert show(table, lambda i: sg.cast(i["kind"], "float32"), later).tolist() == [2, 1, 0, 0]


def test_an_infinite_feature_is_refused_by_its_place(tmp_path):
    path = write(pa.table({"x": [1, 2, np.inf], "y": [0, 1, 0]}), tmp_path / "t.csv")
    settings = sf.MLP(hidden=(), epochs=0)
    model = fit(pa.table({"x": [1, 2], "y": [0, 1]}), "y", settings)
    for use in (lambda: fit(path, "y", settings), lambda: model.predict(path)):
        with pytest.raises(sf.DataError, match="t.csv, column 'x', row 3: .* the value inf"):
            use()


IMAGES = np.random.default_rng(0).integers(0, 256, (6, 2, 3), "uint8")
NESTED = pa.array(IMAGES.tolist(), pa.list_(pa.list_(pa.uint8(), 3), 2))


@pytest.mark.parametrize("column", [NESTED, pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES)])
def test_a_tensor_column_keeps_its_shape_and_is_standardised_as_a_whole(column, tmp_path):
    path, table = tmp_path / "t.parquet", pa.table({"image": column})
    write(table, path, row_group_size=4)
    actual = show(table, lambda i: sg.gather(sg.gather(i["image"], 1, 1), 0, 1), path)
    np.testing.assert_allclose(actual, (IMAGES[:, 1, 0] - IMAGES.mean()) / IMAGES.std(), 1e-6)


def test_tensors_with_gaps_and_tensors_that_cannot_be_used(tmp_path):
    pairs = pa.list_(pa.float32(), 2)
    table = pa.table({"v": pa.array([[9, 9], [1, None], None, [3, 2]], pairs)})[1:]
    assert show(table, lambda i: sg.sum(i["v"], 1)).round(2).tolist() == [-1.22, 0, 1.22]
    with pytest.raises(sf.DataError, match=r"not tensors of \(2,\)"):
        show(table, lambda i: sg.sum(i["v"], 1), pa.table({"v": NESTED}))
    with pytest.raises(sf.DataError, match="only a network can read"):
        fit(table, [0, 1, 0])
    with pytest.raises(sf.DataError, match="fixed-size list"):
        fit(pa.table({"v": [[1], [2, 3]]}), [0, 1], sf.MLP())
    write(table, tmp_path / "1.parquet")
    write(pa.table({"v": NESTED}), tmp_path / "2.parquet")
    with pytest.raises(sf.DataError, match="1.parquet but .*2.parquet"):
        fit(tmp_path, np.arange(9), sf.MLP())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sf.MLP(hidden=64), "hidden must list widths"),
        (lambda: sf.MLP(hidden=(64, 0)), "each width in hidden"),
        (lambda: sf.MLP(batch_size=4, micro_batches=5), "micro_batches .* from 1 to 4"),
        (lambda: sf.MLP(schedule="GPipe"), "did you mean 'gpipe'"),
        (lambda: sf.MLP(optimizer="adam"), r"sf.nets.Adam\(\)"),
        (lambda: sf.MLP(dropout=1), "below 1"),
        (lambda: sf.MLP(activation="swish"), "no activation"),
        (lambda: sf.Network(None), "fn must be a function"),
        (lambda: sf.Network(print, loss="mse"), "no objective 'mse'"),
        (lambda: nets.SGD(nesterov=True), "needs a momentum"),
        (lambda: nets.Adam(beta2=1), "beta2 must be below 1"),
        (lambda: nets.Adam(-1), "learning_rate"),
        (lambda: nets.Cosine(0.1, floor=2), "floor"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(sf.SettingError, match=message):
        make()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (sf.Network(lambda i: None), "fn must return a Symbol"),
        (sf.Network(lambda i: nets.dense(i.numbers, 2)), r"3 value\(s\) for each row.*\[1009,2\]"),
        (sf.Network(lambda i: i["citi"]), "no feature 'citi'; did you mean 'city'"),
        (sf.Network(lambda i: i.embed("a")), "no categorical column 'a'"),
        (sf.Network(lambda i: sg.gather(i.numbers, [0, 1, 2], 1)), "no variable to learn"),
        (
            sf.Network(lambda i: nets.dense(i.numbers, 3) + sg.variable("b")),
            "must give|known shape",
        ),
        (
            sf.Network(lambda i: sg.dropout(nets.dense(i.numbers, 3), training=True)),
            "training=True",
        ),
        (sf.Network(sf.MLP().build, lambda s, y: sg.mean(s)), "loss must give 1 value"),
        (sf.Network(sf.MLP().build, weights={"output_weigh": 0}), "did you mean 'output_weight'"),
        (
            sf.Network(sf.MLP().build, weights={"output_bias": [0.0]}),
            r"bias needs the shape \(3,\)",
        ),
        (sf.MLP(hidden=(), stages=40), "cannot be cut into 40 stages"),
    ],
)
def test_a_network_that_cannot_be_trained_says_why(settings, message):
    with pytest.raises(sf.StampflowError, match=message):
        sf.training.plan(TrainingData(DatasetHandle(TableSpec(TABLE, "grade"))), settings, 40, 1)


def test_a_model_is_saved_whole_and_a_rows_scores_depend_on_no_other(tmp_path):
    model = fit(TABLE, "grade", BUSY_MLP)
    model.save(tmp_path / "model")
    expected = model.predict_proba(TABLE)
    for again in (sf.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert (again.inspect(), again.settings) == (model.inspect(), BUSY_MLP)
        assert np.array_equal(again.predict_proba(TABLE[290:293]), expected[290:293])
    assert model.predict_proba(TABLE[:0]).shape == (0, 3)
    assert not model.weights["output_bias"].flags.writeable

    resumed = sf.Network(BUSY_MLP.build, weights=model.weights, epochs=0)
    assert fit(TABLE, "grade", resumed).fingerprint == model.fingerprint

    archive = read_archive(tmp_path / "model", "model")
    for name in ("weights", "scaling"):
        tables = {**archive.tables, name: archive.tables[name][1:]}
        write_archive(tmp_path / "damaged", replace(archive, tables=tables))
        with pytest.raises(sf.ArchiveError, match="not a sound model"):
            sf.load(tmp_path / "damaged")


def test_a_saved_network_of_format_1_opens_whole():
    model = sf.load(REPOSITORY / "tests" / "saved" / "network-v1.stampflow")
    assert model.fingerprint.startswith("3c501b81306b8249")
    assert (model.settings.hidden, model.classes) == ((4,), ["low", "mid", "top"])
    assert model.evaluate(TABLE) == pytest.approx(model.metrics, 1e-5)


def test_means_and_deviations_are_exact_over_any_range_of_sizes():
    rng, n_rows = np.random.default_rng(0), 2500
    sizes = [10.0 ** rng.integers(-100, 99, n_rows), 1, 1e-30, 1e9]
    x = np.column_stack([rng.normal(size=n_rows) * size for size in sizes] * 40)
    x[:, 3] += 1e22
    x[::7, 1] = np.nan
    model = fit(x, rng.normal(size=n_rows), sf.MLP(hidden=(2,), epochs=0))
    features = model.inspect()["features"]
    for i in 0, 1, 2, 3, 156:
        values = [Fraction(value) for value in x[:, i] if not np.isnan(value)]
        mean = sum(values) / len(values)
        deviation = math.sqrt(sum((value - mean) ** 2 for value in values) / len(values))
        assert (features[i]["center"], features[i]["scale"]) == (float(mean), deviation)
