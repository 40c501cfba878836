"""arm-flip beside stock: Vela's cycles and SRAM, and the package's share of lowering time."""

import functools
import multiprocessing
import os
import statistics
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from arm_lowering import (
    U55,
    U85,
    Calls,
    between_convolutions,
    conv,
    lower,
    make_quantizer,
    quantize,
)
from arm_models import CrossScanBlock
from camera_models import Camera, frame, normal, unit
from movement_models import MODELS, build
from test_camera import raw_frames
from torch import nn

import arm_flip
from arm_flip import passes
from core_dimorder import RulePartitioner

ESTIMATED = "estimated by Vela"


@functools.cache
def without_a_flip(target, *, stock):
    return lower(*flip_between_convolutions(()), target, stock=stock).cycles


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
    name = f"{target}, flip of {axes}"
    extra = fixed.cycles - without_a_flip(target, stock=False)
    figure(f"{name}: extra cycles", extra, kind=ESTIMATED)
    figure(f"{name}: SRAM in KiB", round(fixed.sram_kib), kind=ESTIMATED)
    if stock.is_whole:  # Otherwise Vela's figures for stock leave out the CPU's share.
        stocks_extra = stock.cycles - without_a_flip(target, stock=True)
        share = extra / stocks_extra
        figure(f"{name}: stock's extra cycles", stocks_extra, kind=ESTIMATED)
        figure(f"{name}: extra cycles over stock's", share, kind=ESTIMATED, target=goal)
        figure(f"{name}: stock's SRAM in KiB", round(stock.sram_kib), kind=ESTIMATED)


@pytest.mark.parametrize(
    ("name", "make", "shape"),
    [
        ("flip of an image's width", lambda: Calls(lambda m, x: x.flip(3)), (1, 3, 224, 224)),
        ("cross-scan block", lambda: CrossScanBlock(32).eval(), (1, 32, 28, 28)),
    ],
    ids=["bare", "cross-scan"],
)
def test_total_cycles_where_stock_delegates_whole(benchmark, figure, name, make, shape):
    torch.manual_seed(0)
    stock, fixed = both(benchmark, make(), (torch.randn(shape),), U85)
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


def cpu_seconds():
    """Of this process and of those that it has ended, such as Vela's."""
    return time.process_time() + sum(os.times()[2:4])


@pytest.fixture
def lower_with_share(monkeypatch):
    """`lower`, which also gives the share of its CPU time that is spent in the package.

    That counts each call that ExecuTorch makes into the package, less stock's own `partition`.
    """
    seconds = []

    def timed(function, sign):
        def call(*args, **kwargs):
            start = cpu_seconds()
            result = function(*args, **kwargs)
            seconds.append(sign * (cpu_seconds() - start))
            return result

        return call

    for owner, name, sign in [
        (arm_flip.TOSAQuantizer, "rewrite", 1),
        (arm_flip.TOSAPartitioner, "rewrite", 1),
        (arm_flip.TOSAPartitioner, "place", 1),
        (RulePartitioner, "place", -1),
        (passes.ChooseCandidatesPass, "call", 1),
        (passes.HandFlipsToVisitorPass, "call", 1),
    ]:
        monkeypatch.setattr(owner, name, timed(getattr(owner, name), sign))

    def lower_with_share(*args):
        seconds.clear()
        start = cpu_seconds()
        return lower(*args), sum(seconds) / (cpu_seconds() - start)

    warm_up()
    return lower_with_share


@functools.cache
def warm_up():
    """Pay for the imports on first use."""
    lower(Block(4).eval(), (torch.randn(1, 4, 4, 4),), U85)


@pytest.mark.parametrize("blocks", [3, 12])
def test_share_of_lowering_time(benchmark, figure, lower_with_share, blocks):
    torch.manual_seed(0)
    # No two blocks are alike, so the cost model's cache does not help.
    model = nn.Sequential(*(Block(8 + 4 * index) for index in range(blocks))).eval()
    arguments = model, (torch.randn(1, 8, 16, 16),), U85
    _, share = benchmark.pedantic(lower_with_share, arguments, rounds=1)
    name = f"arm-flip's share of lowering time, {4 * blocks} convolutions and {2 * blocks} flips"
    figure(name, share, kind="measured", target="at most 0.15")


def on_stock(name, target):
    model, x = build(name)
    stock = lower(model, (x,), target, stock=True)
    return stock.cycles if stock.is_whole else None, stock.sram_kib, error_of(stock, model, x)


def error_of(lowered, model, x):
    return float((lowered(x) - model(x)).norm() / model(x).norm())


# The most cycles over stock's, on U55 and on U85.
GOALS = dict.fromkeys(MODELS, (1.02, 1.02)) | {
    **dict.fromkeys(["pad_reflect", "pad_replicate", "pad_circular"], (0.6, 0.6)),
    "espcn": (0.67, 0.3),
    "edsr_x4": (0.42, 0.1),
    "shuffle_stage": (0.6, 0.4),
    "swin_block": (1.02, 0.25),
}


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_moves_data(benchmark, figure, lower_with_share, name, target):
    model, x = build(name)
    fixed, share = benchmark.pedantic(lower_with_share, (model, (x,), target), rounds=1)
    assert fixed.is_whole
    where = f"{target}, {name}"
    figure(f"{where}: cycles", fixed.cycles, kind=ESTIMATED)
    figure(f"{where}: SRAM in KiB", round(fixed.sram_kib), kind=ESTIMATED)
    figure(f"{where}: error against eager", error_of(fixed, model, x), kind="measured")
    figure(f"{where}: share of lowering time", share, kind="measured", target="at most 0.15")
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            cycles, sram, error = pool.submit(on_stock, name, target).result()
    except BrokenProcessPool:
        figure(f"{where}: stock's lowerings that crash Vela", 1, kind="measured")
        return
    figure(f"{where}: stock's error against eager", error, kind="measured")
    if cycles:  # Otherwise Vela's figures for stock leave out the CPU's share.
        limit = GOALS[name][target == U85]
        assert fixed.cycles <= limit * cycles
        goal = f"at most {limit}"
        figure(f"{where}: stock's cycles", cycles, kind=ESTIMATED)
        figure(f"{where}: cycles over stock's", fixed.cycles / cycles, kind=ESTIMATED, target=goal)
        figure(f"{where}: stock's SRAM in KiB", round(sram), kind=ESTIMATED)


@pytest.mark.parametrize("target", [U55, U85])
def test_a_channels_last_input(benchmark, figure, target):
    model, x = build("mobilenet_v1")
    arguments = model, (x.contiguous(memory_format=torch.channels_last),), target
    fixed = benchmark.pedantic(lower, arguments, rounds=1)
    where = f"{target}, mobilenet_v1 with a channels_last input"
    figure(f"{where}: cycles", fixed.cycles, kind=ESTIMATED)
    figure(f"{where}: SRAM in KiB", round(fixed.sram_kib), kind=ESTIMATED)


def network(channels=3):
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1, groups=16)),
        *(nn.ReLU(), nn.Conv2d(16, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU()),
        nn.Conv2d(32, 8, 1),
    )


def grey(x):
    x = unit(x)
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


# Each gives a 96x96 image from a frame of this height and width.
FOLDING = {
    "scale": (unit, 96, 96),
    "bgr_mean_std": (lambda x: normal(unit(x).flip(1)), 96, 96),
    "mirror": (lambda x: unit(x).flip(3), 96, 96),
    "quarter_turn": (lambda x: unit(x).rot90(1, (2, 3)), 96, 96),
    "crop": (lambda x: unit(x)[..., 12:108, 32:128], 120, 160),
    "every_second_pixel": (lambda x: unit(x)[..., ::2, ::2], 192, 192),
    "grey": (grey, 96, 96),
}
RESIZING = {
    "nearest_down": (lambda x: F.interpolate(unit(x), (96, 96)), 192, 192),
    "bilinear_down": (lambda x: F.interpolate(unit(x), (96, 96), mode="bilinear"), 120, 160),
}


@pytest.mark.parametrize("target", [U55, U85])
def test_from_a_cameras_frame(benchmark, figure, target):
    torch.manual_seed(0)
    image = torch.rand(1, 3, 96, 96).contiguous(memory_format=torch.channels_last)
    bare, ratios = benchmark.pedantic(lower, (network().eval(), (image,), target), rounds=1), {}
    figure(f"{target}, the network alone: cycles", bare.cycles, kind=ESTIMATED)
    for name, (front, *size) in (FOLDING | RESIZING).items():
        x = frame(1, *size, 3)
        model = Camera(front, network(front(x).shape[1]))
        fixed = lower(model, (x,), target)
        assert fixed.is_whole
        ratios[name], where = fixed.cycles / bare.cycles, f"{target}, {name}"
        goal = "at most 3.5" * (name in FOLDING)
        figure(f"{where}: cycles over the network's", ratios[name], kind=ESTIMATED, target=goal)
        figure(f"{where}: SRAM in KiB", round(fixed.sram_kib), kind=ESTIMATED)
        stock = quantize(model, (x,), make_quantizer(target, stock=True))
        error = error_of(fixed, model, x) / error_of(stock, model, x)
        figure(f"{where}: error over stock's", error, kind="measured")
    folding = [ratios[name] for name in FOLDING]
    mean = statistics.geometric_mean(folding)
    figure(f"{target}, front ends that fold: mean", mean, kind=ESTIMATED, target="at most 1.8")
    assert mean <= 1.8
    assert max(folding) <= 3.5


@pytest.mark.parametrize("target", [U55, U85])
def test_raw_frames(figure, target):
    rgb = lower(Camera(lambda x: normal(unit(x)), network()), (frame(1, 96, 96, 3),), target)
    for name, (model, *planes) in raw_frames(96, 96):
        fixed = lower(model, tuple(planes), target)
        assert fixed.is_whole
        figure(f"{target}, {name}: cycles over RGB's", fixed.cycles / rgb.cycles, kind=ESTIMATED)
