"""Shared by every test run."""

import gc

# The toolchains keep millions of objects alive, and each full collection walks them all.
gc.set_threshold(100_000, 20, 100)


def pytest_collection_finish():
    gc.freeze()
