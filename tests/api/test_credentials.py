"""No message, traceback or saved file holds the credentials of a URI."""

import sys
import traceback

import pytest

import stampflow as sf
from stampflow.cli import main
from stampflow.core.errors import hide_credentials
from support import fit, for_label, make_table, write

TABLE = for_label(make_table(200), "high")
#: None of these names a store that could be contacted.
MISTYPED = [
    "s4://KEY:hush@bucket/path",
    "s4://KEY:ab/hush+c@bucket/a b",
    "s4://KEY:12/hush@bucket/path",
    "s4://KEY:a@hush@bucket/path",
    "s4://KEY:a hush@bucket/path",
    "s3:/KEY:hush@bucket/path",
    "s3//KEY:hush@bucket/path",
    "s3:KEY:hush@bucket/path",
    "://KEY:hush@bucket/path",
    "abs://box/path?sv=2024&sig=hush%3D",
    "s4://bucket/path?X-Amz-Credential=hush&X-Amz-Signature=hush",
]


@pytest.fixture(scope="module")
def model():
    return fit(TABLE, "high")


@pytest.mark.parametrize("uri", MISTYPED)
def test_no_traceback_shows_them(model, uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = [
        lambda: fit(uri, "high"),
        lambda: fit([sf.Files(uri)], "high"),
        lambda: fit(TABLE, "high", valid=uri),
        lambda: fit(TABLE, "high", checkpoint_dir=uri),
        lambda: model.predict(uri),
    ]
    if " hush" not in uri:  # Only what reads URIs can know where such a password ends.
        assert "hush" not in repr(sf.Files(uri))
        calls += [
            lambda: fit(TABLE, "high", checkpoint_dir=[uri]),
            lambda: fit(TABLE, "high", log=uri),
            lambda: fit(TABLE, "high", tensorboard=uri),
            lambda: fit(TABLE, "high", init_model=uri),
            lambda: model.save(uri),
            lambda: sf.load(uri),
        ]
    for call in calls:
        with pytest.raises(sf.StampflowError) as caught:
            call()
        assert "hush" not in "".join(traceback.format_exception(caught.value))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words",
    [
        "train URI --label high --out m",
        "train t.csv --label high --out URI",
        "train t.csv --label high --out m --config URI",
        "inspect m URI",
    ],
)
def test_no_command_prints_them(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write(TABLE, tmp_path / "t.csv").parent)
    monkeypatch.setattr(sys, "argv", ["stampflow", *words.replace("URI", MISTYPED[0]).split()])
    with pytest.raises(SystemExit):
        main()
    output = "".join(capsys.readouterr())
    assert "bucket" in output
    assert "hush" not in output


@pytest.mark.parametrize(
    "text",
    ["s3://bucket/a@b.csv?region=x", "at 12:30 from a@b.org", "/data/t=00:00/u@v.csv", "[::1]:80"],
)
def test_other_text_stays(text):
    assert hide_credentials(text) == text
