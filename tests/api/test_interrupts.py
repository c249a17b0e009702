"""Long work is done in parts, between which Ctrl-C can end it. The parts change no result."""

import pickle
import signal
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

import stampflow as sf
import stampflow.graph as sg
from stampflow.core.cpu.threads import ThreadPool, check_cancelled
from stampflow.graph.native import tasks
from stampflow.trees.model import predictor, shap
from support import InProcessCluster, fit, wait_until

X = np.random.default_rng(0).normal(size=(3000, 4))
Y = X[:, 0] * X[:, 1]


def is_cancelled():
    try:
        check_cancelled()
    except CancelledError:
        return True
    return False


def count_calls(monkeypatch, owner, name, before=lambda: None):
    calls, function = [], getattr(owner, name)

    def spy(*args):
        calls.append(threading.current_thread())
        before()
        return function(*args)

    monkeypatch.setattr(owner, name, spy)
    return calls


@pytest.mark.parametrize(
    ("method", "module", "limit", "kernel"),
    [
        ("explain", shap, "_VISITS_PER_CALL", "_add_shapley"),
        ("predict", predictor, "_STEPS_PER_CALL", "_add_trees"),
    ],
)
def test_trees_in_many_calls_give_the_same(method, module, limit, kernel, monkeypatch):
    model, calls = fit(X, Y), count_calls(monkeypatch, module, kernel)
    wanted, n_calls = getattr(model, method)(X), len(calls)
    monkeypatch.setattr(module, limit, 1)
    assert getattr(pickle.loads(pickle.dumps(model)), method)(X).tolist() == wanted.tolist()
    assert len(calls) > 4 * n_calls


def bind_products(**keywords):
    x = sg.variable("x")
    symbol = sg.tanh(x @ x @ x @ x).partition(2, x=(200, 200))
    return symbol.simple_bind("null", x=np.resize(X, (200, 200)) / 9, threads=2, **keywords)


def test_a_graph_in_many_calls_gives_the_same(monkeypatch):
    calls = count_calls(monkeypatch, ThreadPool, "run_function")
    wanted = bind_products().forward()[0].tolist()
    monkeypatch.setattr(tasks, "_WORK_PER_CALL", 1 << 15)
    assert bind_products().forward()[0].tolist() == wanted
    assert len(calls) > 10


def test_ctrl_c_stops_the_parts_of_a_graph_and_the_next_pass_is_whole(monkeypatch):
    monkeypatch.setattr(tasks, "_WORK_PER_CALL", 1 << 15)
    executor = bind_products(group2ctx={"stage0": 0, "stage1": 1})
    wanted = executor.forward()[0].tolist()

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        wait_until(is_cancelled)

    with monkeypatch.context() as patch:
        calls = count_calls(patch, ThreadPool, "run_function", interrupt)
        with pytest.raises(KeyboardInterrupt):
            executor.forward()
    assert len(calls) == 1
    assert executor.forward()[0].tolist() == wanted


def test_workers_stop_scoring_once_the_driver_has_left(monkeypatch):
    model, cluster, has_ended = fit(X, Y), InProcessCluster(2), threading.Barrier(3, timeout=60)
    is_scoring = threading.Barrier(2, lambda: signal.pthread_kill(main.ident, signal.SIGINT), 60)
    main = threading.main_thread()

    def wait_to_be_cancelled():
        is_scoring.wait()
        wait_until(is_cancelled)
        has_ended.wait()

    count_calls(monkeypatch, predictor, "_add_trees", wait_to_be_cancelled)
    with sf.Dataset(X, label=Y, cluster=cluster) as data, pytest.raises(KeyboardInterrupt):
        model.evaluate(data)
    has_ended.wait()
    assert not has_ended.broken
