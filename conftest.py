"""Shared by every test run."""

import contextlib
import gc
import random
import shlex
import subprocess
from collections import defaultdict

import pytest

# The toolchains keep millions of objects alive, and each full collection walks them all.
gc.set_threshold(100_000, 20, 100)


def pytest_addoption(parser):
    parser.addoption(
        "--sample-seed", help="chooses the cases of sampled tests (default: the commit's hash)"
    )
    parser.addoption("--share", default="1/1", metavar="I/N", help="every Nth test, from the Ith")


def pytest_configure(config):
    if config.option.sample_seed is None:
        command = ["git", "rev-parse", "--short=8", "HEAD"]
        head = subprocess.run(command, cwd=config.rootpath, capture_output=True, text=True)
        config.option.sample_seed = head.stdout.strip() or "0"


@pytest.hookimpl(wrapper=True)  # Around `-m`'s choice.
def pytest_collection_modifyitems(config, items):
    """Of a test that is marked `sample(n)`, n cases run by default and all with the sweep.

    With `per="mode"`, it is n cases for each value of the parameter `mode`.
    """
    groups = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("sample")) and not item.get_closest_marker("sweep"):
            value = item.callspec.params.get(mark.kwargs.get("per"))
            groups[item.path.name, item.originalname, str(value), *mark.args].append(item)
    for key, group in groups.items():
        random.Random(f"{config.option.sample_seed} {key}").shuffle(group)
        # A sweep runs every case, so that what it proves does not depend on the seed.
        is_sweep = config.option.markexpr.startswith("sweep")
        for item in group[0 if is_sweep else key[-1] :]:
            item.add_marker("sweep")
    yield
    first, step = map(int, config.option.share.split("/"))
    items[:] = items[first - 1 :: step]


def pytest_terminal_summary(terminalreporter, config):
    option = f"--sample-seed={config.option.sample_seed}"
    given = [part for part in config.invocation_params.args if part != option]
    terminalreporter.line(f"To run the same sample again: {shlex.join(['pytest', *given, option])}")


def seed():
    with contextlib.suppress(ImportError):  # The release train's tests have no torch.
        import torch

        torch.manual_seed(0)


def pytest_collectstart():
    """A module's random constants, and each test's draws, do not depend on what ran before."""
    seed()


def pytest_runtest_setup():
    seed()


def pytest_collection_finish():
    gc.freeze()
