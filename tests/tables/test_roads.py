"""A value is the same whichever way it came: by any format or library, to train or to predict."""

import datetime
import itertools

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import stampflow as sf
from support import fit, write

TREES = sf.BoostedTrees(rounds=3, max_depth=4, min_child_weight=0.1, subsample=0.8)
N_ROWS = 120
START = datetime.datetime(2020, 1, 1)
#: Each column's values, and whether it must be listed in `categorical`.
POOLS = {
    "words": (["a b", "Ünï", 'say "x"', "p,q", "usb 3", "usb 3.0", "None of it"], False),
    "padded": ([" Private", " State", " Self"], False),
    "ids": ([1, 2, 30, 400, -5, 123456789012], True),
    "shares": ([0.5, 0.25, 1.0, 2.1, 1e-7], True),
    "flags": ([True, False], False),
    "listed_flags": ([True, False], True),
    "days": ([(START + datetime.timedelta(40 * n)).date() for n in range(9)], False),
    "listed_days": ([(START + datetime.timedelta(n)).date() for n in range(4)], True),
    "times": ([START + datetime.timedelta(seconds=10**n + 0.5) for n in range(8)], False),
    "months": ([f"19{60 + n}-{n + 1:02}" for n in range(9)], False),
    "counts": (list(range(-3, 30)), False),
    "amounts": ([n / 8 for n in range(-50, 50)], False),
}
LABELS = [["no", "yes"], [" <=50K", " >50K"], [3, 10, 200], [False, True], [0.5, 1.25, 7.0, -2.0]]


def make_random_table(seed):
    rng, columns, signal = np.random.default_rng(seed), {}, np.zeros(N_ROWS)
    for name in rng.permutation(list(POOLS))[:8].tolist():
        pool = POOLS[name][0]
        picks, is_gap = (
            rng.integers(0, len(pool), N_ROWS),
            rng.random(N_ROWS) < rng.choice([0, 0.1]),
        )
        columns[name] = pa.array([pool[i] for i in picks], mask=is_gap)
        signal += rng.normal(size=len(pool))[picks]
    labels = LABELS[seed % len(LABELS)]
    columns["y"] = [labels[rank * len(labels) // N_ROWS] for rank in signal.argsort().argsort()]
    return pa.table(columns)


def list_roads(table, folder):
    """Return the table as each library holds it, saves it, and reads it back."""
    frame, polar = table.to_pandas(), pl.from_arrow(table)
    relation = duckdb.from_arrow(table)
    texts = [name for name in frame if table[name].type == pa.string() and name != "months"]
    writers = {
        "arrow.csv": lambda path: pyarrow.csv.write_csv(table, path),
        "arrow.parquet": lambda path: pq.write_table(table, path, row_group_size=50),
        "arrow.feather": lambda path: pyarrow.feather.write_feather(table, path),
        "pandas.csv": lambda path: frame.to_csv(path, index=False),
        "pandas.tsv.gz": lambda path: frame.to_csv(path, sep="\t", index=False),
        "pandas.parquet": frame.to_parquet,
        "categories.parquet": frame.astype(dict.fromkeys(texts, "category")).to_parquet,
        "polars.csv": polar.write_csv,
        "polars.parquet": polar.write_parquet,
        "polars.arrow": polar.write_ipc,
        "polars.jsonl": polar.write_ndjson,
        "duckdb.csv": relation.write_csv,
        "duckdb.parquet": relation.write_parquet,
    }
    roads = {"arrow": table, "pandas": frame, "polars": polar, "duckdb": relation}
    for name, save in writers.items():
        save(str(folder / name))
        roads[name] = folder / name
    return roads | {
        "pandas from CSV": pd.read_csv(folder / "polars.csv"),
        "polars from CSV": pl.read_csv(folder / "pandas.csv"),
        "nullable pandas": table.to_pandas(types_mapper=pd.ArrowDtype),
        "dicts": table.to_pylist(),
        "frames": [frame[:70], polar[70:]],
    }


@pytest.mark.parametrize("seed", range(5))
def test_every_road_gives_one_model_and_the_same_predictions(tmp_path, seed):
    table = make_random_table(seed)
    listed = [name for name in table.column_names if name != "y" and POOLS[name][1]]
    roads, workers = list_roads(table, tmp_path), itertools.cycle([None, None, 3])
    models = {
        name: fit(data, "y", TREES, categorical=listed, workers=next(workers))
        for name, data in roads.items()
    }
    reference = models["arrow"]
    assert [name for name in models if models[name].fingerprint != reference.fingerprint] == []
    wanted, metrics = reference.predict_raw(table), reference.evaluate(table)
    assert len(np.unique(wanted)) > 10
    # Models that read columns alike need not all be tried.
    distinct = {repr(model._to_archive().info["schema"]): model for model in models.values()}
    for model, (name, data) in itertools.product(distinct.values(), roads.items()):
        assert np.array_equal(model.predict_raw(data), wanted), name
    for model, name in itertools.product(distinct.values(), ["arrow", "pandas.csv", "pandas"]):
        assert model.evaluate(roads[name]) == metrics, name


def save_csv(folder, name="t.csv", **columns):
    lines = [",".join(columns), *(",".join(map(str, row)) for row in zip(*columns.values()))]  # noqa: B905
    (folder / name).write_text("\n".join(lines) + "\n")
    return folder / name


X = [n % 3 for n in range(60)]


@pytest.mark.parametrize("workers", [None, 3])
@pytest.mark.parametrize("objective", ["multiclass", "auto"])
def test_classes_that_are_equal_as_numbers_stay_apart(tmp_path, workers, objective):
    labels = ["1.1", "1.10", "1.2"] * 20
    settings = sf.BoostedTrees(rounds=20, objective=objective, min_child_weight=0)
    path = save_csv(tmp_path, x=X, y=labels)
    model = fit(path, "y", settings, workers=workers, valid_fraction=0.2)
    assert model.classes == ["1.1", "1.10", "1.2"]
    assert model.predict(path).tolist() == labels
    assert model.evaluate(path)["accuracy"] == 1


def test_a_regression_reads_such_labels_as_numbers(tmp_path):
    model = fit(save_csv(tmp_path, x=X, y=["1.1", "1.10", "1.2", "1.3"] * 15), "y", TREES)
    assert model.objective == "squared_error"


def test_whole_classes_with_and_without_a_point_are_one_and_that_is_said(tmp_path):
    clean = fit(save_csv(tmp_path, x=X, y=[0, 1, 1] * 20), "y", TREES)
    with pytest.warns(sf.StampflowWarning, match="'0' and '0.0' are one class"):
        model = fit(save_csv(tmp_path, x=X, y=[0, 1, 1] * 10 + [0.0, 1.0, 1.0] * 10), "y", TREES)
    assert (model.fingerprint, model.classes) == (clean.fingerprint, [0, 1])


def test_single_letters_that_differ_in_case_are_not_merged(tmp_path):
    path = save_csv(tmp_path, x=X, y=["a", "A", "b"] * 20)
    with pytest.raises(sf.DataError, match="'a' and 'A' may be one or two"):
        fit(path, "y", TREES)
    assert fit(path, "y", TREES, categorical="y").classes == ["A", "a", "b"]


def test_codes_that_are_equal_as_numbers_stay_apart(tmp_path):
    path = save_csv(tmp_path, code=["250.1", "250.10", "007", "7"] * 15, y=[0, 1, 2, 3] * 15)
    model = fit(path, "y", sf.BoostedTrees(rounds=60, min_child_weight=0), categorical="code")
    assert model.predict(path)[:4].round().tolist() == [0, 1, 2, 3]


def test_queries_keep_their_zeros(tmp_path):
    ranking = sf.BoostedTrees(rounds=2, objective="lambdarank", min_child_weight=0)

    def train(*queries):
        path = save_csv(tmp_path, x=X, y=[0, 1, 2] * 10 + [2, 1, 0] * 10, q=np.repeat(queries, 30))
        return fit(path, "y", ranking, query="q").fingerprint

    assert train("usb 3.0", "usb 3") == train("one", "two") != train("one", "one")
    with pytest.raises(sf.DataError, match=r"row 31: the queries '3\.0' and '3' may be one or two"):
        train("3", "3.0")


def test_integer_categoricals_are_categories_in_parquet_too(tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 20, 500)
    frame = pd.DataFrame({"shop": pd.Categorical(codes), "y": rng.normal(size=20)[codes]})
    frame.to_parquet(tmp_path / "pandas.parquet")
    write(pa.table(frame).replace_schema_metadata(), tmp_path / "arrow.parquet")
    wanted = fit(frame.astype({"shop": int}), "y", TREES, categorical="shop").fingerprint
    for data in frame, tmp_path / "pandas.parquet", tmp_path / "arrow.parquet":
        assert fit(data, "y", TREES).fingerprint == wanted


def test_na_among_country_codes_is_namibia_if_gaps_are_empty(tmp_path):
    path = save_csv(tmp_path, country=["US", "NA", "", "DE"] * 15, y=[0, 1, 2, 3] * 15)
    model = fit(path, "y", sf.BoostedTrees(rounds=60, min_child_weight=0))
    assert model.predict({"country": ["US", "NA", None, "DE"]}).round().tolist() == [0, 1, 2, 3]


def test_spaces_of_any_kind_are_one(tmp_path):
    clean = fit({"city": ["New York", "Oslo", "Bern"] * 20, "y": X}, "y", TREES)
    cities = ["New\u00a0York", "Oslo\0", "Bern", "New York", "Oslo", "Bern"]
    path = save_csv(tmp_path, city=cities * 10, y=X)
    assert fit(path, "y", TREES).fingerprint == clean.fingerprint
    assert len(set(clean.predict(path)[[0, 1, 2]])) == 3


def test_rows_of_polars_text_can_be_left_out():
    frame = pl.DataFrame({"city": ["Rome", "Oslo", "Bern"] * 20, "y": X, "w": [0, 1, 1, 1] * 15})
    wanted = fit(frame.filter(w=1).to_pandas(), "y", TREES, weight="w")
    assert fit(frame, "y", TREES, weight="w").fingerprint == wanted.fingerprint
