"""Columns and labels as they are, named outputs, frozen parameters, `init_model` and `Trainer`."""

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
