"""A whole `train` of an MLP from arrays in memory, beside the same fit in JAX, on all cores.

Each contender standardises the features, shuffles the rows in every epoch, trains with Adam, and
measures its loss on the training rows. Needs JAX, of scripts/network-requirements.txt.
"""

import argparse
import itertools
import os
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from fit import fashion, generated
from harness import describe_machine, interleave, report
from peers import loss

import stampflow as sf

RATE = 1e-3
#: Each workload's maker, hidden widths, batch size and epochs.
WORKS = {
    "fashion": (fashion, (512, 256), 256, 3),
    "narrow": (partial(generated, 200_000, 28), (256, 256), 256, 3),
    "wide": (partial(generated, 100_000, 200), (384, 256, 128), 512, 3),
}


def fit_stampflow(x, y, n_classes, hidden, batch_size, epochs):
    settings = sf.MLP(
        objective="binary" if n_classes == 2 else "multiclass",
        hidden=hidden,
        batch_size=batch_size,
        epochs=epochs,
        optimizer=sf.nets.Adam(RATE),
    )
    return sf.train(x, y, settings, threads=os.cpu_count(), quiet=True).predict_proba


@jax.jit
def standardise(x, center, scale):
    return (x - center) / jnp.where(scale > 0, scale, 1)


def find_logits(layers, x):
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def find_loss(logits, y):
    if logits.shape[1] == 1:
        return (jax.nn.softplus(logits[:, 0]) - y * logits[:, 0]).mean()
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()


@partial(jax.jit, donate_argnums=0)
def take_step(state, x, y, rows):
    t, layers, means, squares = state
    x, y = x[rows], y[rows]
    batch_loss, grads = jax.value_and_grad(lambda p: find_loss(find_logits(p, x), y))(layers)
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
    squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)
    size, scale = RATE / (1 - 0.9**t), 1 / jnp.sqrt(1 - 0.999**t)
    layers = jax.tree.map(
        lambda w, m, v: w - size * m / (jnp.sqrt(v) * scale + 1e-8), layers, means, squares
    )
    return (t + 1, layers, means, squares), batch_loss


def loop_steps(state, x, y, batches):
    """Nothing waits for a step's loss, so Python runs ahead of the steps."""
    for rows in batches:
        state, _ = take_step(state, x, y, rows)
    return state


@partial(jax.jit, donate_argnums=0)
def scan_steps(state, x, y, batches):
    return jax.lax.scan(lambda state, rows: take_step(state, x, y, rows), state, batches)[0]


@jax.jit
def measure(layers, x, y):
    logits = find_logits(layers, x)
    guesses = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(1)
    return find_loss(logits, y), (guesses == y).mean()


def fit_jax(take_steps, x, y, n_classes, hidden, batch_size, epochs):
    """The table stays in JAX's memory, and the compiled step gathers its own rows."""
    rng, x, y = np.random.default_rng(0), jnp.asarray(x), jnp.asarray(y, jnp.int32)
    moments = x.mean(0), x.std(0)
    x = standardise(x, *moments)
    widths = x.shape[1], *hidden, 1 if n_classes == 2 else n_classes
    layers = [
        (jnp.float32(rng.uniform(-1, 1, shape) * (6 / sum(shape)) ** 0.5), jnp.zeros(shape[1]))
        for shape in itertools.pairwise(widths)
    ]
    state = jnp.float32(1), layers, *(jax.tree.map(jnp.zeros_like, layers) for _ in "mv")
    for _ in range(epochs):
        whole, rest = np.split(np.int32(rng.permutation(len(x))), [len(x) - len(x) % batch_size])
        state = take_steps(state, x, y, whole.reshape(-1, batch_size))
        state = take_step(state, x, y, rest)[0] if len(rest) else state
    layers = state[1]
    jax.block_until_ready(measure(layers, x, y))

    def predict(rows):
        logits = find_logits(layers, standardise(rows, *moments))
        return np.float64(
            jax.nn.sigmoid(logits[:, 0]) if n_classes == 2 else jax.nn.softmax(logits)
        )

    return predict


FITS = {
    "Stampflow": fit_stampflow,
    "JAX, a jitted step": partial(fit_jax, loop_steps),
    "JAX, a jitted epoch": partial(fit_jax, scan_steps),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore", sf.StampflowWarning)
    describe_machine("jax")
    for work in options.works:
        make, hidden, batch_size, epochs = WORKS[work]
        x, y, held_x, held_y = make()
        n_classes = len(np.unique(y))
        fits = {
            name: partial(fit, x, y, n_classes, hidden, batch_size) for name, fit in FITS.items()
        }
        for fit in fits.values():  # JAX compiles for the table's own shape.
            fit(1)
        contenders = {name: partial(fit, epochs) for name, fit in fits.items()}
        times, predictors = interleave(contenders, options.repeats)
        notes = {
            name: f"held-out log loss {loss(held_y, predict(held_x), n_classes):.4f}"
            for name, predict in predictors.items()
        }
        shape = f"{x.shape[0]:,} x {x.shape[1]}, layers of {hidden}"
        report(f"{work}: {shape}, batch {batch_size}, {epochs} epochs", times, notes)


if __name__ == "__main__":
    main()
