"""Training follows a plain NumPy twin, and PyTorch where that is installed."""

import numpy as np
import pyarrow as pa
import pytest

import stampflow as sf
import stampflow.graph as sg
from net_twins import START, STEPS, XS, YS, X, Y, build, list_batches
from stampflow import nets
from support import fit


def find_gradients(weights, x, y, masses):
    w1, b1, w2, b2 = weights
    hidden = np.tanh(x @ w1.T + b1)
    by_score = 2 * (hidden @ w2.T + b2 - y[:, None]) * masses[:, None] / len(x)
    by_sum = by_score @ w2 * (1 - hidden**2)
    return [by_sum.T @ x, by_sum.sum(0), by_score.T @ hidden, by_score.sum(0)]


@pytest.mark.parametrize(
    ("rate", "plain_rate"),
    [
        (nets.Warmup(0.1, 8), lambda t: 0.1 * min(1, (t + 1) / 8)),
        (
            nets.Cosine(0.1, 10, floor=0.2),
            lambda t: 0.01 * (t + 1) if t < 10 else 0.06 + 0.04 * np.cos(np.pi * (t - 10) / 40),
        ),
        (nets.StepDecay(0.1, every_epochs=3, factor=0.5), lambda t: 0.1 * 0.5 ** (t // 15)),
    ],
)
def test_row_weights_clipping_and_schedules(rate, plain_rate):
    masses = np.random.default_rng(1).uniform(1, 9, len(X))
    optimizer = nets.SGD(rate, momentum=0.5)
    settings = sf.Network(build, weights=START, optimizer=optimizer, clip_norm=0.6, **STEPS)
    model = fit(X, Y, settings, weight=masses, workers=2)

    weights, velocities, clipped = list(START.values()), [0] * 4, 0
    for step, rows in enumerate(list_batches(len(X), **STEPS)):
        gradients = find_gradients(weights, XS[rows], YS[rows], masses[rows] / masses.mean())
        scale = min(1, 0.6 / np.sqrt(sum((g**2).sum() for g in gradients)))
        velocities = [0.5 * v + scale * g for v, g in zip(velocities, gradients, strict=True)]
        weights = [w - plain_rate(step) * v for w, v in zip(weights, velocities, strict=True)]
        clipped += scale < 1
    assert 5 < clipped < 45
    for actual, expected in zip(model.weights.values(), weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    scores = np.tanh(XS @ weights[0].T + weights[1]) @ weights[2][0] + weights[3]
    np.testing.assert_allclose(model.predict(X), scores * Y.std() + Y.mean(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "name", "keywords"),
    [
        (nets.SGD(0.05), "SGD", {}),
        (nets.SGD(0.05, 0.9, weight_decay=0.1), "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        (nets.SGD(0.05, 0.9, nesterov=True), "SGD", {"momentum": 0.9, "nesterov": True}),
        (nets.Adam(0.01, weight_decay=0.1), "Adam", {"weight_decay": 0.1}),
        (nets.AdamW(0.01), "AdamW", {}),
        (nets.Adamax(0.01), "Adamax", {}),
        (nets.Adadelta(), "Adadelta", {}),
    ],
)
def test_fifty_steps_follow_pytorch(optimizer, name, keywords):
    torch = pytest.importorskip("torch")
    settings = sf.Network(build, weights=START, optimizer=optimizer, clip_norm=1.0, **STEPS)
    model = fit(X, Y, settings, workers=3)

    w1, b1, w2, b2 = weights = [torch.tensor(w, requires_grad=True) for w in START.values()]
    theirs = getattr(torch.optim, name)(weights, optimizer.learning_rate, **keywords)
    for rows in list_batches(len(X), **STEPS):
        theirs.zero_grad()
        scores = torch.tanh(torch.tensor(XS[rows]) @ w1.T + b1) @ w2[0] + b2
        torch.nn.functional.mse_loss(scores, torch.tensor(YS[rows])).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        theirs.step()
    for actual, expected in zip(model.weights.values(), weights, strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=2e-5)


@pytest.mark.parametrize("kind", [nets.Adam, nets.AdamW])
def test_only_the_rows_of_a_table_that_a_batch_uses_move(kind):
    codes = np.repeat(np.arange(12), np.arange(13, 1, -1))  # So a category's code is its number.
    table = pa.table({"kind": pa.array(codes).cast(pa.string()), "y": Y})
    start = np.random.default_rng(2).normal(size=(13, 2))

    def look_up(inputs):
        return sg.sum(inputs.embed("kind", 2, name="table"), 1)

    optimizer = kind(0.05, weight_decay=0.1)
    settings = sf.Network(look_up, weights={"table_weight": start}, optimizer=optimizer, **STEPS)
    model = fit(table, "y", settings, workers=2)

    w, m, v = start.copy(), np.zeros((13, 2)), np.zeros((13, 2))
    for t, rows in enumerate(list_batches(len(X), **STEPS), 1):
        ids, g = codes[rows] + 1, np.zeros((13, 2))
        np.add.at(g, ids, (2 * (w[ids].sum(1) - YS[rows]) / len(rows))[:, None])
        used = np.unique(ids)
        g = g[used] + 0.1 * w[used] * (kind is nets.Adam)
        w[used] *= 1 - 0.05 * 0.1 * (kind is nets.AdamW)
        m[used], v[used] = 0.9 * m[used] + 0.1 * g, 0.999 * v[used] + 0.001 * g**2
        w[used] -= 0.05 * m[used] / (1 - 0.9**t) / (np.sqrt(v[used] / (1 - 0.999**t)) + 1e-8)
    np.testing.assert_allclose(model.weights["table_weight"], w, atol=1e-5)


@pytest.mark.filterwarnings("ignore:batch norm sees only")
def test_moving_statistics_are_the_mean_of_the_micro_batches_by_their_rows():
    def normalize(inputs):
        return nets.dense(sg.batch_norm(inputs.numbers, momentum=0.7, name="bn"), 1)

    model = fit(X, Y, sf.Network(normalize, **STEPS), workers=2)
    mean, variance = 0, 1
    for step, rows in enumerate(list_batches(len(X), **STEPS)):
        micro_batches = (step % 5 * 20 + np.arange(len(rows))) % 3
        within = sum(
            XS[rows[micro_batches == k]].var(0) * (micro_batches == k).mean() for k in range(3)
        )
        mean, variance = 0.7 * mean + 0.3 * XS[rows].mean(0), 0.7 * variance + 0.3 * within
    np.testing.assert_allclose(model.weights["bn_moving_mean"], mean, atol=1e-6)
    np.testing.assert_allclose(model.weights["bn_moving_var"], variance, atol=1e-6)


def test_a_loss_of_the_users_own_sees_the_labels_as_they_are():
    def constant(inputs):
        return nets.parameter("log_rate", (1,), nets.Constant(0)) + 0 * inputs["f0"]

    def poisson(scores, counts):
        return sg.exp(scores) - scores * sg.expand_dims(counts, 1)

    settings = sf.Network(constant, poisson, optimizer=nets.SGD(0.03), epochs=99, batch_size=90)
    np.testing.assert_allclose(np.exp(fit(X, Y, settings).predict(X[:1])), Y.mean(), 1e-5)


@pytest.mark.parametrize(
    ("init", "std"),
    [
        (nets.Normal(0.3), 0.3),
        (nets.Uniform(3), 3**0.5),
        (nets.Glorot(), (2 / 4 / 300) ** 0.5),
        (nets.He(), (2 / 4 / 100) ** 0.5),
    ],
)
def test_initializers_have_their_spread(init, std):
    values = init.draw((200, 100, 2, 2), key=5) / std
    kurtosis = 3 if isinstance(init, nets.Normal) else 1.8
    moments = [(values**n).mean() for n in (1, 2, 4)]
    np.testing.assert_allclose(moments, [0, 1, kurtosis], 0.03, 0.02)
