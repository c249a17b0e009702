"""Tables and checkpoints in S3, served by moto on loopback, behind a proxy that can fail."""

import gzip
import json
import os
import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pytest
from moto.server import ThreadedMotoServer

import stampflow as sf
from object_store import S3Proxy
from simulation import lose_a_worker
from stampflow.core import storage
from stampflow.tables.formats import parquet
from stampflow.tables.formats.listing import find_files
from support import SAMPLED, fit, for_label, make_table, write

pytestmark = pytest.mark.slow

TABLE = for_label(make_table(2000), "high")
#: With credentials and a region at hand, the AWS library has no reason to ask any other host.
SETTINGS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Bucket:
    def __init__(self, port, folder):
        self.proxy, self._folder = S3Proxy(port), folder
        self._direct = pyarrow.fs.S3FileSystem(
            endpoint_override=f"127.0.0.1:{port}",
            scheme="http",
            region="us-east-1",
            allow_bucket_creation=True,
        )
        self._direct.create_dir("bucket")

    def uri(self, key, user=""):
        query = f"endpoint_override=127.0.0.1:{self.proxy.server_port}&scheme=http&region=us-east-1"
        return f"s3://{user}bucket/{key}?{query}"

    def put(self, key, content, **options):
        """Store bytes, or a table in the format of the key's ending. Return the URI."""
        if isinstance(content, pa.Table):
            path = self._folder / f"t.{key.rpartition('.')[2]}"
            content = write(content, path, **options).read_bytes()
        with self._direct.open_output_stream(f"bucket/{key}", compression=None) as stream:
            stream.write(content)
        return self.uri(key)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in SETTINGS.items():
            patch.setenv(name, value)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            port = int(os.environ.get("STAMPFLOW_S3_PORT", server.get_host_and_port()[1]))
            bucket = Bucket(port, tmp_path_factory.mktemp("s3"))
            bucket.put("flights/1.csv", TABLE[:1200])
            bucket.put("flights/2.parquet", TABLE[1200:])
            yield bucket
            bucket.proxy.shutdown()
        finally:
            server.stop()


@pytest.fixture(autouse=True)
def proxy(bucket):
    bucket.proxy.reset()
    return bucket.proxy


@pytest.fixture(scope="module")
def wanted():
    return fit(TABLE, "high").fingerprint


def read_steps(log, name):
    events = map(json.loads, log.read_text().splitlines())
    return [event["step"] for event in events if event["event"] == name]


@pytest.mark.parametrize(("key", "workers"), [("flights", None), ("flights/*", 2)])
def test_a_table_in_s3_gives_the_model_of_the_same_rows_in_memory(bucket, wanted, key, workers):
    assert fit(bucket.uri(key), "high", workers=workers).fingerprint == wanted


def test_a_secret_key_needs_no_escapes_and_an_absent_key_is_named_without_it(bucket, wanted):
    assert fit(bucket.uri("flights", "KEY:hu/sh+x@"), "high").fingerprint == wanted
    with pytest.raises(sf.DataError, match="^there is no file or folder s3://bucket/trains$"):
        fit(bucket.uri("trains", "KEY:hu/sh+x@"), "high")


def test_names_and_globs_find_what_they_find_on_a_disk(bucket, tmp_path):
    names = ["a b", "é", "what?", "no#1", "at=00%3A00", "p0", "p1", "p2", "[x]", "u@v:w", "1+1"]
    paths = [f"{name}/{name}.csv" for name in names] + ["p0/in/p.csv", "p0/_x/p.csv", "p.csv"]
    for path in paths:
        write(TABLE[:1], tmp_path / "odd" / path)
        bucket.put(f"odd/{path}", b"x")
    globs = [
        "p[01]",
        "p[01]/*.csv",
        "p?/p?.csv",
        "**/p.csv",
        "**",
        "*/in",
        "a b/*",
        "*%3A*/*",
        "é/",
    ]
    for key in [*names, *paths, *globs]:
        remote = [file.path.partition("/odd/")[2] for file in find_files(bucket.uri(f"odd/{key}"))]
        local = [file.path.partition("/odd/")[2] for file in find_files(f"{tmp_path}/odd/{key}")]
        assert remote == local, key
    for escaped in ("odd/a%20b", "odd/a%20b/*.csv"):
        (file,) = find_files(bucket.uri(escaped))
        with file.open() as stream:
            assert (file.name, stream.read()) == ("s3://bucket/odd/a b/a b.csv", b"x")


@pytest.fixture(scope="module")
def wide():
    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.normal(size=50_000) for i in range(20)}
    return pa.table(columns | {"y": columns["x0"] > 0})


@pytest.mark.parametrize("name", ["t.parquet", "t.csv.gz"])
def test_10_mb_take_few_requests(bucket, proxy, wide, tmp_path, name):
    content, settings = wide, sf.BoostedTrees(rounds=1)
    if name.endswith(".gz"):
        content = gzip.compress(write(wide, tmp_path / "t.csv").read_bytes(), 1)
    model = fit(bucket.put(name, content, row_group_size=1300), "y", settings)
    assert len(proxy.requests) <= (23 if name == "t.parquet" else 50)
    assert model.fingerprint == fit(wide, "y", settings).fingerprint


@pytest.mark.parametrize("group_rows", [1300, 50_000])
def test_a_remote_file_is_fetched_a_part_at_a_time(bucket, proxy, wide, monkeypatch, group_rows):
    monkeypatch.setattr(parquet, "_FETCH_BYTES", 1 << 20)
    monkeypatch.setattr(storage, "_MOST_AHEAD_BYTES", 1 << 20)
    options = {"row_group_size": group_rows, "data_page_size": 1 << 16, "use_dictionary": False}
    (file,) = find_files(bucket.put("parts.parquet", wide, **options))
    (chunk,) = parquet.open_parquet(file).chunks
    assert pa.concat_tables(map(pa.table, chunk.parse(wide.column_names))) == wide
    assert max(size for *_, size in proxy.requests) <= 1 << 20


def test_many_files_are_opened_several_at_once(bucket, proxy, wanted):
    uris = [bucket.put(f"many/{i}.parquet", TABLE[i * 250 :][:250]) for i in range(8)]
    proxy.delay_s = 0.02
    for data in (bucket.uri("many"), uris):
        proxy.most_at_once = 0
        assert fit(data, "high").fingerprint == wanted
        assert proxy.most_at_once > 1


def test_a_file_that_is_sent_to_a_worker_retries(bucket, proxy):
    (file,) = pickle.loads(pickle.dumps(find_files(bucket.put("hello", b"hello"))))
    faults = {"HEAD": [503] * 4, "GET": [503] * 4}
    proxy.fault = lambda method, key: faults[method] and faults[method].pop()
    with file.open() as stream:
        assert stream.read() == b"hello"
    assert faults == {"HEAD": [], "GET": []}


def test_a_job_that_gives_up_on_its_store_saves_its_last_commit(bucket, proxy, wanted, tmp_path):
    def shut_out():
        proxy.fault = lambda method, key: 403

    keywords = {"checkpoint_dir": tmp_path / "run", "log": tmp_path / "log"}
    with pytest.raises(sf.DataError, match="cannot read s3://bucket/flights/"):
        lose_a_worker(bucket.uri("flights"), "high", 3, shut_out, **keywords)
    proxy.reset()
    assert fit(bucket.uri("flights"), "high", **keywords).fingerprint == wanted
    assert read_steps(tmp_path / "log", "resumed") == [3]


def test_an_object_that_is_overwritten_during_a_job_is_named(bucket):
    uri = bucket.put("changing.csv", TABLE)
    with pytest.raises(sf.DataError, match="s3://bucket/changing.csv has changed"):
        lose_a_worker(uri, "high", 3, lambda: bucket.put("changing.csv", TABLE[::-1]))


@pytest.mark.parametrize(
    "key", ["lake/t", "lake/t/*", "lake/t/k=1", "lake/t/k=1/0.parquet", "lake"]
)
def test_a_versioned_table_is_refused(bucket, key):
    bucket.put("lake/t/k=1/0.parquet", TABLE)
    bucket.put("lake/t/.hoodie/hoodie.properties", b"")
    with pytest.raises(sf.DataError, match="s3://bucket/lake/t holds a Hudi table"):
        fit(bucket.uri(key), "high")


def test_a_job_resumes_under_credentials_for_one_prefix(bucket, proxy, tmp_path):
    bucket.put("teams/ours/t.parquet", TABLE)
    proxy.fault = lambda method, key: None if key.startswith("teams/ours/") else 403
    data, longer = bucket.uri("teams/ours"), replace(SAMPLED, rounds=SAMPLED.rounds + 4)
    keywords = {"checkpoint_dir": bucket.uri("teams/ours/_run é#1"), "log": tmp_path / "log"}
    fit(data, "high", checkpoint_every=3, **keywords)
    model = fit(data, "high", longer, workers=2, **keywords)
    assert read_steps(tmp_path / "log", "resumed") == [SAMPLED.rounds]
    assert model.fingerprint == fit(TABLE, "high", longer).fingerprint
    assert any(status == 403 for _, _, status, _ in proxy.requests)
