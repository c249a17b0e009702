"""Seeded fuzzing of the readers. A case may succeed or raise a Stampflow error, and no more."""

import copy
import functools
import gzip
import io
import json
import random
import struct
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

import stampflow as sf
from stampflow.core.archive import Archive, encode_archive
from stampflow.tables.formats import csv

SAVED = Path(__file__).parent / "saved"
_STUMP = sf.BoostedTrees(rounds=1, max_depth=2, min_child_weight=0)
_SNIPPETS = [
    *b'" "" , ; | : # . - + e { } [ ] \\ / 0 NA nan inf true null qid: 1,5 1.234 sep=; a y'.split(),
    *(
        b"\n",
        b"\r",
        b"\r\n",
        b"\t",
        b" ",
        b"\0",
        b"\xff\xfe",
        b"\xef\xbb\xbf",
        b"\xe9",
        b"\xc3\xa9",
    ),
    *(b"31/02/2024", b"1/2/03", b"12:61", b"9" * 25, b"\\ud800", b"[" * 3000, b"\xff" * 8, b",,,,"),
]
_ODD = [None, True, -1, 0, 1, 2, 7, 255, 2**31, 2**63, 10**30, 0.5, 1e308, "", "x", [], [[]], {}]
_TABLES = {
    "csv": [
        b'a,b,c,y\n1.5,"x,\ny",2024-01-31,no\n2,z,2024-02-01 10:00,yes\n,NA,,no\n4,z,,yes\n',
        b"Title;;\r\n\r\na;c;y\r\n1.234,5;31.01.2024;0\r\n7,25;1.2.2024 1:05 PM;1\r\n;;\r\n",
        b"y\tb\n1\ttrue\n2.5\tFALSE\n3\ttrue\n",
    ],
    "jsonl": [
        b'{"a":1,"b":"x","c":"2024-01-31","y":0}\n{"a":2.5,"b":null,"y":1}\n{"a":"3","y":1}\n'
    ],
    "libsvm": [b"+1 qid:1 1:0.5 3:2 # note\n-1 qid:1 2:1e3\n1 qid:2\n-1 qid:2 3:1 1:7\n"],
}
_OPTIONS = [
    *[{}] * 24,
    *({"decimal": ","}, {"thousands": " "}, {"date_order": "mdy"}, {"date_order": "ymd"}),
    *({"header": False}, {"header": True}, {"skip_rows": 1}, {"delimiter": " "}),
    *({"encoding": "utf-16"}, {"encoding": "cp1251"}, {"encoding": "shift_jis"}),
    *({"missing": ["1", "x"]}, {"keep_blank_rows": True}, {"fill_absent": True}),
]


def damage_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 3])):
        at, length = rng.randrange(len(data) + 1), rng.choice([0, 1, 1, 2, 8])
        source = rng.randrange(len(data) + 1)
        new = [b"", rng.choice(_SNIPPETS), rng.randbytes(length), data[source : source + 20]]
        data[at : at + length] = rng.choices(new, [2, 5, 2, 1])[0]
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def damage_json(rng, document):
    """Return a copy in which one value is gone, odd, or taken from elsewhere in it."""
    document = copy.deepcopy(document)

    def list_places(holder):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                yield from list_places(holder[key])

    if places := list(list_places(document)):
        (holder, key), (other, its_key) = rng.choices(places, k=2)
        if (dice := rng.random()) < 0.1:
            del holder[key]
        elif dice < 0.5 and type(holder[key]) in (int, float):
            holder[key] += rng.choice([-2, -1, 1, 2, 100])
        else:
            holder[key] = copy.deepcopy(other[its_key] if dice < 0.6 else rng.choice(_ODD))
    return document


@functools.cache
def _train_on(format, folder):
    (folder / "clean").write_bytes(_TABLES[format][0])
    return sf.train(folder / "clean", "label" if format == "libsvm" else "y", _STUMP, quiet=True)


def fuzz_table(format, rng, folder):
    data, path = damage_bytes(rng, rng.choice(_TABLES[format])), folder / "table"
    path.write_bytes(gzip.compress(data) if rng.random() < 0.1 else data)
    files = sf.Files(path, format=rng.choice([None, format]), **rng.choice(_OPTIONS))
    with mock.patch.object(csv, "CHUNK_BYTES", rng.choice([37, 1 << 20])):
        if rng.random() < 0.3:
            _train_on(format, folder).predict(files, threads=1)
        else:
            label = "label" if format == "libsvm" else "y"
            sf.train(files, label, _STUMP, threads=1, quiet=True).evaluate(files, threads=1)


@functools.cache
def _make_models():
    rng = np.random.default_rng(0)
    x, k = rng.normal(size=60), rng.choice(list("abcdef"), 60)
    table, labels = pa.table({"x": x, "k": k}), (x > 0) + 1 * (k < "c")
    trees = sf.BoostedTrees(objective="multiclass", rounds=2, max_depth=2, max_bins=4)
    net = sf.MLP(objective="multiclass", hidden=(3,), epochs=1, embedding_width=2)
    models = (sf.train(table, labels, settings, quiet=True) for settings in (trees, net))
    return table, labels, [model._to_archive() for model in models]


def _damage_archive(rng, archive):
    """Unlike a stray byte, this keeps the checksums right, so the contents must be checked."""
    info, tables = {**archive.info, "fingerprint": "any"}, dict(archive.tables)
    name = rng.choice(sorted(tables))
    if rng.random() < 0.4:
        return Archive("model", damage_json(rng, json.loads(json.dumps(info))), tables)
    rows = tables[name].to_pylist()
    if name == "graph":
        rows = [{"json": json.dumps(damage_json(rng, json.loads(rows[0]["json"])))}]
    else:
        rows = damage_json(rng, rows)
    try:
        tables[name] = pa.Table.from_pylist(rows, tables[name].schema)
    except (pa.ArrowException, AttributeError, LookupError, OverflowError, TypeError):
        tables[name] = tables[name][:-1]
    return Archive("model", info, tables)


def fuzz_archive(rng, folder):
    table, labels, archives = _make_models()
    archive, file, is_forged = rng.choice(archives), io.BytesIO(), rng.random() < 0.8
    encode_archive(file, _damage_archive(rng, archive) if is_forged else archive)
    data = file.getvalue()
    (folder / "model").write_bytes(data if is_forged else damage_bytes(rng, data))
    with mock.patch.object(sf.Model, "fingerprint", "any" if is_forged else sf.Model.fingerprint):
        model = sf.load(folder / "model")
        json.dumps(model.inspect())
        model.predict(table, threads=1)
        model.evaluate(table, labels, threads=1)


_MXNET = {
    "nodes": [
        *({"op": "null", "name": name, "inputs": []} for name in ("x", "w", "b")),
        {
            "op": "FullyConnected",
            "name": "fc",
            "attrs": {"num_hidden": "4"},
            "inputs": [[0, 0, 0], [1, 0, 0], [2, 0, 0]],
        },
        {"op": "Reshape", "name": "r", "attrs": {"shape": "(0, 2, -1)"}, "inputs": [[3, 0, 0]]},
    ],
    "arg_nodes": [0, 1, 2],
    "heads": [[4, 0, 0]],
    "attrs": {"mxnet_version": ["int", 10901]},
}


def fuzz_graph(rng, folder):
    document = rng.choice([json.loads((SAVED / "graph-v1.json").read_text()), _MXNET])
    if rng.random() < 0.8:
        text = json.dumps(damage_json(rng, document))
    else:
        text = damage_bytes(rng, json.dumps(document).encode())
    symbol = sf.graph.from_json(text)
    sf.graph.from_json(symbol.to_json())
    symbol.infer_shape(x=(3, 2))


def fuzz_params(rng, folder):
    array = struct.pack("<IiI2q3i6f", 0xF993FAC9, 0, 2, 2, 3, 1, 0, 0, *range(6))
    names = struct.pack("<2Q5sQ1s", 2, 5, b"arg:w", 1, b"b")
    data = bytearray(struct.pack("<3Q", 0x112, 0, 2) + array * 2 + names)
    data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 127, 128, 255])
    (folder / "params").write_bytes(damage_bytes(rng, data) if rng.random() < 0.5 else data)
    sf.graph.load_params(folder / "params")


READERS = {
    **{format: functools.partial(fuzz_table, format) for format in _TABLES},
    "archive": fuzz_archive,
    "graph": fuzz_graph,
    "params": fuzz_params,
}


def run_case(reader, seed, folder):
    """Return whether the input was accepted."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sf.StampflowWarning)
        try:
            READERS[reader](random.Random(seed), folder)
        except sf.StampflowError:
            return False
        except Exception as error:
            error.add_note(f"Repeat it with: scripts/fuzz.py {reader} --first {seed} --cases 1")
            raise
    return True
