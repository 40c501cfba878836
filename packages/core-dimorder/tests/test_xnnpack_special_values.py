"""XNNPACK's rules on flat images, infinities, NaN and writes, on the runtime."""

import math

import pytest
import torch
import torch.nn.functional as F
from dimorder_harness import Calls
from torch import nn
from xnnpack_lowering import lower, rewrites

from core_dimorder.versions import installed


def assert_each_matches(cases, *runs, atol=1e-4):
    """Lower all `cases` as one program, and name the one that differs from eager."""
    parts = [case if isinstance(case, nn.Module) else Calls(case) for case in cases.values()]
    model = Calls(lambda *given: [part(given[-1]) for part in given[:-1]], *parts).eval()
    pte = lower(model, runs[0])
    run = pte.load()
    for x in runs:
        found, expected = (dict(zip(cases, f(x), strict=True)) for f in (run, model))
        torch.testing.assert_close(found, expected, atol=atol, rtol=1e-4, equal_nan=True)
    return pte


def test_a_norm_of_equal_values_is_its_bias():
    copy = nn.Conv2d(48, 48, 1, groups=48, bias=False)
    nn.init.ones_(copy.weight)

    def norms(copy, x):
        y = copy(x)
        return [
            F.instance_norm(y),
            F.instance_norm(y[:, :, :30, :30]),
            F.group_norm(y, 4),
            F.layer_norm(y.permute(0, 2, 3, 1), [48]).permute(0, 3, 1, 2),
            F.layer_norm(y.flatten(2).mT, [48]),
        ]

    pte = lower(Calls(norms, copy), torch.zeros(1, 48, 36, 40))
    assert rewrites(pte.findings) >= {"instance-norm", "group-norm", "layer-norm"}
    run = pte.load()
    for level in (0.7, 255.0, -12345.678):
        assert max(y.abs().max() for y in run(torch.full((1, 48, 36, 40), level))) < 1e-4


def test_sums_and_means_of_whole_numbers_are_exact():
    cases = {
        "mean of channels": lambda x: F.max_pool2d(x, 2).mean(1, keepdim=True),
        "sum of rows": lambda x: F.max_pool2d(x, 2).sum(2),
        "mean of columns": lambda x: x.mean(3),
    }
    copy = torch.nn.Conv2d(49, 49, 1, bias=False)
    torch.nn.init.dirac_(copy.weight)
    model = torch.nn.Sequential(copy, Calls(lambda x: [case(x) for case in cases.values()]))
    x = torch.full((1, 49, 14, 22), -10001.0)
    pte = lower(model, x)
    assert pte.kernels == []
    for each in (x, torch.randint_like(x, 2)):
        torch.testing.assert_close(pte.load()(each), model(each), atol=0, rtol=0)


def test_an_infinity_or_a_nan_goes_where_it_goes_in_eager():
    torch.manual_seed(0)

    cases = {
        "narrow convolution": nn.Conv2d(16, 1, 3, padding=1),
        "upsampled convolution": nn.Sequential(nn.Upsample(None, 2), nn.Conv2d(16, 16, 3)),
        "branches": Calls(lambda conv, x: conv(x) + x, nn.Conv2d(16, 16, 3, padding=1)),
        "depthwise": nn.Conv2d(16, 16, 7, padding=3, groups=16),
        "depth multiplier": nn.Conv2d(16, 32, 4, groups=16),
        "3-D convolution": nn.Sequential(nn.Unflatten(1, (2, 8)), nn.Conv3d(2, 2, 3, 2, 1)),
        "fractional scale": nn.Upsample(scale_factor=1.25, mode="bilinear"),
        "softmax": nn.Softmax(1),
        "length": lambda x: x.norm(dim=1),
        "mean": lambda x: x.mean(2),
        "layer norm": nn.LayerNorm(34),
    }
    runs = [torch.randn(1, 16, 32, 34) for _ in range(3)]
    runs[0][0, 0, 5, 5], runs[1][0, 3, :, 0], runs[2][0, 2, 7, 8] = math.inf, -math.inf, math.nan
    assert_each_matches(cases, *runs)


@pytest.mark.parametrize(
    "layer",
    [nn.Conv3d(2, 4, 3), Calls(lambda w, x: F.conv2d(x[0], w.exp()), torch.randn(4, 4, 3, 3))],
    ids=["3-D", "computed weight"],
)
def test_a_float16_layer_that_stock_leaves_to_the_cpu_keeps_an_inputs_nan(layer):
    if isinstance(layer, nn.Conv3d) and installed().release < (1, 6):
        pytest.skip("ExecuTorch 1.5.1 has no kernel for a 3-D convolution")
    model, x = layer.half(), torch.randn(1, 2, 4, 6, 6).half()
    x[0, 1, 2, 3, 3] = math.nan
    assert torch.equal(lower(model, x).load()(x)[0].isnan(), model(x).isnan())


def test_attention_to_keys_of_minus_infinity_gives_zeros():
    x = torch.randn(1, 2, 6, 8)
    x[0, 1, :, 0] = -math.inf
    case = {"attention": lambda x: F.scaled_dot_product_attention(x.clamp(1, 2), x, x.clamp(-1, 1))}
    assert_each_matches(case, x)


def test_a_sum_of_an_input_keeps_its_nan():
    model, x = Calls(lambda x: x.tanh().sum(1)), torch.randn(2, 8, 8, 8)
    x[0, 3, 4, 4] = torch.nan
    torch.testing.assert_close(lower(model, x).load()(x)[0], model(x), equal_nan=True)


@pytest.mark.parametrize("writes_the_result", [False, True])
def test_a_write_in_place_reaches_what_it_reaches_in_eager(writes_the_result):
    def written(move):
        def case(x):
            y = move(source := x.tanh())
            (y if writes_the_result else source).add_(1)
            return torch.cat([y.flatten(), source.flatten()])

        return case

    moves = {
        "empty pad": lambda x: F.pad(x, (0, 0)),
        "whole roll": lambda x: x.roll(4, 1),
        "idle expand": lambda x: x.expand(1, 4, 4),
        "chunk": lambda x: x.chunk(2, 1)[0],
        "select": lambda x: x[:, 1],
        "squeeze": lambda x: x.squeeze(0),
    }
    assert_each_matches({name: written(move) for name, move in moves.items()}, torch.randn(1, 4, 4))
