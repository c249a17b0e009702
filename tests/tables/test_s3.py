"""Tables and checkpoints in S3, served by moto on loopback."""

import json
import os
from dataclasses import replace

import pyarrow.csv
import pyarrow.fs
import pyarrow.parquet
import pytest
from moto.server import ThreadedMotoServer

import stampflow as sf
from support import SAMPLED, fit, for_label, make_table

pytestmark = pytest.mark.slow

TABLE = for_label(make_table(2000), "high")
#: With credentials and a region at hand, the AWS library has no reason to ask any other host.
SETTINGS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture(scope="module")
def uri():
    """Turns a key into a URI, in a bucket that holds the table under `flights/`."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in SETTINGS.items():
            patch.setenv(name, value)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            port = server.get_host_and_port()[1]
            query = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
            s3, _ = pyarrow.fs.FileSystem.from_uri(f"s3://b?{query}&allow_bucket_creation=true")
            s3.create_dir("bucket")
            with s3.open_output_stream("bucket/flights/1.csv") as stream:
                pyarrow.csv.write_csv(TABLE[:1200], stream)
            pyarrow.parquet.write_table(TABLE[1200:], "bucket/flights/2.parquet", filesystem=s3)
            yield lambda key: f"s3://bucket/{key}?{query}"
        finally:
            server.stop()


@pytest.mark.parametrize(("key", "workers"), [("flights", None), ("flights/*", 2)])
def test_a_table_in_s3_gives_the_model_of_the_same_rows_in_memory(uri, key, workers):
    assert fit(uri(key), "high", workers=workers).fingerprint == fit(TABLE, "high").fingerprint


def test_an_absent_key_is_named(uri):
    with pytest.raises(sf.DataError, match="bucket/trains"):
        fit(uri("trains"), "high")


def test_a_job_resumes_from_a_checkpoint_in_s3(uri, tmp_path):
    log, longer = tmp_path / "log", replace(SAMPLED, rounds=SAMPLED.rounds + 4)
    fit(uri("flights"), "high", checkpoint_dir=uri("run"))
    model = fit(uri("flights"), "high", longer, workers=2, checkpoint_dir=uri("run"), log=log)
    events = map(json.loads, log.read_text().splitlines())
    assert [event["step"] for event in events if event["event"] == "resumed"] == [SAMPLED.rounds]
    assert model.fingerprint == fit(TABLE, "high", longer).fingerprint
