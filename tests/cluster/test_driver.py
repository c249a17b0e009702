import dataclasses

import pyarrow as pa
import pytest

import stampflow as sf
from stampflow.cluster.driver import next_window
from stampflow.core.steps import Window
from stampflow.trees.booster import Booster
from stampflow.trees.boosting_loop import BoostingLoop
from support import LINKS, InProcessCluster, fit, for_label, make_table

TABLE = for_label(make_table(300), "high")


def test_windows_grow_towards_a_second_and_end_with_the_job():
    assert next_window(Window(0, 1), 0.001, 1000) == Window(1, 9)
    assert next_window(Window(10, 30), 0.5, 1000) == Window(30, 70)
    assert next_window(Window(10, 30), 500, 1000) == Window(30, 31)
    assert next_window(Window(10, 30), 0.5, 33) == Window(30, 33)


def test_workers_that_disagree_do_not_commit(monkeypatch):
    run = Booster.run

    def corrupt(booster, window):
        return dataclasses.replace(run(booster, window), digest=str(booster._exchange.rank // 2))

    monkeypatch.setattr(Booster, "run", corrupt)
    with pytest.raises(sf.ClusterError, match="workers 0 and 2 learned different things"):
        fit(TABLE, "high", workers=3)


@pytest.mark.parametrize("link", LINKS)
def test_one_ranks_error_is_reported_and_not_the_links_that_it_broke(monkeypatch, link):
    boost, cluster = BoostingLoop.boost, InProcessCluster(3, link=link)

    def fail(rounds, round_index):
        if (rounds._exchange.rank, round_index) == (2, 3):
            raise MemoryError("rank 2, round 3")
        return boost(rounds, round_index)

    with monkeypatch.context() as patch:
        patch.setattr(BoostingLoop, "boost", fail)
        with pytest.raises(MemoryError, match="rank 2, round 3"):
            sf.train(TABLE, "high", cluster=cluster)
    again = sf.train(TABLE, "high", sf.BoostedTrees(rounds=5), cluster=cluster)
    assert again.fingerprint == fit(TABLE, "high", sf.BoostedTrees(rounds=5)).fingerprint


@pytest.mark.filterwarnings("ignore::stampflow.StampflowWarning")
@pytest.mark.parametrize("order", [1, -1])
def test_one_validation_table_that_drops_missing_labels_lets_no_other_do_so(order):
    later = for_label(make_table(100, 1), "high").to_pydict()
    later["high"][7] = None
    lenient = sf.Dataset(pa.table(later), "high", drop_missing_labels=True)
    settings = sf.BoostedTrees(rounds=1)
    assert fit(TABLE, "high", settings, valid=lenient).metrics
    valid = dict([("lenient", lenient), ("strict", pa.table(later))][::order])
    with pytest.raises(sf.DataError, match="the label is missing"):
        fit(TABLE, "high", settings, valid=valid)
