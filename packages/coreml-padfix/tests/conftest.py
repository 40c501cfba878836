import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="package")
def _frozen_heap():
    """coremltools collects garbage in every conversion, which walks all that was imported."""
    gc.freeze()
    yield
    gc.unfreeze()
