"""Shared by every test run."""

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


def pytest_collection_finish():
    gc.freeze()
