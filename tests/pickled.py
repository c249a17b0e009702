"""The objects of `saved/pickles-v1.pickle`, which version 0.1.0 wrote by running this file."""

import pickle
import sys

import numpy as np

import stampflow as sf
import stampflow.graph as sg
from stampflow import nets, sklearn

X = np.sin(np.arange(180.0)).reshape(60, 3)
Y = X[:, 0] - X[:, 1] * X[:, 2]


def logistic(label, score):
    return sg.softplus(score) - label * score


def linear(inputs):
    return nets.dense(inputs.joined(), inputs.n_outputs)


def make_objects():
    """Return one object of each public class that users may have stored."""
    trees, custom = (
        sf.BoostedTrees(rounds=2, max_depth=2),
        sf.BoostedTrees(objective=logistic, rounds=1),
    )
    small = {"hidden": (2,), "epochs": 1}
    network = sf.train(X, Y, sf.Network(linear, epochs=1), quiet=True)
    accumulator = sf.accumulators.StatsAccumulator(1)
    accumulator.add(1, [0], [[1, 0]], [0.5], [2.0])
    return {
        "trees": sf.train(X, Y > 0, trees, quiet=True),
        "trees with a loss": sf.train(X, Y > 0, custom, quiet=True),
        "network": network,
        "cross-validation": sf.cross_validate(X, Y, trees, folds=2, quiet=True),
        "tree classifier": sklearn.BoostedTreesClassifier(rounds=2).fit(X, Y > 0),
        "tree regressor": sklearn.BoostedTreesRegressor(rounds=2, objective="huber").fit(X, Y),
        "mlp classifier": sklearn.MLPClassifier(optimizer=nets.SGD(), **small).fit(X, Y > 0),
        "mlp regressor": sklearn.MLPRegressor(**small).fit(X, Y),
        "unfitted": sklearn.BoostedTreesRegressor(max_leaves=5),
        "default settings": sf.BoostedTrees(),
        "depth given": sf.BoostedTrees(max_depth=6, monotone={"a": 1}, class_weight="balanced"),
        "settings with a loss": custom,
        "mlp settings": sf.MLP(optimizer=nets.AdamW(nets.Cosine(0.1, floor=0.1)), **small),
        "saved network settings": pickle.loads(pickle.dumps(network)).settings,
        "optimizers": [
            nets.Adam(nets.Warmup(0.1, 3)),
            nets.Adamax(nets.StepDecay(0.1, every_epochs=2)),
            nets.Adadelta(),
        ],
        "initializers": [
            nets.He(),
            nets.Glorot(),
            nets.Normal(),
            nets.Uniform(1),
            nets.Constant(1),
        ],
        "symbol": sg.dense(sg.variable("x", (None, 3)), 2, name="layer"),
        "files": sf.Files("a.csv", delimiter=";", missing=["?"], keep_blank_rows=False),
        "stats": accumulator.serialize(),
        "error": sf.WorkerLostError("it died", 2),
    }


if __name__ == "__main__":
    with open(sys.argv[1], "wb") as file:
        pickle.dump({name: pickle.dumps(value) for name, value in make_objects().items()}, file)
