"""Pipeline schedules, and the check that they end."""

import pytest

import stampflow as sf
from stampflow.core.group import QUEUE_MESSAGES
from stampflow.nets.planning.pipeline import (
    Transfer,
    check_deadlock,
    count_in_flight,
    gpipe,
    one_f_one_b,
)


def spell(schedule):
    return [" ".join(map(str, actions)) for actions in schedule]


def make_chain(n_stages, n_values=1):
    def link(is_send, stage):
        return [Transfer(is_send, stage, n) for n in range(n_values) if 0 <= stage < n_stages]

    return [
        [link(False, s - 1) + link(True, s + 1), link(False, s + 1) + link(True, s - 1)]
        for s in range(n_stages)
    ]


def test_the_two_schedules():
    assert spell(gpipe(2, range(2, 5))) == ["F2 F3 F4 B2 B3 B4"] * 2
    schedule = one_f_one_b(3, range(4))
    assert spell(schedule) == [
        "F0 F1 F2 B0 F3 B1 B2 B3",
        "F0 F1 B0 F2 B1 F3 B2 B3",
        "F0 B0 F1 B1 F2 B2 F3 B3",
    ]
    assert list(map(count_in_flight, schedule)) == [3, 2, 1]


@pytest.mark.parametrize("make", [gpipe, one_f_one_b])
@pytest.mark.parametrize(("n_stages", "n_micro_batches"), [(2, 2), (5, 3), (3, 100)])
def test_a_chain_never_sticks_unless_two_stages_disagree(make, n_stages, n_micro_batches):
    schedule = make(n_stages, range(n_micro_batches))
    check_deadlock(schedule, make_chain(n_stages))
    schedule[0] = schedule[0][::-1]
    with pytest.raises(
        sf.SettingError, match=f"stage 0 waits in B{n_micro_batches - 1} to receive from"
    ):
        check_deadlock(schedule, make_chain(n_stages))


def test_full_queues_count():
    traffic = make_chain(2, QUEUE_MESSAGES + 1)
    check_deadlock(gpipe(2, range(3)), traffic)
    with pytest.raises(sf.SettingError, match="stage 0 waits in F1 to send .* B0 to send"):
        check_deadlock(one_f_one_b(2, range(3)), traffic)
