"""Faults at each step of the sharded accumulator's protocol."""

import copy
import threading

import numpy as np
import pytest

import stampflow as sf
from support import make_rows, make_sharded

ONES = np.arange(40), np.zeros((40, 2), int), np.ones(40), np.ones(40)


class DeathError(Exception):
    pass


def die():
    raise DeathError


def inject(target, method, fault):
    """Run `fault` just before the next call of a method. Returns a list that notes the firing."""
    fired = []

    def faulty(*arguments):
        delattr(target, method)
        fired.append(fault())
        return getattr(target, method)(*arguments)

    setattr(target, method, faulty)
    return fired


def test_slots_are_spread_over_all_owners():
    accumulator, _, owners = make_sharded(3, 0)
    accumulator.add(0, *ONES)
    sizes = [len(owner.collect("sums", None).table) for owner in owners]
    assert sum(sizes) == 40
    assert min(sizes) >= 5


@pytest.mark.parametrize("step", ["between owners", "before registering"])
def test_a_sender_that_dies_before_registering_leaves_no_trace(step):
    accumulator, coordinator, owners = make_sharded(3, 0)
    inject(*((owners[1], "stage") if step == "between owners" else (coordinator, "register")), die)
    with pytest.raises(DeathError):
        accumulator.add(0, *ONES, sender="task")
    assert owners[0]._shards["sums"].staged
    assert len(accumulator.serialize().gradients) == 0
    assert accumulator.add(0, *ONES, sender="task")
    assert accumulator.flush(0, 1).gradients.tolist() == [1.0] * 40
    assert not owners[0]._shards["sums"].staged


def test_a_sender_that_dies_after_registering_is_counted_whole():
    accumulator, _, owners = make_sharded(3, 0)
    inject(owners[1], "resolve", die)
    with pytest.raises(DeathError):
        accumulator.add(0, *ONES, sender="task")
    assert not accumulator.add(0, *ONES, sender="task")
    assert accumulator.flush(0, 1).gradients.tolist() == [1.0] * 40


@pytest.mark.parametrize("step", ["stage", "register", "resolve"])
def test_a_flush_in_the_middle_of_an_add_even_one_that_brings_the_stamp_back(step):
    accumulator, coordinator, owners = make_sharded(3, 0)
    target = coordinator if step == "register" else owners[1]
    fired = inject(target, step, lambda: [accumulator.flush(0, 1), accumulator.flush(1, 0)])
    accepted = accumulator.add(0, *ONES)
    assert accepted == (step == "resolve")
    assert [stats.gradients.tolist() for stats in fired[0]] == [[1.0] * 40 * accepted, []]
    assert len(accumulator.flush(0, 1).gradients) == 0


def test_a_retry_that_overtakes_its_first_try_counts_once():
    accumulator, coordinator, _ = make_sharded(2, 0)
    fired = inject(coordinator, "register", lambda: accumulator.add(0, *ONES, sender="task"))
    assert not accumulator.add(0, *ONES, sender="task")
    assert fired == [True]
    assert accumulator.flush(0, 1).gradients.tolist() == [1.0] * 40


def test_a_flush_that_an_owner_fails_never_leads_to_a_partial_sum():
    accumulator, _, owners = make_sharded(3, 0)
    accumulator.add(0, *ONES)
    saved = accumulator.serialize()
    inject(owners[2], "collect", die)
    with pytest.raises(DeathError):
        accumulator.flush(0, 1)
    with pytest.raises(sf.ClusterError, match="never returns a partial sum"):
        accumulator.flush(0, 1)
    accumulator.deserialize(saved)
    assert accumulator.flush(0, 1).gradients.tolist() == [1.0] * 40


def hold_first_batch(coordinator):
    """Return an event until which the first batch waits, so that the later adds gather."""
    is_free = threading.Event()
    inject(coordinator, "register", lambda: is_free.wait(60))
    return is_free


@pytest.mark.parametrize("shapes", [((), ()), ((2,), (2, 2))])
def test_adds_that_travel_together_are_judged_and_summed_as_local_ones_in_turn(shapes):
    accumulator, coordinator, _ = make_sharded(3, 0, *shapes)
    local, is_free = sf.accumulators.StatsAccumulator(0, *shapes), hold_first_batch(coordinator)
    rng, outcomes, expected = np.random.default_rng(0), [], []
    for seed in range(80):
        rows = make_rows(rng.choice([0, 5, 100, 20_000], p=[0.1, 0.4, 0.45, 0.05]), seed, *shapes)
        stamp, sender = int(rng.random() < 0.2), None if seed % 3 else int(rng.integers(8))
        outcomes.append(accumulator.add_async(stamp, *rows, sender=sender))
        expected.append(local.add_async(stamp, *rows, sender=sender).result())
        rows[2][:] = np.nan
    is_free.set()
    assert accumulator.serialize() == local.serialize()
    assert [outcome.result(0) for outcome in outcomes] == expected
    assert len(coordinator._rounds["sums"].registered) <= 2 < sum(expected) < 70


def test_a_batch_that_fails_counts_nothing_and_is_never_silent():
    accumulator, _, owners = make_sharded(3, 0)
    with pytest.raises(sf.DataError, match=r"hessians\[0\] holds inf"):
        accumulator.add_async(0, [0], [[0, 0]], [1.0], [np.inf])
    inject(owners[1], "stage", die)
    outcome = accumulator.add_async(0, *ONES, sender="task")
    with pytest.raises(DeathError):
        accumulator.flush(0, 1)
    assert isinstance(outcome.exception(), DeathError)
    accumulator.add_async(0, *ONES, sender="task")
    assert accumulator.flush(0, 1).gradients.tolist() == [1.0] * 40


def test_closing_frees_the_slots_and_ends_every_copy():
    accumulator, coordinator, owners = make_sharded(2, 0)
    other, saved = copy.copy(accumulator), accumulator.serialize()
    with accumulator:
        accumulator.add_async(0, *ONES)
    accumulator.close()
    for call in (
        lambda: other.add(0, *ONES),
        lambda: other.flush(0, 1),
        lambda: accumulator.add_async(0, *ONES),
        lambda: accumulator.deserialize(saved),
    ):
        with pytest.raises(sf.ClusterError, match="has been closed"):
            call()
    assert [coordinator._rounds, *(owner._shards for owner in owners)] == [{}] * 3
