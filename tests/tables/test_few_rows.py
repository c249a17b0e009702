"""The short way for a few rows gives what the way for any table does, or declines."""

import warnings
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import stampflow as sf
from support import fit, in_threads, run_python

START = datetime(1965, 3, 1)
#: Usual values first, and then those that need a second look.
VALUES = {
    "x": [0.5, -2.0, 3, None, True, np.float32(0.1), np.nan, -999, np.inf, 2**60 + 1, "1.5", "?"],
    "flag": [True, False, None, 1, "true"],
    "city": ["Oslo", "Zürich", "007", None, "Zu\u0308rich", " Oslo ", "Rome", "", " ", "NA", "?",
             7, np.nan],
    "shop": [3, 400, 17, None, 3.0, "17", "017", 99_999, 2.5, np.int32(8), True],
    "day": [START, date(1965, 6, 1), None, START.replace(microsecond=5, tzinfo=UTC),
            "1965-04-01", 5],
    "void": [None, 1.0, "word"],
}  # fmt: skip


@pytest.fixture(scope="module", params=[None, ["?", -999]])
def model(request, tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("rows") / "rows.parquet"
    x, shop, days = rng.normal(size=3000), rng.integers(0, 700, 3000), rng.integers(0, 200, 3000)
    city = rng.choice(["Oslo", "Zürich", "007"], 3000)
    y = x + np.sin(shop) + (city == "Oslo") - (city == "007") + days / 50
    times = [START + timedelta(int(n)) for n in days]
    columns = {"x": x, "flag": y > 3, "city": city, "shop": shop, "day": times, "void": np.nan}
    pd.DataFrame(columns | {"y": y}).to_parquet(path)
    with warnings.catch_warnings(action="ignore"):
        return fit(sf.Files(path, missing=request.param), "y", categorical="shop")


def observe(model, data, *, is_short):
    """Return the scores and the warnings, or the error."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not is_short:
            patch.setattr(model._predictor.few_rows, "read", lambda data: None)
        try:
            reader = model._predictor
            values = reader.few_rows.read(data)[0] if is_short else reader.read_features(data, 1)
            return model.predict(data).tobytes(), values.tobytes(), [str(w.message) for w in caught]
        except sf.StampflowError as error:
            return str(error)


def is_taken(model, data):
    if model._predictor.few_rows.read(data) is None:
        return False
    assert observe(model, data, is_short=True) == observe(model, data, is_short=False), data
    return True


def test_each_kind_of_value_in_a_dict(model):
    usual = {name: values[0] for name, values in VALUES.items()}
    for name, values in VALUES.items():
        taken = [is_taken(model, usual | {name: value}) for value in values]
        assert all(taken[:3] if name != "void" else taken[:1])
    assert is_taken(model, usual | {"id": "a", "y": None})
    assert len(model.predict(usual | {"id": [1, 2]})) == 2
    assert not is_taken(model, {name: [value] for name, value in usual.items()})
    with pytest.raises(sf.DataError, match="city"):
        model.predict({name: value for name, value in usual.items() if name != "city"})


def test_lists_and_frames(model):
    rng = np.random.default_rng(1)
    rows = [
        {
            "x": rng.choice([None, -999.0, rng.normal()]),
            "flag": bool(k % 2),
            "city": [*VALUES["city"][:11]][k % 11],
            "shop": k * 19,
            "day": START + timedelta(k, k),
            "void": None,
        }
        for k in range(50)
    ]
    table, frame = pa.Table.from_pylist(rows), pd.DataFrame(rows)
    chunked = pa.concat_tables([table[:20], table[20:]])
    categorical = frame.astype({"city": "category", "shop": "category"})
    for data in (rows, table, chunked, frame, categorical, categorical[:3], pl.from_arrow(table)):
        assert is_taken(model, data)
    assert not is_taken(model, [])
    assert not is_taken(model, pd.concat([frame, frame[["x"]]], axis=1))


def test_threads_share_a_small_batch_and_change_no_score():
    x = np.random.default_rng(2).normal(size=(3000, 3))
    model = fit(x, np.digitize(x[:, 0] * x[:, 1], [0, 1]), sf.BoostedTrees(objective="multiclass"))
    whole = model.predict_raw(x)
    for scores in in_threads(lambda n: model.predict_raw(x[:1100], threads=n), [1, 2, 3, 8]):
        np.testing.assert_array_equal(scores, whole[:1100])


FRESH = """
import sys, stampflow as sf
row = {"x": 1, "flag": True, "city": "Zürich", "shop": 3, "day": None, "void": None}
print(sf.load(sys.argv[1]).predict(row)[0])
print(*{"ray", "pandas", "scipy.linalg"} & set(sys.modules))
"""


def test_a_fresh_process_imports_neither_ray_nor_pandas_nor_the_compiler(model, tmp_path):
    row = {"x": 1, "flag": True, "city": "Zürich", "shop": 3, "day": None, "void": None}
    expected = model.predict(row)[0]
    model.save(tmp_path / "model")
    assert run_python("-c", FRESH, tmp_path / "model").stdout.split() == [str(expected)]
