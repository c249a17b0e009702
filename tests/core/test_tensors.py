"""Arrays and tables as Arrow buffers."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from stampflow.core.tensors import Parcel, hash_table, split_tensor, view_tensor


def test_a_tensor_is_viewed_without_a_copy_and_read_only():
    array = np.arange(12.0).reshape(3, 4)
    view = view_tensor(*split_tensor(array))
    np.testing.assert_array_equal(view, array)
    assert np.shares_memory(view, array)
    assert not view.flags.writeable


def test_objects_are_refused():
    with pytest.raises(TypeError, match="object"):
        split_tensor(np.array([None]))


def test_a_parcel_ships_only_its_own_rows_and_out_of_band():
    table = pa.table({"x": np.arange(100_000)})[500:510]
    buffers = []
    pickled = pickle.dumps(Parcel(table), 5, buffer_callback=buffers.append)
    assert len(pickled) + sum(buffer.raw().nbytes for buffer in buffers) < 1000
    assert len(buffers) == 1
    assert pickle.loads(pickled, buffers=buffers).table == table


def test_a_hash_follows_values_and_not_chunks():
    table = pa.table(
        {"s": ["ab", "c", "d"], "l": [[1.0], [2.0, 3.0], []], "b": [True, False, True]}
    )
    assert hash_table(pa.concat_tables([table[:1], table[1:]])) == hash_table(table)
    assert hash_table(table.set_column(0, "s", [["a", "bc", "d"]])) != hash_table(table)
