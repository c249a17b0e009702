"""`load_params`, on bytes that are laid out here."""

import struct
import tracemalloc

import numpy as np
import pytest

from stampflow.core.errors import ArchiveError
from stampflow.graph import load_params

V1, V2, V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
DTYPES = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]
MATRIX = np.arange(6, dtype="float32").reshape(2, 3)


def header(shape, code=0, mark=V2):
    start = {None: b"", V1: struct.pack("<I", V1)}.get(mark, struct.pack("<Ii", mark or 0, 0))
    sizes = struct.pack(f"<I{len(shape)}{'q' if mark else 'I'}", len(shape), *shape)
    return start + sizes + struct.pack("<3i", 2, 1, code)


def record(array, mark=V2):
    return header(array.shape, DTYPES.index(array.dtype.name), mark) + array.tobytes()


def pack(records, names):
    texts = [struct.pack("<Q", len(name)) + name for name in names]
    start = struct.pack("<3Q", 0x112, 0, len(records))
    return b"".join([start, *records, struct.pack("<Q", len(names)), *texts])


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "net.params").write_bytes(data)
        return load_params(tmp_path / "net.params")

    return read


@pytest.mark.parametrize("mark", [None, V1, V2, V3])
def test_every_layout_and_dtype(read, mark):
    arrays = {dtype: MATRIX.astype(dtype) for dtype in DTYPES}
    params = read(pack([record(x, mark) for x in arrays.values()], [n.encode() for n in arrays]))
    assert list(params) == DTYPES
    for name, array in params.items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
        assert array.flags.writeable
        assert array.flags.aligned


def test_only_a_leading_prefix_is_stripped(read):
    names = [b"arg:w", b"aux:mean", b"arg:aux:x", b"net.0:arg:", "é".encode()]
    params = read(pack([record(MATRIX)] * 5, names))
    assert list(params) == ["w", "mean", "aux:x", "net.0:arg:", "é"]


def test_arrays_without_names_are_numbered(read):
    assert list(read(pack([record(MATRIX)] * 2, []))) == ["0", "1"]
    assert read(pack([], [])) == {}


def test_rank_zero_is_a_scalar_only_in_numpy_mode(read):
    placeholders = [struct.pack("<Iii", V2, 0, 0), struct.pack("<Iii", V3, 0, -1), bytes(4)]
    scalar, empty = np.array(7, "int32"), np.zeros((0, 3), "float32")
    params = read(pack([*placeholders, record(scalar, V3), record(empty, V3)], []))
    assert [x.shape for x in params.values()] == [(0,), (0,), (0,), (), (0, 3)]
    assert params["3"] == 7


def test_a_file_cut_anywhere_is_truncated(read):
    data = pack([record(MATRIX), record(MATRIX, None)], [b"arg:a", b"aux:b"])
    for length in range(len(data)):
        with pytest.raises(ArchiveError, match=r"net\.params.*truncated"):
            read(data[:length])


DAMAGED = [
    (b'{"nodes": []}', "not an MXNet parameter file"),
    (pack([record(MATRIX, V3 + 1)], []), "array 0: its format, 0xf993facb, is newer"),
    (pack([record(MATRIX), struct.pack("<Ii", V2, 1)], []), "array 1: sparse"),
    (pack([header((1,), code=12) + bytes(2)], []), "dtype, number 12"),
    (pack([header((1,), code=-1)], []), "dtype, number -1"),
    (pack([header((-2, -3)) + bytes(24)], []), r"shape \(-2, -3\)"),
    (pack([header((0, 2**62, 2**62), mark=V3)], []), "no array has the shape"),
    (pack([header((2**28,))], []), "truncated"),
    (pack([header((2**62, 4))], []), "truncated"),
    (pack([struct.pack("<I", 2**31)], []), "rank 2147483648"),
    (struct.pack("<3Q", 0x112, 0, 2**60), "truncated"),
    (pack([record(MATRIX)], [])[:-8] + struct.pack("<2Q", 1, 2**63), "truncated"),
    (pack([record(MATRIX)], [b"a", b"b"]), "2 names for 1 arrays"),
    (pack([record(MATRIX)] * 2, [b"arg:a", b"aux:a"]), "two arrays are named 'a'"),
    (pack([record(MATRIX)], [b"\xff"]), "not UTF-8"),
    (pack([record(MATRIX)], [b"a"]) + b"xy", "2 bytes follow"),
]


@pytest.mark.parametrize(("data", "message"), DAMAGED, ids=[message for _, message in DAMAGED])
def test_damage_is_named_and_allocates_nothing(read, data, message):
    tracemalloc.start()
    try:
        with pytest.raises(ArchiveError, match=message):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_a_missing_file(tmp_path):
    with pytest.raises(ArchiveError, match="cannot read"):
        load_params(tmp_path / "absent.params")
