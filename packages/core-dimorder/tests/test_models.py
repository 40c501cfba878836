"""Whole models in channels_last, beside stock's lowering of the same model made contiguous."""

import pytest
import torch
from dimorder_harness import NHWC, last, lower, lower_on_stock, note_if_stock_works
from dimorder_models import MODELS, build

QUICK = {"unet"}
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.sweep) for name in MODELS]


@pytest.mark.parametrize("name", NAMES)
def test_a_model_matches_eager_on_xnnpack_with_no_more_delegates(name):
    model, x = build(name)
    contiguous = lower_on_stock(model, x, target="xnnpack")
    model, x = model.to(memory_format=torch.channels_last), last(x)
    pte = lower(model, x, target="xnnpack")
    assert pte.dim_orders("inputs") == [NHWC]
    assert pte.delegates <= contiguous.delegates
    pte.assert_matches(model, (x,), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_a_model_matches_eager_with_no_partitioner(name):
    model, x = build(name, size=64)
    model, x = model.to(memory_format=torch.channels_last), last(x)
    lower(model, x).assert_matches(model, (x,), atol=2e-3, rtol=1e-3)
    if name in QUICK:
        note_if_stock_works(model, x)
