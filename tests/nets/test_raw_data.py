"""Columns and labels as they are, named outputs, frozen parameters, `init_model` and `Trainer`."""

import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import stampflow as sf
from simulation import Schedule, SimulatedCluster
from stampflow import graph, nets
from support import InProcessCluster, fit, write

rng = np.random.default_rng(0)
WORDS = [rng.integers(0, 9, n).tolist() for n in rng.integers(1, 6, 64)]
TAGGED = {"words": WORDS, "tags": [[5000 * word for word in row] for row in WORDS]}


def tag(inputs):
    vectors = graph.dropout(nets.embedding(inputs["words"], 9, 8, name="words"), 0.1)
    lengths = inputs.lengths("words")
    return {"logits": nets.dense(vectors, 50_000), "vectors": vectors, "lengths": lengths}


def test_a_label_for_each_token_of_ragged_lists_among_50_000_classes(tmp_path):
    net = sf.Network(tag, raw="words", epochs=10, batch_size=16, optimizer=nets.Adam(0.2))
    model = fit(write(pa.table(TAGGED), tmp_path / "rows.parquet"), "tags", net)
    model.save(tmp_path / "model")
    model, new = sf.load(tmp_path / "model"), {"words": [[3, 1], [8]]}
    assert model.metrics["loss"] < 0.1
    assert model.predict(new)[0, :2].tolist() == [15_000, 5000]
    assert model.predict(new, output="lengths").tolist() == [2, 1]
    np.testing.assert_array_equal(
        model.predict(new, output="words")[1, 0], model.weights["words_weight"][8]
    )
    logits = model.predict_raw(new).astype(float)[1, 0]
    expected = np.log(np.exp(logits).sum()) - logits[7]
    assert model.evaluate({"words": [[8]], "tags": [[7]]})["loss"] == pytest.approx(expected, 1e-5)
    for words, problem in [
        ([1] * 6, "row 1: it has 6 values"),
        ([0.5], "takes int64, and not 0.5"),
    ]:
        with pytest.raises(sf.DataError, match=problem):
            model.predict({"words": [words]})
    with pytest.raises(sf.SettingError, match="no output 'vector'.*vectors"):
        model.predict(new, output="vector")


def test_no_label_and_images_as_they_are_with_rows_held_out():
    def reconstruct(inputs):
        x = graph.cast(graph.flatten(inputs["image"]), "float32") / 255
        return {"error": (nets.dense(x, 6) - x) ** 2, "seen": inputs["image"]}

    table = {"image": rng.integers(0, 256, (64, 2, 3), np.uint8)}
    net = sf.Network(
        reconstruct, raw=["image"], epochs=60, micro_batches=2, optimizer=nets.Adam(0.05)
    )
    model = fit(table, None, net, valid_fraction=0.25)
    assert model.history["valid"]["loss"][-1] < 0.1 * model.history["valid"]["loss"][0]
    np.testing.assert_array_equal(model.predict(table, output="seen"), table["image"])
    assert fit(table, None, net, valid_fraction=0.25, workers=2).fingerprint == model.fingerprint


def test_columns_that_share_a_vocabulary_share_an_embedding():
    def compare(inputs):
        return graph.sum(inputs.embed("home", 1) - inputs.embed("away", 1), 1)

    table = {"home": list("aabbc") * 8, "away": list("bccdd") * 8, "lead": [1, 2, 1, 2, 1] * 8}
    model = fit(table, "lead", sf.Network(compare, shared=[["home", "away"]], objective="huber"))
    (table,) = model.weights.values()
    assert len(table) == 5
    same, other = model.predict({"home": ["d", "a"], "away": ["d", "a"]})
    assert same == other


def test_frozen_weights_stay_and_a_group_has_its_own_rate():
    def stack(inputs):
        x = graph.stop_gradient(nets.dense(inputs.numbers, 4, name="stopped"))
        return nets.dense(
            nets.dense(nets.dense(x, 4, name="frozen"), 4, name="fast"), 1, name="last"
        )

    x, group = rng.normal(size=(32, 3)), nets.ParameterGroup("fast", 0.3, 0.0)
    keywords = {
        "frozen": "frozen",
        "micro_batches": 2,
        "optimizer": nets.SGD(0.1, weight_decay=0.5),
    }
    net = sf.Network(stack, epochs=1, **keywords)
    first, usual = (fit(x, x[:, 0] + 0.1, replace(net, epochs=n)).weights for n in (0, 1))
    grouped = fit(x, x[:, 0] + 0.1, replace(net, groups=[group]), workers=2).weights
    for name, start in first.items():
        assert np.array_equal(usual[name], start) == name.startswith(("stopped", "frozen"))
        gradient = (start - usual[name]) / 0.1 - 0.5 * start
        expected = start - 0.3 * gradient if name.startswith("fast") else usual[name]
        np.testing.assert_allclose(grouped[name], expected, atol=1e-5)
    with pytest.raises(sf.SettingError, match="frozen has 'frozn', which matches no parameter"):
        fit(x, x[:, 0] + 0.1, replace(net, frozen="frozn"))


def test_init_model_keeps_the_scaling_and_the_categories():
    def pets(n_cats, shift):
        kinds = ["cat"] * n_cats + ["dog"] * (100 - n_cats)
        return {"kind": kinds, "size": rng.normal(shift, 1, 100), "barks": np.array(kinds) == "dog"}

    first, later = pets(60, 0), pets(40, 3)
    model = fit(first, "barks", net := sf.MLP(hidden=(), optimizer=nets.Adam(0.1)))
    kept = fit(later, "barks", replace(net, epochs=0), init_model=model)
    assert kept.fingerprint == model.fingerprint
    trained = fit(later, "barks", None, init_model=model)
    assert trained.metrics["log_loss"] < kept.metrics["log_loss"]


def test_a_trainer_has_the_same_bits_on_any_workers_through_losses_and_bad_batches(monkeypatch):
    def run(cluster, disturb=lambda trainer: None, **keywords):
        groups, optimizer = [nets.ParameterGroup("words", 0.3)], nets.Adam(nets.Cosine(0.1))
        net = sf.Network(
            small, raw="words", micro_batches=3, groups=groups, optimizer=optimizer, **keywords
        )
        with sf.Trainer(net, "y", cluster=cluster, steps=8, quiet=True) as trainer:
            losses = []
            for step, n_rows in enumerate([12, 12, 7, 1, 12, 20, 12, 12]):
                words = np.random.default_rng(step).integers(0, 9, (n_rows, 4))
                losses.append(trainer.step({"words": words, "y": words % 3}))
                disturb(trainer)
            return losses, trainer.model()

    def small(inputs):
        x = nets.embedding(inputs["words"], 9, 8, name="words") + nets.embedding(
            inputs["words"], 9, 8
        )
        return nets.dense(graph.dropout(nets.dense(x, 8, "relu"), 0.1), 3)

    def give_bad_batch(trainer):
        if trainer.steps == 3:
            with pytest.raises(graph.GraphError, match="is 9"):
                trainer.step({"words": np.full((6, 4), 9), "y": np.zeros((6, 4), int)})

    def kill(trainer):
        if trainer.steps in (2, 6):
            faulty._workers.pool._ranks[1].is_dead = True

    losses, alone = run(None)
    assert losses[-1] < 0.7 * losses[0]
    monkeypatch.setattr("stampflow.cluster.stepping._MOST_KEPT_BYTES", 1500)
    faulty = SimulatedCluster(3, Schedule(0, {}, 0), waits=(1,))
    runs = run(faulty, kill), run(InProcessCluster(2), stages=2), run(None, give_bad_batch)
    assert runs[0][1].recoveries == 2
    for other_losses, model in runs:
        assert (other_losses, model.fingerprint) == (losses, alone.fingerprint)


@pytest.mark.parametrize(("objective", "width"), [("auto", 3000), ("multiclass", None)])
def test_one_label_for_each_row_among_more_classes_than_an_objective_takes(objective, width):
    def look_up(inputs):
        return nets.dense(nets.embedding(inputs["x"], 1200, 8), width or inputs.n_outputs)

    table = {"x": np.arange(1200), "y": 2 * np.arange(1200)}
    keywords = {"objective": objective, "batch_size": 1200, "micro_batches": 1, "raw": "x"}
    net = sf.Network(look_up, epochs=30, optimizer=nets.Adam(0.3), **keywords)
    model = pickle.loads(pickle.dumps(fit(table, "y", net)))
    assert (model.predict({"x": table["x"]}) == table["y"]).mean() > 0.95
    kept = fit(table, "y", replace(net, epochs=0), init_model=model)
    assert kept.predict_raw({"x": [1]}).shape == (1, width or 2399)
    with pytest.raises(sf.DataError, match="must give 1 value|numbers them from 0"):
        fit(table | {"y": table["y"] + 0.5}, "y", net)


def test_early_stopping_watches_a_loss_of_one_s_own_even_if_it_compares_rows():
    def loss(scores, labels):  # Its least lies where the squared error is large.
        scores = graph.reshape(scores, -1)
        return (scores - labels - 3) ** 2 + 1e-3 * graph.mean(scores)

    x = rng.normal(size=(600, 1))
    table = {"x": x[:, 0], "y": 0.1 * x[:, 0], "w": rng.random(600)}
    keywords = {"epochs": 6, "batch_size": 300, "micro_batches": 2, "early_stopping": 2}
    net = sf.Network(lambda i: nets.dense(i.numbers, 1), loss, optimizer=nets.SGD(0.1), **keywords)
    model, other = (fit(table, "y", net, valid=table, weight="w", workers=n) for n in (1, 2))
    history = model.history["valid"]
    assert model.best_round == 6
    assert history["rmse"][-1] > history["rmse"][1]
    expected = np.average((model.predict(table) - table["y"] - 3) ** 2, weights=table["w"])
    assert history["network_loss"][-1] == pytest.approx(expected, abs=0.004)
    assert other.history == model.history


def test_a_frozen_batch_norm_keeps_its_statistics_and_normalises_by_them():
    def normalize(inputs):
        return nets.dense(graph.batch_norm(inputs["x"] + 0, name="norm"), 1, name="last")

    table = {"x": rng.normal(5, 1, (32, 2)), "y": rng.normal(size=32)}
    net, seen = sf.Network(normalize, raw="x", frozen="norm", epochs=1), []
    first = fit(table, "y", replace(net, epochs=0))
    model = fit(table, "y", net, callbacks=lambda _, losses: seen.append(losses["batch_loss"]))
    for name, start in first.weights.items():
        assert np.array_equal(model.weights[name], start) == name.startswith("norm")
    error = np.mean((first.predict(table) - table["y"]) ** 2) / table["y"].var()
    assert seen == [pytest.approx(error, 1e-4)]


def test_a_trainer_takes_weights_and_the_offsets_of_its_init_model():
    table = {name: rng.random(32) for name in ("x", "y", "w", "base")}
    net = sf.Network(lambda i: nets.dense(i.numbers, 1), optimizer=nets.SGD(0.1), epochs=1)
    first = fit(table, "y", net, weight="w", offset="base")
    with sf.Trainer(net, "y", weight="w", init_model=first, quiet=True) as trainer:
        trainer.step(table)
        expected = fit(table, "y", net, weight="w", offset="base", init_model=first)
        np.testing.assert_allclose(trainer.model().predict(table), expected.predict(table), 1e-5)
