"""Models that go from a camera's frame to an answer, on XNNPACK beside stock."""

import multiprocessing
import resource
import statistics
import time
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from camera_models import Camera, Sensor, bayer, doubled, frame, normal, nv12, unit, yuv_to_rgb
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from torch import nn
from xnnpack_lowering import StockPartitioner, error, lower
from xnnpack_programs import load, race

import core_dimorder
from lowerbench.execution.arm64.emulation import run


def network():
    shapes = [(3, 16, 3, 2, 1), (16, 16, 3, 2, 1, 1, 16), (16, 32, 1), (32, 32, 3, 2, 1)]
    layers = [part for shape in shapes for part in (nn.Conv2d(*shape), nn.ReLU())]
    return nn.Sequential(*layers, nn.Conv2d(32, 8, 1))


def from_frame(front, height, width):
    return Camera(front, network()), frame(1, height, width, 3)


def to_answer(head, channels, outputs, kernel, height, width):
    conv = nn.Conv2d(channels, outputs, kernel, padding=kernel // 2)
    return Camera(nn.Identity(), conv, head), torch.randn(1, channels, height, width)


def resize(x, **size):
    return F.interpolate(x, mode="bilinear", **size)


def centre(x):
    return normal(resize(unit(x), size=(256, 341))[..., 16:240, 58:282])


def labels(x):
    return resize(x, scale_factor=8).softmax(1).argmax(1)


def mask(x):
    return resize(x, scale_factor=4).sigmoid() > 0.5


def image(x):
    return (x.clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def boxes(x):
    """An anchor-free head: the mean of 16 bins for each side of a box, and 80 scores."""
    bins, classes = x.flatten(2).split((64, 80), 1)
    sides = (bins.unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None]).sum(2)
    near, far = sides.chunk(2, 1)
    return torch.cat([(far - near) * 4, (far + near) * 8, classes.sigmoid()], 1)


def peaks(x):
    heat = x.sigmoid()
    return heat * (F.max_pool2d(heat, 3, 1, 1) == heat)


def models():
    yield "BGR, mean and deviation", from_frame(lambda x: normal(unit(x).flip(1)), 224, 224)
    yield "resize and crop", from_frame(centre, 720, 960)
    yield "quarter turn", from_frame(lambda x: unit(x).rot90(1, (2, 3)), 240, 320)
    yield "labels", to_answer(labels, 32, 21, 1, 64, 64)
    yield "mask", to_answer(mask, 16, 1, 3, 128, 128)
    yield "image", to_answer(image, 8, 3, 3, 720, 960)
    yield "boxes", to_answer(boxes, 32, 144, 1, 40, 40)
    yield "peaks", to_answer(peaks, 32, 17, 1, 128, 128)


def i420(luma, u, v):
    return yuv_to_rgb(luma, doubled(u), doubled(v)) / 255


def raw_frames(height=480, width=640):
    luma, chroma = (1, height, width), (1, height // 2, width // 2)
    for front, *shapes in [
        (nv12, luma, (*chroma, 2)),
        (i420, luma, chroma, chroma),
        (bayer, (1, 2 * height, 2 * width)),
    ]:
        yield front.__name__, (Sensor(front, network()), *(frame(*shape) for shape in shapes))


@cache
def programs(group):
    """Each model's inputs, and its `.pte` from our classes and from stock's."""
    found = {}
    for name, (model, *x) in group():
        ours = lower(model, *x, entry=core_dimorder.to_edge_transform_and_lower)
        # One changed label or pixel is far more than a rounding.
        assert error(ours.load(), model, *x) <= 1e-2
        stock = lower(model, *x, partitioner=StockPartitioner())
        found[name] = x, ours.program.buffer, stock.program.buffer
    return found


def time_ratio(x, ours, stock):
    times = race({"ours": (load(ours), x), "stock": (load(stock), x)}, time.process_time)
    return times["ours"] / times["stock"]


def instruction_ratio(x, *ptes):
    ours, stock = (run(pte, [x], "cortex-a76").instructions for pte in ptes)
    return ours / stock


@pytest.mark.parametrize(
    ("ratio", "label", "kind"),
    [
        (time_ratio, "time", "measured"),
        (instruction_ratio, "cortex-a76", "instructions counted under QEMU"),
    ],
)
@pytest.mark.parametrize("group", [models, raw_frames])
def test_from_a_frame_to_an_answer(group, ratio, label, kind, benchmark, figure):
    _unsafe_reset_threadpool(1)
    cases = programs(group)
    ratios = benchmark.pedantic(lambda: {name: ratio(*cases[name]) for name in cases}, rounds=1)
    for name, value in ratios.items():
        figure(f"camera, {label} over stock: {name}", value, kind=kind, target="<= 1.02")
    mean = statistics.geometric_mean(ratios.values())
    figure(f"camera, {label} over stock: geometric mean of {group.__name__}", mean, kind=kind)


def cost_of_lowering_a_4k_frame(is_ours):
    """In a process of its own: the CPU time, and the peak of memory."""
    model, x = from_frame(lambda x: normal(resize(unit(x).flip(1), size=(224, 224))), 2160, 3840)
    start = time.process_time()
    if is_ours:
        lower(model, x, entry=core_dimorder.to_edge_transform_and_lower)
    else:
        lower(model, x, partitioner=StockPartitioner())
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def test_lowering_a_4k_frame(figure):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours, stock = pool.map(cost_of_lowering_a_4k_frame, [True, False], chunksize=1)
    for name, first, second in zip(("time", "memory"), ours, stock, strict=True):
        figure(f"lowering a 4K frame, {name} over stock's", first / second, kind="measured")
