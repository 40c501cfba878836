"""On XNNPACK, a seeded random image program takes at most 1.05 of stock's instructions."""

import random

import pytest
import torch
import torch.nn.functional as F
from dimorder_harness import Calls
from torch import nn
from xnnpack_lowering import StockPartitioner, error, lower, rewrites

from lowerbench.execution.arm64 import emulation, host

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.targets("xnnpack-arm64"),
    pytest.mark.skipif(host.IS_NATIVE, reason="only the emulator counts instructions"),
]

# Channels, and the side of the image. A kernel's cost for each pixel shows on few channels.
SIZES = [(1, 160), (2, 128), (3, 96), (4, 96), (8, 64), (16, 32), (32, 48), (64, 16)]


def conv(inputs, outputs, size=1, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def over_channels(norm, x):
    return norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def doubled(*layers):
    return nn.Sequential(nn.Upsample(scale_factor=2), *layers, nn.MaxPool2d(2))


# Each makes, for a number of channels, a layer or a function that keeps that number.
STEPS = {
    "reflect": lambda c: nn.ReflectionPad2d(2),
    "replicate": lambda c: nn.ReplicationPad2d((8, 0, 0, 8)),
    "circular": lambda c: nn.CircularPad2d(1),
    "roll": lambda c: lambda x: x.roll((1, 2), (1, 3)),
    "mirror": lambda c: lambda x: x.flip(3),
    "reversed channels": lambda c: lambda x: x.flip(1).tanh(),
    "split": lambda c: lambda x: torch.cat([y.relu() for y in x.chunk(3, 1)], 1),
    "halves": lambda c: lambda x: torch.maximum(*x.chunk(2, 3)),
    "select": lambda c: lambda x: x * x[:, -1].unsqueeze(1),
    "columns": lambda c: lambda x: torch.sub(*x.unflatten(3, (-1, 2)).unbind(4)),
    "scale": lambda c: lambda x: (x.relu() - 3) / 2,
    "mixed planes": lambda c: lambda x: torch.cat([x[:, :1] + 1.4 * x[:, -1:], x], 1)[:, :c],
    "hardsigmoid": lambda c: lambda x: x * F.hardsigmoid(x),
    "upsampling": lambda c: doubled(),
    "upsampled convolution": lambda c: doubled(conv(c, c, 3)),
    "softmax": lambda c: nn.Softmax(1),
    "softmax over rows": lambda c: nn.Softmax(2),
    "mean of channels": lambda c: lambda x: x - x.mean(1, keepdim=True),
    "sum of columns": lambda c: lambda x: x - x.sum(3, keepdim=True),
    "normalize": lambda c: lambda x: F.normalize(x, dim=1),
    "instance norm": lambda c: nn.InstanceNorm2d(c, affine=True),
    "group norm": lambda c: nn.GroupNorm(1, c),
    "layer norm": lambda c: Calls(over_channels, nn.LayerNorm(c)),
    "large depthwise": lambda c: conv(c, c, 7, groups=c),
    "depth multiplier": lambda c: nn.Sequential(conv(c, 2 * c, 3, groups=c), conv(2 * c, c)),
    "bottleneck": lambda c: nn.Sequential(conv(c, 4, 5), nn.Tanh(), conv(4, c)),
}


def program(seed):
    """Each step comes first at each size, before up to two others, with or without convolutions."""
    rng, names = random.Random(seed), list(STEPS)
    turn, first = divmod(seed, len(names))
    channels, side = SIZES[(turn + first) % len(SIZES)]
    names = [names[first], *rng.sample(names, rng.choice([0, 0, 1, 2]))]
    steps = [STEPS[name](channels) for name in names]
    layers = [step if isinstance(step, nn.Module) else Calls(step) for step in steps]
    before, after = ([conv(channels, channels)] * (rng.random() < 0.75) for _ in range(2))
    return nn.Sequential(*before, *layers, *after).eval(), torch.randn(1, channels, side, side)


@pytest.mark.parametrize("seed", range(len(STEPS) * len(SIZES)))
def test_a_random_image_program_is_no_slower_than_on_stock(seed, target):
    model, x = program(seed)
    ours, stock = lower(model, x), lower(model, x, partitioner=StockPartitioner())
    if ours.program.buffer == stock.program.buffer:
        return
    first, second = (emulation.run(pte.program.buffer, [[x], [x]]) for pte in (ours, stock))
    errors = [error(lambda x, run=run: run.outputs[0], model, x) for run in (first, second)]
    assert errors[0] <= 2 * errors[1] + 1e-4
    assert first.instructions <= 1.05 * second.instructions, rewrites(ours.findings)
