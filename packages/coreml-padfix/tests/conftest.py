import gc

import pytest


@pytest.fixture(autouse=True, scope="package")
def _frozen_heap():
    """coremltools collects garbage in every conversion, which walks all that was imported."""
    gc.freeze()
    yield
    gc.unfreeze()
