"""arm-flip beside stock: Vela's cycles and SRAM, and the package's share of lowering time."""

import functools
import time

import pytest
import torch
from arm_lowering import U55, U85, Calls, between_convolutions, conv, lower
from arm_models import CrossScanBlock
from torch import nn

from arm_flip import partitioners, quantizers
from arm_flip.lowering import passes

ESTIMATED = "estimated by Vela"


@functools.cache
def without_a_flip(target):
    return lower(*flip_between_convolutions(()), target, stock=True)


def flip_between_convolutions(dims):
    torch.manual_seed(0)
    model = between_convolutions(lambda x: x.flip(dims) if dims else x, channels=32, kernel=1)
    return model, (torch.randn(1, 32, 56, 56),)


def both(benchmark, model, inputs, target):
    stock = lower(model, inputs, target, stock=True)
    fixed = benchmark.pedantic(lower, (model, inputs, target), rounds=1)
    assert fixed.is_whole
    return stock, fixed


@pytest.mark.parametrize(
    ("target", "axes", "goal"),
    [
        (U55, "C", "0"),
        (U55, "H", "at most 0.5"),
        (U55, "W", ""),
        (U55, "HW", ""),
        (U85, "C", "0"),
        (U85, "H", "at most 0.25"),
        (U85, "W", "at most 0.25"),
        (U85, "HW", "at most 0.5"),
    ],
)
def test_a_flip_between_convolutions(benchmark, figure, target, axes, goal):
    dims = tuple("NCHW".index(axis) for axis in axes)
    stock, fixed = both(benchmark, *flip_between_convolutions(dims), target)
    name, baseline = f"{target}, flip of {axes}", without_a_flip(target).cycles
    figure(f"{name}: extra cycles", fixed.cycles - baseline, kind=ESTIMATED)
    figure(f"{name}: SRAM in KiB", round(fixed.sram_kib), kind=ESTIMATED)
    if stock.is_whole:  # Otherwise Vela's figures for stock leave out the CPU's share.
        share = (fixed.cycles - baseline) / (stock.cycles - baseline)
        figure(f"{name}: stock's extra cycles", stock.cycles - baseline, kind=ESTIMATED)
        figure(f"{name}: extra cycles over stock's", share, kind=ESTIMATED, target=goal)
        figure(f"{name}: stock's SRAM in KiB", round(stock.sram_kib), kind=ESTIMATED)


@pytest.mark.parametrize(
    ("name", "build", "shape"),
    [
        ("flip of an image's width", lambda: Calls(lambda m, x: x.flip(3)), (1, 3, 224, 224)),
        ("cross-scan block", lambda: CrossScanBlock(32).eval(), (1, 32, 28, 28)),
    ],
    ids=["bare", "cross-scan"],
)
def test_total_cycles_where_stock_delegates_whole(benchmark, figure, name, build, shape):
    torch.manual_seed(0)
    stock, fixed = both(benchmark, build(), (torch.randn(shape),), U85)
    assert stock.is_whole
    cycles, sram = fixed.cycles / stock.cycles, fixed.sram_kib / stock.sram_kib
    figure(f"{U85}, {name}: cycles over stock's", cycles, kind=ESTIMATED, target="at most 1.02")
    figure(f"{U85}, {name}: SRAM over stock's", sram, kind=ESTIMATED)


class Block(nn.Module):
    """Four convolutions, a flip that folds, and a flip that stays."""

    def __init__(self, channels):
        super().__init__()
        self.widen = conv(channels, channels + 4)
        self.a, self.b, self.c = (conv(channels + 4, channels + 4, 1) for _ in range(3))

    def forward(self, x):
        x = self.a(self.widen(x).relu().flip(1)).relu()
        return self.c(x + self.b(x).flip(2))


@pytest.fixture
def seconds_in_the_package(monkeypatch):
    """The CPU time of each call that ExecuTorch makes into the package, without stock's part."""
    seconds = []

    def timed(function):
        def call(*args, **kwargs):
            start = time.process_time()
            result = function(*args, **kwargs)
            seconds.append(time.process_time() - start)
            return result

        return call

    for owner, name in [
        (quantizers, "rewrite"),
        (quantizers, "flipped_int64_inputs"),
        (partitioners, "rewrite"),
        (partitioners.TOSAPartitioner, "_create_operator_support"),
        (partitioners.TOSAPartitioner, "_place"),
        (passes.ChooseFormsPass, "call"),
        (passes.HandFlipsToVisitorPass, "call"),
    ]:
        monkeypatch.setattr(owner, name, timed(getattr(owner, name)))
    return seconds


@pytest.mark.parametrize("blocks", [3, 30])
def test_share_of_lowering_time(benchmark, figure, seconds_in_the_package, blocks):
    torch.manual_seed(0)
    # No two blocks are alike, so the cost model's cache does not help.
    model = nn.Sequential(*(Block(8 + 4 * index) for index in range(blocks))).eval()
    lower(Block(4).eval(), (torch.randn(1, 4, 4, 4),), U85)  # Pays for the imports on first use.
    seconds_in_the_package.clear()
    start = time.process_time()
    benchmark.pedantic(lower, (model, (torch.randn(1, 8, 16, 16),), U85), rounds=1)
    share = sum(seconds_in_the_package) / (time.process_time() - start)
    name = f"arm-flip's share of lowering time, {4 * blocks} convolutions and {2 * blocks} flips"
    figure(name, share, kind="measured", target="at most 0.1")
