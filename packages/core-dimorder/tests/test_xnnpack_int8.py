"""What int8 loses on stock: writes in place, masks, and the layout of a shared value."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from dimorder_harness import Calls, export, fails
from executorch import exir
from torch import nn
from xnnpack_lowering import StockPartitioner, StockQuantizer, error, lower, quantize, rewrites

import core_dimorder
from core_dimorder.rules.functional import functionalize
from core_dimorder.xnnpack import XNNPACKQuantizer

SHAPE = (1, 4, 6, 10)


def blank_channels(layer, state, x):
    h = layer(x)
    h[:, 1:3] = 0
    return layer(h)


def decode(layer, state, x):
    points = layer(x).flatten(2).clone()
    points[:, 1::2] = points[:, 1::2].sigmoid()
    points[:, ::2] += 2
    return points


def through_parts(layer, state, x):
    h = layer(x).detach()
    left, right = h.chunk(2, 1)
    seen_before = h.transpose(2, 3)
    left.mul_(right)
    right[0, 1].zero_()
    return seen_before + 1, left.relu_()


def to_a_copy(layer, state, x):
    h = layer(x)
    rows = h.transpose(1, 2).reshape(6, -1)
    rows[:2].fill_(3)
    h[..., 5:].sigmoid_()
    return rows, h


def to_state(layer, state, x):
    state.mul_(0.5).add_(layer(x))
    return layer(state)


def to_part_of_state(layer, state, x):
    state.copy_(state.flip(1))
    state[:, :1] = layer(x)[:, :1]
    return state + x


WRITES = [blank_channels, decode, through_parts, to_a_copy, to_state, to_part_of_state]


def model_of(forward):
    return Calls(forward, nn.Conv2d(4, 4, 3, padding=1), torch.randn(SHAPE))


def int8_error(model, *inputs, ours=True, entry=core_dimorder, runs=1):
    quantized = quantize(model, *inputs, quantizer=(XNNPACKQuantizer if ours else StockQuantizer)())
    if "part1" in quantized.state_dict():
        quantized.part1.detach().copy_(model.part1)  # Calibration has written it.
    options = {"partitioner": None if ours else StockPartitioner()}
    run = lower(quantized, *inputs, entry=entry.to_edge_transform_and_lower, **options).load()
    model = copy.deepcopy(model)
    return max(error(run, model, *inputs) for _ in range(runs))


def note_if_stock_is_right(model, *inputs, **options):
    def check():
        found = int8_error(model, *inputs, ours=False, entry=exir, **options)
        torch.testing.assert_close(found, 0.0, rtol=0, atol=0.1)

    if not fails(check, toolchain=("executorch", "torchao", "torch.")):
        warnings.warn("Stock has caught up: it now gets this right in int8.", stacklevel=2)


@pytest.mark.parametrize("forward", WRITES)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_write_out_of_place_gives_the_same_values(forward, is_dynamic):
    model, x = model_of(forward), torch.randn(SHAPE)
    is_dynamic = is_dynamic and "state" not in forward.__name__
    sizes = {"inputs": ({3: torch.export.Dim.AUTO},)} if is_dynamic else None
    module = export(copy.deepcopy(model), x, dynamic_shapes=sizes).module()
    code = module.code
    result, findings = functionalize(module)
    assert findings
    assert module.code == code
    assert functionalize(result) == (result, [])
    for _ in range(2):
        x = torch.randn(1, 4, 6, 12 if is_dynamic else 10)
        with torch.no_grad():
            torch.testing.assert_close((result(x), result.part1), (model(x), model.part1))


def test_a_write_that_only_its_own_readers_see_is_left_alone():
    def forward(layer, state, x):
        h = layer(x.div_(2)).relu_()
        h += x
        state.copy_(h)
        return h

    module = export(model_of(forward), torch.randn(SHAPE)).module()
    assert functionalize(module) == (module, [])


@pytest.mark.parametrize("forward", [blank_channels, through_parts, to_state])
@pytest.mark.sample(2)
def test_int8_keeps_a_write_in_place(forward):
    model, x = model_of(forward), torch.randn(SHAPE)
    note_if_stock_is_right(model, x)
    assert int8_error(model, x) < 0.05


def test_int8_state_is_written_on_every_run():
    def forward(layer, state, x):
        state.mul_(0.5).add_(layer(x))
        return state + x

    model = model_of(forward)
    model.part1.mul_(4)  # It decays, so the one run of calibration sees its widest range.
    assert int8_error(model, torch.randn(SHAPE), runs=2) < 0.05


def hidden(value):
    return torch.full((6, 6), value).triu(1)


def scores_plus(mask, layer, x):
    h = layer(x)
    return (h @ h.transpose(2, 3) * 0.3 + mask).softmax(-1) @ h


def attention(mask, layer, x):
    h = layer(x)
    return F.scaled_dot_product_attention(h, h, h, mask)


def filled_and_shifted(mask, layer, x):
    return (layer(x)[..., :6].masked_fill(~mask, -math.inf) + 1).exp()


MASKS = {
    "infinite": (scores_plus, hidden(-math.inf)),
    "huge": (scores_plus, hidden(-1e9)),
    "fused": (attention, hidden(-math.inf)),
    "fused_bool": (attention, hidden(1.0) == 0),
    "filled": (filled_and_shifted, hidden(1.0) == 0),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.sample(2, per="is_input")
def test_int8_attention_is_right_with_a_mask(name, is_input):
    (forward, mask), layer, x = MASKS[name], nn.Conv2d(4, 4, 1), torch.randn(SHAPE)
    if is_input:
        model, inputs = Calls(lambda layer, x, mask: forward(mask, layer, x), layer), (x, mask)
    else:
        model, inputs = Calls(forward, mask, layer), (x,)
    note_if_stock_is_right(model, *inputs)
    assert int8_error(model, *inputs) < 0.05


def test_a_sum_of_logits_stays_in_int8():
    model = Calls(lambda layer, x: (layer(x) + layer(x + 1)).softmax(1), nn.Conv2d(4, 4, 1))
    x, quantizer = torch.randn(SHAPE), XNNPACKQuantizer()
    ours, stock = (quantize(model, x, quantizer=each) for each in (quantizer, StockQuantizer()))
    assert torch.equal(ours(x), stock(x))
    assert not rewrites(quantizer.findings)


@pytest.mark.parametrize("entry", [exir, core_dimorder], ids=["stock", "ours"])
def test_two_readers_of_a_dequantize_may_need_two_layouts(entry):
    def forward(layer, x):
        h = layer(x)
        return h.sigmoid(), h.erf()

    model, x = Calls(forward, nn.Conv2d(4, 4, 1)), torch.randn(SHAPE)
    note_if_stock_is_right(model, x)
    assert int8_error(model, x, entry=entry) < 0.05
