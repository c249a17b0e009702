"""A CNN and an MLP on Fashion-MNIST (Zalando Research, MIT licence), read as a tensor column.

Needs Debian's package of the data: `apt-get install dataset-fashion-mnist`.
"""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa

import stampflow as sf
from stampflow import graph, nets

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(part):
    """Return the "train" or the "t10k" images, with their labels."""
    images, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{part}-{kind}-ubyte.gz").read_bytes()), "uint8")
        for kind in ("images-idx3", "labels-idx1")
    )
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(images[16:].reshape(-1, 1, 28, 28))
    return pa.table({"image": tensors, "label": labels[8:]})


def convolve(inputs):
    x = inputs["image"]
    for filters in (16, 32):
        x = graph.max_pool(nets.conv2d(x, filters, 3, "relu", padding=1, init=nets.He()), 2)
    x = graph.dropout(nets.dense(graph.flatten(x), 128, "relu"), 0.25)
    return nets.dense(x, inputs.n_outputs)


cnn = sf.Network(convolve, "multiclass", epochs=5, optimizer=nets.Adam(nets.Cosine(3e-3, 100)))
mlp = sf.MLP(objective="multiclass", hidden=(512, 256), optimizer=nets.Adam(nets.Cosine(1e-3)))

if __name__ == "__main__":
    training, test = read("train"), read("t10k")
    with sf.Cluster(workers=2) as cluster:
        for name, settings in (("MLP", mlp), ("CNN", cnn)):
            model = sf.train(training, "label", settings, cluster=cluster)
            print(f"{name}: test accuracy {model.evaluate(test)['accuracy']:.4f}")
