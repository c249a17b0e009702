"""Settings for the whole suite, and the option `--no-skips`."""

import os
import signal

import pytest

from support import REPOSITORY

# The loops that graphs generate are cached here, and not in the user's home.
os.environ["XDG_CACHE_HOME"] = str(REPOSITORY / ".pytest_cache")

# A shell starts background jobs with Ctrl-C ignored, which the tests' programs would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def fail_if_skipped(report, config):
    if config.option.no_skips and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--no-skips forbids: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector.config)
