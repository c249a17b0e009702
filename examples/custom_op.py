"""An activation of your own, which the workers get with the graph. From the command line:

stampflow train DATA --label COL --out MODEL --workers 2 --model examples/custom_op.py:network
stampflow predict MODEL DATA --out FILE --ops examples/custom_op.py
"""

import numpy as np

import stampflow as sf
from stampflow import graph, nets


@graph.register_op("softsign")
class Softsign(graph.ElementwiseOp):
    source = "{0} / ({T}(1) + abs({0}))"

    def kernel(self, x):
        return x / (1 + np.abs(x))

    def partials(self, g, y, x):
        return g * (1 - abs(y)) ** 2


def build(inputs):
    hidden = nets.dense(inputs.joined(), 64, lambda x: graph.apply(Softsign(), x))
    return nets.dense(hidden, inputs.n_outputs)


network = sf.Network(build, epochs=20, batch_size=64, micro_batches=2, optimizer=nets.Adam(0.01))

if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(2000, 2))
    labels = x[:, 0] * x[:, 1] > 0
    with sf.Cluster(workers=2) as cluster:
        model = sf.train(x, labels, network, cluster=cluster)
    assert model.fingerprint == sf.train(x, labels, network).fingerprint
    print(model.metrics)
