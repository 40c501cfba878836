"""Models with one fault among operators that have none. The tests run this file as a suite."""

import os
import time
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

IMAGE = (1, 4, 6, 10)


def harmless(pairs):
    """Layers that change their input only a little, so that a fault before them stays visible."""
    layers = nn.Sequential()
    for _ in range(pairs):
        convolution = nn.Conv2d(4, 4, 1)
        convolution.weight.data.mul_(0.2).add_(torch.eye(4).view(4, 4, 1, 1))
        layers.extend([convolution, nn.LeakyReLU(0.9, inplace=True)])
    return layers


def deep(middle, pairs=1):
    def build():
        parts = OrderedDict(before=harmless(pairs), middle=middle(), after=harmless(pairs))
        return nn.Sequential(parts).eval(), (torch.randn(IMAGE),)

    return build


class Right(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return self.conv(x)


class SoftmaxOverWidth(Right):
    def forward(self, x):
        y = self.conv(x)
        return y.softmax(-1)


class SoftmaxAfterAChain(Right):
    def forward(self, x):
        return self.conv(x).sigmoid().abs().sqrt().softmax(-1)


class TiedWeight(Right):
    def forward(self, x):
        return F.conv_transpose2d(self.conv(x).relu(), self.conv.weight, padding=1)


class CircularPad(nn.Module):
    def forward(self, x):
        return F.pad(x, (1, 1, 1, 1), mode="circular")


class ReluBeforeCat(Right):
    def forward(self, x):
        return torch.cat([x, self.conv(x).relu()], 3)


class DiffersWhenExported(Right):
    def forward(self, x):
        y = self.conv(x)
        y = y.softmax(1 if torch.compiler.is_exporting() else 2)
        return y * 2


class LostToQuantization(Right):
    def forward(self, x):
        y = self.conv(x).sigmoid()
        return torch.cat([y, y * 6400], 1)


class Calling(nn.Module):
    def __init__(self, operator):
        super().__init__()
        self.operator = operator

    def forward(self, x):
        return self.operator(x)


def with_operator(name, when_lowered):
    """A model with an operator of its own, which does `when_lowered` in the lowering's process."""

    def build():
        builder = os.getpid()
        if not hasattr(torch.ops.reduction_models, name):
            operator = torch.library.custom_op(
                f"reduction_models::{name}",
                torch.clone,
                mutates_args=(),
                schema="(Tensor x) -> Tensor",
            )

            @operator.register_fake
            def _(x):
                if os.getpid() != builder:
                    when_lowered()
                return torch.empty_like(x)

        return deep(lambda: Calling(getattr(torch.ops.reduction_models, name)))()

    return build


MODELS = {
    "right": deep(Right, pairs=0),
    "softmax": deep(SoftmaxOverWidth),
    "export": deep(DiffersWhenExported),
    "quantization": deep(LostToQuantization, pairs=0),
    "crash": with_operator("crash", os.abort),
    "hang": with_operator("hang", lambda: time.sleep(600)),
}

# About forty operators each.
FORTY = {
    middle.__name__: deep(middle, pairs=10)
    for middle in (SoftmaxAfterAChain, TiedWeight, CircularPad, ReluBeforeCat)
}
