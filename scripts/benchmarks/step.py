"""A whole training step (forward, backward, Adam) beside PyTorch and JAX, on all cores.

Needs the peers: `.venv/bin/pip install -r scripts/network-requirements.txt`.
"""

import itertools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import torch
from harness import describe_machine, interleave_steps, report

import stampflow.graph as sg

MLPS = {
    "small": ((28, 128, 64, 2), 256),
    "medium": ((784, 512, 256, 10), 256),
    "large": ((1024, 1024, 1024, 10), 1024),
}
#: Two 3x3 convolutions, each with ReLU and 2x2 pooling, and then a dense layer.
CNN_FILTERS, CNN_BATCH = (16, 32), (128, 1, 28, 28)
RATE = 1e-3


def make_weights(shapes):
    """Return a weight and a bias per layer. Every contender starts from these."""
    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=s) / np.prod(s[1:]) ** 0.5, np.zeros(s[0])) for s in shapes]
    return [array.astype("float32") for layer in layers for array in layer]


def make_batches(shape, n_classes):
    """The labels keep changing. If they were learned by heart, the gradients would vanish."""
    rng = np.random.default_rng(1)
    data = [rng.standard_normal(shape, "float32") for _ in range(4)]
    return [(data[i % 4], rng.integers(0, n_classes, shape[0])) for i in range(256)]


def build_logits(x, weights, dense, convolve, relu):
    for i in range(0, len(weights), 2):
        w, b = weights[i : i + 2]
        if len(w.shape) == 4:
            x = convolve(x, w, b)
        else:
            x = dense(x, w, b)
            x = relu(x) if i + 2 < len(weights) else x
    return x


def with_stampflow(start, batches):
    weights = [sg.variable(f"w{i}", w.shape) for i, w in enumerate(start)]
    logits = build_logits(
        sg.variable("x"),
        weights,
        lambda x, w, b: sg.dense(x, weight=w, bias=b, flatten=True),
        lambda x, w, b: sg.max_pool(sg.relu(sg.conv2d(x, weight=w, bias=b, padding=1)), 2),
        sg.relu,
    )
    loss = sg.mean(sg.softmax_cross_entropy(logits, sg.variable("y", dtype="int64")))
    updates = [
        sg.adam_update(w, g, RATE) for w, g in zip(weights, sg.grad(loss, weights), strict=True)
    ]
    with sg.control_dependencies(updates):
        loss = sg.identity(loss)
    named = {w.name: value for w, value in zip(weights, start, strict=True)}
    executor = loss.simple_bind("null", x=batches[0][0].shape, **named)
    feed = itertools.cycle(batches)

    def step():
        x, y = next(feed)
        return float(executor.forward(True, x=x, y=y)[0])

    return step


def with_torch(start, batches, compiled):
    weights = [torch.tensor(w, requires_grad=True) for w in start]
    optimizer, functional = torch.optim.Adam(weights, RATE, fused=True), torch.nn.functional

    def find_loss(x, y, weights):
        logits = build_logits(
            x,
            weights,
            lambda x, w, b: functional.linear(x.flatten(1), w, b),
            lambda x, w, b: functional.max_pool2d(functional.conv2d(x, w, b, padding=1).relu(), 2),
            torch.relu,
        )
        return functional.cross_entropy(logits, y)

    torch.compiler.reset()
    find_loss = torch.compile(find_loss, dynamic=False) if compiled else find_loss
    feed = itertools.cycle([(torch.from_numpy(x), torch.from_numpy(y)) for x, y in batches])

    def step():
        optimizer.zero_grad()
        loss = find_loss(*next(feed), weights)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def with_jax(start, batches):
    """JAX gets the layouts that it is fastest in: channels last, and weights as (in, out)."""

    def convolve(x, w, b):
        layout = ("NHWC", "HWIO", "NHWC")
        y = jax.nn.relu(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout) + b)
        n, height, width, channels = y.shape
        return y.reshape(n, height // 2, 2, width // 2, 2, channels).max((2, 4))

    def dense(x, w, b):
        return (x.transpose(0, 3, 1, 2).reshape(len(x), -1) if x.ndim == 4 else x) @ w + b

    def find_loss(weights, x, y):
        logs = jax.nn.log_softmax(build_logits(x, weights, dense, convolve, jax.nn.relu))
        return -jnp.take_along_axis(logs, y[:, None], 1).mean()

    def advance(state, x, y):
        t, weights, means, squares = state
        loss, grads = jax.value_and_grad(find_loss)(weights, x, y)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)
        size, scale = RATE / (1 - 0.9**t), 1 / jnp.sqrt(1 - 0.999**t)
        weights = jax.tree.map(
            lambda w, m, v: w - size * m / (jnp.sqrt(v) * scale + 1e-8), weights, means, squares
        )
        return (t + 1, weights, means, squares), loss

    advance = jax.jit(advance, donate_argnums=0)
    weights = [jnp.array(w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T) for w in start]
    state = jnp.float32(1), weights, *([jnp.zeros_like(w) for w in weights] for _ in "mv")
    data = {id(x): jnp.array(np.moveaxis(x, 1, -1)) for x, _ in batches[:4]}
    feed = itertools.cycle([(data[id(x)], jnp.array(y)) for x, y in batches])

    def step():
        nonlocal state
        state, loss = advance(state, *next(feed))
        return float(loss)

    return step


def with_products_alone(start, batches):
    """The step's matrix products and nothing else, by NumPy's BLAS on its own threads."""
    rng, rows, products = np.random.default_rng(2), len(batches[0][0]), []
    for i, w in enumerate(start[::2]):
        g, x = (rng.standard_normal((rows, n), "float32") for n in w.shape)
        products += [(x, w.T), (g.T, x)] + [(g, w)] * (i > 0)
    products = [(a, b, a @ b) for a, b in products]
    return lambda: [np.matmul(a, b, out=out) for a, b, out in products]


def measure(title, weight_shapes, batch_shape):
    problem = make_weights(weight_shapes), make_batches(batch_shape, weight_shapes[-1][0])
    contenders = {
        "Stampflow": with_stampflow(*problem),
        "JAX jit": with_jax(*problem),
        "PyTorch eager": with_torch(*problem, compiled=False),
        "torch.compile": with_torch(*problem, compiled=True),
    }
    losses, notes = {}, {}
    for name, step in contenders.items():
        began = time.perf_counter()
        losses[name] = [step()]
        notes[name] = f"first step {time.perf_counter() - began:.1f} s"
        losses[name] += [step() for _ in range(4)]
        np.testing.assert_allclose(losses[name], losses["Stampflow"], 2e-3, err_msg=name)
    if len(batch_shape) == 2:
        contenders["Products alone"] = with_products_alone(*problem)
    report(title, interleave_steps(contenders), notes, unit="ms")


def main():
    describe_machine("numpy", "torch", "jax")
    selected = sys.argv[1:] or [*MLPS, "cnn"]
    for name, (widths, rows) in MLPS.items():
        if name in selected:
            shapes = [(after, before) for before, after in itertools.pairwise(widths)]
            measure(f"MLP {'-'.join(map(str, widths))}, batch {rows}", shapes, (rows, widths[0]))
    if "cnn" in selected:
        first, second = CNN_FILTERS
        shapes = [(first, 1, 3, 3), (second, first, 3, 3), (10, second * 7 * 7)]
        measure(f"CNN with {first} and {second} filters, batch {CNN_BATCH}", shapes, CNN_BATCH)


if __name__ == "__main__":
    main()
