"""A small regression, and the batches in which a job sees it, for twins to train on."""

import numpy as np

import stampflow as sf
from stampflow.core.hashing import derive_key
from stampflow.nets.training.data_loader import permute

_rng = np.random.default_rng(0)
X = _rng.normal(3, 2, (90, 3))
Y = np.sin(X[:, 0]) * X[:, 1] + 10
#: The standardised inputs and labels.
XS, YS = (X - X.mean(0)) / X.std(0), (Y - Y.mean()) / Y.std()
START = {
    "first_weight": _rng.normal(size=(5, 3)) / 2,
    "first_bias": _rng.normal(size=5) / 2,
    "second_weight": _rng.normal(size=(1, 5)) / 2,
    "second_bias": np.zeros(1),
}
#: 50 steps, of which each epoch's last is short, in micro-batches of unequal size.
STEPS = {"epochs": 10, "batch_size": 20, "micro_batches": 3}


def build(inputs):
    return sf.nets.dense(sf.nets.dense(inputs.numbers, 5, "tanh", name="first"), 1, name="second")


def list_batches(n_rows, epochs, batch_size, micro_batches):
    """Return the rows of each step. An epoch's position `p` is from subset `p % micro_batches`."""
    shuffled = np.argsort(permute(derive_key(0, "lanes"), n_rows, range(n_rows)))
    batches = []
    for epoch in range(epochs):
        order = shuffled.copy()
        for micro_batch in range(micro_batches):
            subset = shuffled[micro_batch::micro_batches]
            order[micro_batch::micro_batches] = subset[
                permute(derive_key(0, "order", epoch, micro_batch), len(subset), range(len(subset)))
            ]
        assert sorted(order) == list(range(n_rows))
        batches += [order[start : start + batch_size] for start in range(0, n_rows, batch_size)]
    return batches
