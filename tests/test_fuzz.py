"""A short run of the fuzzers. `scripts/fuzz.py` runs them for longer."""

import pytest

from fuzzing import READERS, run_case


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
def test_damaged_input_is_read_or_refused(reader, tmp_path):
    accepted = [run_case(reader, seed, tmp_path) for seed in range(120)]
    assert 0 < sum(accepted) < len(accepted)
