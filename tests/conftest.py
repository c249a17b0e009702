"""Settings for the whole suite, and the option `--no-skips`."""

import os
import signal

import pytest

from stampflow.nets.planning import strategy
from stampflow.trees.backends.cpu import whole_tree
from support import REPOSITORY

# The loops that graphs generate are cached here, and not in the user's home.
os.environ["XDG_CACHE_HOME"] = str(REPOSITORY / ".pytest_cache")

# Which way a small tree is grown must not depend on the tests that ran before.
whole_tree._ROUNDS_BEFORE_COMPILING = 0

# MLflow would report to its makers.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

# The tests' networks are tiny, and must still be spread over all the workers that they are given.
strategy.count_paying_replicas = lambda plan, *_: plan.grid.n_replicas

# A shell starts background jobs with Ctrl-C ignored, which the tests' programs would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

#: Tests in tests/graph and tests/core that spend their time compiling.
SLOW_TESTS = {
    "test_compiled_and_reloaded_it_gives_the_same",
    "test_fused_and_traced_agree_with_eager",
    "test_eager_unfused_rewritten_and_reloaded_agree",
    "test_loops_are_cached_on_disk_and_hold_nothing_from_the_file",
    "test_a_first_compile_is_announced_once_and_then_cached",
    "test_a_change_to_a_helpers_helper_or_to_an_imported_constant_is_noticed",
    "test_an_unusable_folder_is_passed_over",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.originalname in SLOW_TESTS:
            item.add_marker(pytest.mark.slow)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def fail_if_skipped(report, config):
    if config.option.no_skips and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--no-skips forbids: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else fail_if_skipped(report, item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector.config)
