"""Shared by every test run."""

import contextlib
import gc
from collections import defaultdict

import pytest

# The toolchains keep millions of objects alive, and each full collection walks them all.
gc.set_threshold(100_000, 20, 100)


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sample(n)`, all but n evenly spread cases are part of the sweep."""
    cases = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("sample")) and not item.get_closest_marker("sweep"):
            cases[item.function, *mark.args].append(item)
    for (_, count), group in cases.items():
        kept = {group[index * len(group) // count] for index in range(count)}
        for item in set(group) - kept:
            item.add_marker("sweep")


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
