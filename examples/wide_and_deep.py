"""Late flights, by a linear model on categories and their pairs, plus an MLP.

Needs the demo extra.
"""

import stampflow as sf
from stampflow import graph, nets
from stampflow.demo import split_flights

CROSSED = [("month", "day"), ("origin", "dest"), ("carrier", "dest")]


def wide_and_deep(inputs):
    sizes = inputs.categories
    wide = sum(inputs.embed(column, 1, init=nets.Constant(0)) for column in sizes)
    for a, b in CROSSED:
        pairs = inputs[a] * sizes[b] + inputs[b]
        wide += nets.embedding(pairs, sizes[a] * sizes[b], 1, init=nets.Constant(0))
    deep = inputs.joined(embedding_width=8)
    for width in (128, 64):
        deep = graph.dropout(nets.dense(deep, width, "relu"), 0.1)
    return wide + nets.dense(deep, 1)


network = sf.Network(wide_and_deep, epochs=5, optimizer=nets.Adam(nets.Cosine(0.01)))

if __name__ == "__main__":
    training, held_out = split_flights()
    model = sf.train(training, "late", network, valid=held_out, categorical=["month", "day"])
    print(model.metrics)
