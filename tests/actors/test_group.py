"""Messages, collectives, deadlines and stamps, on every link."""

import gc
import os
import threading

import numpy as np
import pytest

from stampflow.accumulators.exchange import Exchange
from stampflow.core.errors import DataError, LinkError
from stampflow.core.group import QUEUE_MESSAGES
from support import LINKS, run_ranks, wait_until

pytestmark = pytest.mark.parametrize("link", LINKS)

ARRAYS = [
    np.array(7, np.int16),
    np.empty((0, 3)),
    np.array([True, False]),
    np.arange(24, dtype=np.float32).reshape(2, 3, 4).transpose(2, 0, 1),
    np.arange(2049, dtype=np.uint8),
    np.arange(3_000_000, dtype=np.int64),
    np.arange(9000, dtype=np.float16),
]


def test_arrays_arrive_whole_and_stay_valid_while_later_ones_do(link):
    def talk(group):
        for stamp, array in enumerate(ARRAYS * 2):
            sent = array.copy(order="K")
            group.send(1 - group.rank, stamp, sent)
            sent[...] = 0  # The sender may reuse its array at once.
        return [group.receive(1 - group.rank, stamp) for stamp in range(2 * len(ARRAYS))]

    for received in run_ranks(2, talk, link):
        for actual, expected in zip(received, ARRAYS * 2, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
            assert not actual.flags.writeable


@pytest.mark.parametrize("size", [1, 2, 3])
def test_collectives_match_numpy(link, size):
    values = np.random.default_rng(0).integers(-(2**60), 2**60, (size, 5, 1001))

    def collect(group):
        rank, equal, exchange = group.rank, np.testing.assert_array_equal, Exchange(group, 1)
        parts = exchange.all_to_all([np.full(peer, rank) for peer in range(size)])
        assert [part.tolist() for part in parts] == [[peer] * rank for peer in range(size)]
        equal(exchange.all_gather(values[rank]), values)
        equal(exchange.max(values[rank]), values.max(axis=0))
        equal(exchange.reduce_scatter(list(values[rank, :size].copy())), values.sum(axis=0)[rank])
        equal(exchange.sum(values[rank].T), values.sum(axis=0).T, strict=True)
        equal(exchange.sum(np.array(rank)), sum(range(size)))
        equal(exchange.sum_floats([np.array([1e30, rank, -1e30])]), [sum(range(size))])
        assert exchange.next_stamp() == 8 or size == 1
        return rank

    assert run_ranks(size, collect, link) == list(range(size))


def test_a_collective_waits_for_every_rank(link):
    arrived = []

    def meet(group):
        if group.rank == 2:
            wait_until(lambda: len(arrived) == 2)
        arrived.append(group.rank)
        Exchange(group, 1).all_gather(np.empty(0))
        return len(arrived)

    assert run_ranks(3, meet, link) == [3, 3, 3]


def test_early_messages_are_queued_and_old_ones_dropped(link):
    def talk(group):
        if group.rank == 0:
            for value, (stamp, tag) in enumerate([(6, 0), (4, 0), (5, 1), (5, 0), (5, 0), (7, 0)]):
                group.send(1, stamp, np.array(value), tag)
            return None
        actual = [int(group.receive(0, *key)) for key in [(5, 0), (5, 1), (6, 0), (7, 0)]]
        return actual, group._pending[0]

    assert run_ranks(2, talk, link)[1] == ([3, 2, 0, 5], [])


def test_early_messages_are_bounded_by_an_error_and_not_by_loss(link):
    def talk(group):
        if group.rank == 1:
            with pytest.raises(LinkError, match="later messages instead"):
                group.receive(0, 1)
            return [int(group.receive(0, 2 + i)) for i in range(QUEUE_MESSAGES + 1)]
        return [group.send(1, 2 + i, np.array(i)) for i in range(QUEUE_MESSAGES + 1)]

    assert run_ranks(2, talk, link)[1] == list(range(QUEUE_MESSAGES + 1))


def test_both_directions_have_a_deadline(link):
    def flood(group):
        for stamp in range(20_000):
            group.send(1, stamp, np.zeros(4096))

    def wait(group):
        if group.rank == 0:
            with pytest.raises(
                LinkError, match="receive from worker 1.*nothing happened for 0.3 s"
            ):
                group.receive(1, 0)
            with pytest.raises(LinkError, match="send to worker 1.*nothing happened for 0.3 s"):
                flood(group)
        return True

    assert run_ranks(2, wait, link, timeout_s=0.3) == [True, True]


@pytest.mark.parametrize("closed_by", ["peer", "own thread"])
def test_closing_wakes_a_waiting_rank(link, closed_by):
    def wait(group):
        if group.rank == (1 if closed_by == "peer" else 0):
            threading.Timer(0.1, group.close).start()
        if group.rank == 0:
            with pytest.raises(
                LinkError, match="worker 0 could not receive from worker 1"
            ) as caught:
                group.receive(1, 0)
            return str(caught.value)
        return None

    assert "closed" in run_ranks(2, wait, link)[0]


def test_unlike_shapes_and_overflows_are_not_summed(link):
    def reduce(group):
        with pytest.raises(DataError, match=r"added shape \(.,\) to sums of \(.,\)"):
            Exchange(group, 0).sum(np.zeros(1 + group.rank))
        with pytest.raises(DataError, match="overflow"):
            Exchange(group, 1).sum(np.array([2**62]))
        return True

    assert all(run_ranks(2, reduce, link))


def test_a_closed_mesh_leaves_no_descriptor_or_thread(link):
    def count():
        gc.collect()
        ours = [thread for thread in threading.enumerate() if link in thread.name]
        return len(os.listdir("/proc/self/fd")) + len(ours)

    def talk(group):
        return [Exchange(group, stamp).sum(np.ones(1000 * stamp)) for stamp in range(1, 50)]

    run_ranks(3, talk, link)
    before = count()
    for _ in range(3):
        run_ranks(3, talk, link)
    assert wait_until(lambda: count() <= before, 20)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_large_lent_parts_are_summed_in_place(link, size):
    values = np.random.default_rng(0).integers(-1000, 1000, (size, size, 100_001))

    def reduce(group):
        exchange, parts = Exchange(group, 0), group.allocate(values[0].size, "int64")
        parts[:] = values[group.rank].reshape(-1)
        sums = exchange.reduce_scatter(np.split(parts, size), lend=True)
        assert np.shares_memory(sums, parts)
        sums = sums.copy()
        exchange.all_gather(np.empty(0))
        parts[:] = 0  # No peer may still be reading them.
        return sums

    assert np.array_equal(run_ranks(size, reduce, link), values.sum(axis=0))
