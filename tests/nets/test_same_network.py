"""One fingerprint on every grid of replicas and stages."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import stampflow as sf
import stampflow.graph as sg
from stampflow.nets.training.parallel_passes import ParallelPasses
from stampflow.nets.training.stage import Stage
from support import BUSY_MLP, fit, for_label, make_table, write

pytestmark = pytest.mark.filterwarnings("ignore:.* workers idle")

TABLE = for_label(make_table(900), "grade", weighted=True)
GRIDS = [(2, 1, "1f1b"), (3, 1, "1f1b"), (2, 2, "1f1b"), (2, 2, "gpipe"), (4, 2, "1f1b")]


def on_grid(table, label, settings, workers, stages=1, schedule="1f1b", **keywords):
    settings = replace(settings, stages=stages, schedule=schedule)
    return fit(table, label, settings, workers=workers, **keywords)


def test_default_settings():
    table, settings = for_label(make_table(33_000), "high"), sf.MLP(epochs=1)
    alone = fit(table, "high", settings, threads=1)
    assert fit(table, "high", settings, threads=2).fingerprint == alone.fingerprint
    for grid in GRIDS:
        assert on_grid(table, "high", settings, *grid).fingerprint == alone.fingerprint, grid


@pytest.mark.parametrize(
    ("grid", "link"),
    [
        *((grid, "in_process") for grid in GRIDS),
        ((6, 3, "gpipe"), "shared_memory"),
        ((4, 2, "1f1b"), "flight"),
    ],
)
def test_dropout_batch_norm_embeddings_clipping_and_weights(grid, link):
    alone = fit(TABLE, "grade", BUSY_MLP, weight="w")
    spread = on_grid(TABLE, "grade", BUSY_MLP, *grid, weight="w", link=link)
    assert (spread.fingerprint, spread.metrics) == (alone.fingerprint, alone.metrics)
    assert alone.evaluate(TABLE) == alone.metrics


@pytest.mark.parametrize(("n_rows", "micro_batches", "threads"), [(900, 6, 3), (101, 4, 2)])
def test_a_thread_to_each_micro_batch(monkeypatch, n_rows, micro_batches, threads):
    """With 101 rows, the last batch leaves three micro-batches empty."""
    steps, backward = [], ParallelPasses.backward
    monkeypatch.setattr(ParallelPasses, "backward", lambda *args: steps.append(backward(*args)))
    table, settings = TABLE[:n_rows], replace(BUSY_MLP, batch_size=100, micro_batches=micro_batches)
    alone = fit(table, "grade", settings, weight="w", threads=1)
    assert not steps
    parallel = fit(table, "grade", settings, weight="w", threads=threads)
    assert len(steps) == parallel.inspect()["steps"]
    assert (parallel.fingerprint, parallel.history) == (alone.fingerprint, alone.history)


def test_micro_batches_on_their_own_threads_need_no_dense_weight():
    settings = sf.Network(lambda inputs: inputs.embed("city", 3), epochs=1, micro_batches=2)
    assert len({fit(TABLE, "grade", settings, threads=n).fingerprint for n in (1, 2)}) == 1


def test_a_micro_batch_on_its_own_thread_refuses_what_any_would():
    def build(inputs):
        return sf.nets.dense(sf.nets.embedding(inputs["id"], 50, 4), 1)

    table = {"id": np.arange(51), "y": np.linspace(0, 1, 51)}
    settings = sf.Network(build, raw=["id"], batch_size=64, micro_batches=2)
    with pytest.raises(sf.StampflowError) as alone:
        fit(table, "y", settings, threads=1)
    with pytest.raises(type(alone.value), match=re.escape(str(alone.value))):
        fit(table, "y", settings, threads=2)
    assert "50" in str(alone.value)


def test_what_matters_changes_the_fingerprint():
    changes = [{}, {"seed": 1}, {"micro_batches": 4}, {"batch_size": 101}]
    models = [fit(TABLE, "grade", replace(BUSY_MLP, **change), weight="w") for change in changes]
    assert len({model.fingerprint for model in models}) == len(changes)


def build_tangled(inputs, groups="abc"):
    """It has a skip connection, and a weight and a table that the first and last layers share."""
    with sg.attr_scope(ctx_group=groups[0]):
        square, table = sf.nets.parameter("square", (8, 8)), sf.nets.parameter("table")
        first = sf.nets.dense(inputs.numbers, 8, "tanh") @ square
        first += inputs.embed("city", 8, weight=table)
    with sg.attr_scope(ctx_group=groups[1]):
        second = sf.nets.dense(first, 8, "tanh")
    with sg.attr_scope(ctx_group=groups[2]):
        third = (second + first) @ square + inputs.embed("city", 8, weight=table)
        return sf.nets.dense(third, inputs.n_outputs)


def untagged(inputs):
    scores = build_tangled(inputs)
    for node in scores.get_internals():
        node.operation.attrs = {k: v for k, v in node.list_attr().items() if k != "ctx_group"}
    return scores


@pytest.mark.slow
def test_skips_and_shared_weights_cut_by_tags_or_by_cost():
    tagged = sf.Network(build_tangled, epochs=1, batch_size=128, micro_batches=4)
    alone = fit(TABLE, "grade", tagged, weight="w").fingerprint
    for fn, grid in [(build_tangled, (6, 3)), (build_tangled, (2, 3)), (untagged, (4, 4))]:
        assert (
            on_grid(TABLE, "grade", replace(tagged, fn=fn), *grid, weight="w").fingerprint == alone
        )
    with pytest.raises(sf.SettingError, match="stages is 2, but the graph has 3 placement group"):
        on_grid(TABLE, "grade", tagged, 2, 2)

    # Values that go back to the first stage need every forward pass to come first.
    returning = replace(tagged, fn=lambda inputs: build_tangled(inputs, "aba"))
    assert on_grid(TABLE, "grade", returning, 2, 2, "gpipe", weight="w").fingerprint == alone
    with pytest.raises(sf.SettingError, match="would deadlock: stage 0 waits in F1 to receive"):
        on_grid(TABLE, "grade", returning, 2, 2, "1f1b")


def test_a_sorted_table_is_as_good_as_a_shuffled_one_and_its_cut_changes_nothing(tmp_path):
    table, held_out = (for_label(make_table(3000, seed), "high") for seed in (0, 1))
    ordered, settings = table.sort_by("high"), sf.MLP(hidden=(32,), batch_size=64, micro_batches=2)
    model = fit(ordered, "high", settings, valid=held_out)
    shuffled = fit(table, "high", settings, valid=held_out)
    assert model.metrics["log_loss"] == pytest.approx(shuffled.metrics["log_loss"], 0.05)
    assert model.metrics["auc"] > 0.9
    write(ordered[:1], tmp_path / "1.parquet")
    write(ordered[1:2200], tmp_path / "2.parquet", row_group_size=300)
    write(ordered[2200:], tmp_path / "10.csv")
    assert fit(tmp_path, "high", settings, workers=2).fingerprint == model.fingerprint


def test_fewer_rows_than_workers_an_empty_file_and_shards_that_lack_a_class(tmp_path):
    table = pa.table({"x": [1.0, 2.0, None], "kind": ["p", "q", "p"], "y": ["a", "b", "c"]})
    write(table, tmp_path / "1.csv")
    write(table[:0], tmp_path / "2.csv")
    settings = sf.MLP(hidden=(4,), micro_batches=4)
    alone = fit(table, "y", settings)
    for stages in (1, 2):
        assert on_grid(tmp_path, "y", settings, 4, stages).fingerprint == alone.fingerprint


def test_early_stopping_is_one_decision_and_keeps_the_best_weights(tmp_path):
    table, valid = for_label(make_table(200), "high"), for_label(make_table(301, 1), "high")
    for name, part in enumerate([valid[:1], valid[:0], valid[1:]]):
        write(part, tmp_path / f"{name}.parquet")
    optimizer = sf.nets.Adam(0.03)
    settings = sf.MLP(
        hidden=(32,), epochs=99, optimizer=optimizer, micro_batches=3, early_stopping=3
    )
    alone = fit(table, "high", settings, valid=valid)
    best = alone.inspect()["steps"] // 7 - 3
    assert 0 < best < 50
    assert (
        fit(table, "high", replace(settings, epochs=best, early_stopping=None)).fingerprint
        == alone.fingerprint
    )
    assert alone.metrics == alone.evaluate(valid)
    for grid in [(3, 1), (5, 2)]:
        spread = on_grid(table, "high", settings, *grid, valid=tmp_path)
        assert (spread.fingerprint, spread.metrics) == (alone.fingerprint, alone.metrics)


@pytest.mark.parametrize(
    ("batch_size", "micro_batches", "workers", "stages"), [(4, 3, 3, 1), (8, 3, 2, 1), (4, 1, 3, 3)]
)
def test_batches_that_do_not_divide(batch_size, micro_batches, workers, stages):
    table = for_label(make_table(10), "value")
    settings = sf.MLP(hidden=(4, 4), batch_size=batch_size, micro_batches=micro_batches)
    alone = fit(table, "value", settings)
    assert on_grid(table, "value", settings, workers, stages).fingerprint == alone.fingerprint


def test_buckets_leave_before_the_backward_pass_ends_and_tables_travel_as_rows(monkeypatch):
    events, send = [], sf.actors.group.LinkedGroup.send
    backward = Stage.backward

    def spy_on_send(group, peer, stamp, array, tag=0, **keywords):
        if group.rank == 0 and tag > 0:
            events.append(array.nbytes)
        send(group, peer, stamp, array, tag, **keywords)

    def spy_on_backward(stage, bound, micro_batch, *rest):
        backward(stage, bound, micro_batch, *rest)
        if micro_batch == 0:
            events.append("done")

    monkeypatch.setattr(sf.actors.group.LinkedGroup, "send", spy_on_send)
    monkeypatch.setattr(Stage, "backward", spy_on_backward)

    def build(inputs):
        x = sf.nets.embedding(inputs["city"], 100_000, 4)
        for width in (600, 600, 600, 1):
            x = sf.nets.dense(x, width)
        return x

    table = for_label(make_table(16), "value")
    model = fit(table, "value", sf.Network(build, epochs=1, micro_batches=2), workers=2)
    assert events.index("done") == 3
    dense_bytes = sum(w.nbytes for name, w in model.weights.items() if "embedding" not in name)
    assert sum(n for n in events if n != "done") == pytest.approx(dense_bytes, 0.01)


@pytest.mark.filterwarnings("error::stampflow.StampflowWarning")
def test_idle_workers_are_pointed_out():
    with pytest.warns(sf.StampflowWarning, match="2 of 3 workers idle.* raise micro_batches"):
        fit(TABLE, "grade", sf.MLP(hidden=(), epochs=0), workers=3)


@pytest.mark.parametrize("grid", [(1, 1), (4, 2)])
def test_a_loss_that_is_not_finite_names_the_step(grid):
    settings = sf.MLP(hidden=(4,), optimizer=sf.nets.SGD(1e12), batch_size=64, micro_batches=2)
    with pytest.raises(sf.TrainingError, match=r"the loss is (nan|inf) at step 2, in epoch 1"):
        on_grid(for_label(make_table(300), "value"), "value", settings, *grid)
    with pytest.raises(sf.TrainingError, match="is no longer finite at step 1"):
        on_grid(
            np.arange(8.0)[:, None],
            np.arange(8) ** 2,
            replace(settings, epochs=1, optimizer=sf.nets.SGD(1e39)),
            *grid,
        )


def test_workers_that_round_differently_are_pointed_out(monkeypatch):
    kinds = iter(["without", "with"])
    monkeypatch.setattr(
        "stampflow.nets.family.NetworkFamily.describe_arithmetic", lambda *_: next(kinds)
    )
    with pytest.warns(sf.StampflowWarning, match=r"round differently \(with; without\)"):
        fit(TABLE, "grade", sf.MLP(hidden=(), epochs=0, micro_batches=2), workers=2)


def test_an_idle_worker_takes_part_in_a_weighted_auc():
    table, settings = (
        for_label(make_table(300), "high", weighted=True),
        sf.MLP(hidden=(4,), epochs=1),
    )
    with pytest.warns(sf.StampflowWarning, match="1 of 2 workers idle"):
        model = fit(table, "high", settings, weight="w", workers=2)
    assert model.metrics == fit(table, "high", settings, weight="w").metrics
