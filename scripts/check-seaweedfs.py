"""Train from a real S3 server, with checkpoints on it, while it is killed and started again.

It needs `weed` on the path, which conda-forge has as `seaweedfs`. All traffic stays on loopback.
"""

import json
import os
import socket
import subprocess
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet

import stampflow as sf

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}


class Server:
    def __init__(self, folder):
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        listeners = {name: socket.create_server(("127.0.0.1", 0)) for name in names}
        ports = {name: listener.getsockname()[1] for name, listener in listeners.items()}
        for listener in listeners.values():
            listener.close()
        self.command = ["weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1"]
        self.command += ["-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
        self.command += ["-master.telemetry=false", "-s3.port.iceberg=0"]
        self.command += [f"-{name}={port}" for name, port in ports.items()]
        self.folder, self.url = folder, f"http://127.0.0.1:{ports['s3.port']}"

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self.command, cwd=self.folder, **quiet)

    def kill(self):
        self.process.kill()
        self.process.wait(60)


def upload(table, url):
    store = pyarrow.fs.S3FileSystem(endpoint_override=url, allow_bucket_creation=True)
    deadline = time.monotonic() + 60
    while True:
        try:
            store.create_dir("bucket")
            for part in range(4):
                rows = table[part * len(table) // 4 :][: len(table) // 4]
                pyarrow.parquet.write_table(rows, f"bucket/data/{part}.parquet", filesystem=store)
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def check(server, log):
    x = np.random.default_rng(0).normal(size=(20_000, 8))
    table = pa.table({f"f{i}": column for i, column in enumerate(x.T)} | {"y": x[:, 0] * x[:, 1]})
    upload(table, server.url)

    def restart(step, _losses):
        if step == 15:
            server.kill()
            threading.Timer(2, server.start).start()

    keywords = {"checkpoint_dir": "s3://bucket/run", "checkpoint_every": 10, "log": log}
    first = server.process.pid
    for rounds in (40, 60):
        trees = sf.BoostedTrees(rounds=rounds)
        model = sf.train("s3://bucket/data/", "y", trees, callbacks=restart, **keywords)
        assert model.fingerprint == sf.train(table, "y", trees, quiet=True).fingerprint
    events = [json.loads(line) for line in log.read_text().splitlines()]
    assert server.process.pid != first
    assert [event["step"] for event in events if event["event"] == "resumed"] == [40]
    saved = [event["step"] for event in events if event["event"] == "checkpointed"]
    print(f"The job outlived the restart, saved the steps {saved}, and resumed to the same model.")


def main():
    warnings.simplefilter("always")
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        os.environ |= KEYS | {"AWS_ENDPOINT_URL": server.url, "AWS_REGION": "us-east-1"}
        os.environ |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
        server.start()
        try:
            check(server, Path(folder, "log"))
        finally:
            server.kill()


if __name__ == "__main__":
    main()
