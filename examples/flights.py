"""Train on a folder of Parquet files with early stopping, on two workers. Needs the demo extra."""

import tempfile
from pathlib import Path

import pyarrow.parquet

import stampflow as sf
from stampflow.demo import split_flights

training, held_out = split_flights()
trees = sf.BoostedTrees(rounds=60, learning_rate=0.3, subsample=0.8, early_stopping=5)

with tempfile.TemporaryDirectory() as folder, sf.Cluster(workers=2) as cluster:
    for part, start in enumerate(range(0, len(training), 100_000)):
        rows = training.slice(start, 100_000)
        pyarrow.parquet.write_table(rows, Path(folder) / f"part-{part}.parquet")
    model = sf.train(folder, label="late", model=trees, valid=held_out, cluster=cluster)

print(model, model.metrics)
