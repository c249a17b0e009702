"""Text is read as it was written, or the user is told which encoding was guessed."""

import random
import warnings

import pytest

import stampflow as sf
from support import fit

WESTERN = ["Zürich", "São Paulo", "Málaga", "café", "Århus", "£5", "€", "Peña", "°C", "à", "m²"]
OTHERS = {
    "cp1251": ["да", "нет", "Уфа", "м", "Москва"],
    "cp1250": ["Łódź", "Plzeň", "Győr"],
    "cp1253": ["Αθήνα", "Πάτρα"],
    "shift_jis": ["東京", "大阪"],
}
STUMP = sf.BoostedTrees(rounds=1, max_depth=1)


def save(path, words, encoding, n_plain_rows=0):
    """Write the words after some rows of ASCII, and return all the categories."""
    rows = ["Paris"] * n_plain_rows + [*words, "Paris"] * 6
    path.write_bytes(
        "".join(["city,y\n", *(f"{w},{i % 2}\n" for i, w in enumerate(rows))]).encode(encoding)
    )
    return set(rows)


def read_categories(path):
    """Return a file's categories, and the warnings of training and of predicting."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fit(path, "y", STUMP)
        model.predict(path), model.evaluate(path)
    told = [str(w.message) for w in caught if "--encoding" in str(w.message)]
    return set(model._schema.features[0].vocabulary.to_pylist()), told


@pytest.mark.parametrize("n_plain_rows", [0, 10_000])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
def test_unicode_and_windows_1252_need_no_keyword(tmp_path, encoding, n_plain_rows):
    rng = random.Random(0)
    pool = WESTERN if encoding == "cp1252" else [*WESTERN, "Ã©", "☃✈", *OTHERS["cp1251"], "東京"]
    for _ in range(8):
        wanted = save(
            tmp_path / "t.csv", rng.sample(pool, rng.randint(1, 3)), encoding, n_plain_rows
        )
        categories, told = read_categories(tmp_path / "t.csv")
        assert (categories, len(told)) == (wanted, 3 * (encoding == "cp1252"))


@pytest.mark.parametrize("encoding", OTHERS)
def test_other_code_pages_are_never_garbled_in_silence(tmp_path, encoding):
    path = tmp_path / "t.csv"
    for words in [*([word] for word in OTHERS[encoding]), OTHERS[encoding]]:
        wanted = save(path, words, encoding)
        try:
            told = read_categories(path)[1]
        except sf.DataError as error:
            told = [str(error)] * 3
        assert len(told) == 3
        assert all("t.csv" in text and "--encoding" in text for text in told)
        assert read_categories(sf.Files(path, encoding=encoding)) == (wanted, [])


def test_a_file_whose_parts_differ_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("stampflow.tables.formats.csv.CHUNK_BYTES", 50_000)
    plain = b"Paris,0\n" * 10_000
    parts = [b"city,y\n", "Zürich,1\n".encode(), "Zürich,1\n".encode("cp1252"), b""]
    (tmp_path / "t.csv").write_bytes(plain.join(parts))
    with pytest.raises(sf.DataError, match="parts of .*t.csv seem to be cp1252 and utf-8"):
        fit(tmp_path / "t.csv", "y", STUMP)


def test_utf_16_is_named_in_the_summary_of_columns(tmp_path, capsys):
    save(tmp_path / "t.csv", ["Zürich"], "utf-16")
    sf.train(tmp_path / "t.csv", "y", STUMP)
    assert "t.csv: it is read as utf-16" in capsys.readouterr().err
