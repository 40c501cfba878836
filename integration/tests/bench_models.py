"""Small models that each show lowerbench one thing. The tests run this file as a suite."""

import torch
from torch import nn


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.first = nn.Conv2d(3, 4, 3, padding=1)
        self.second = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.formula(self, x)


def of(formula, memory_format=torch.contiguous_format):
    def build():
        image = torch.randn(1, 3, 8, 6).to(memory_format=memory_format)
        return Formula(formula).eval(), (image,)

    return build


def plain(model, x):
    return model.second(model.first(x).relu())


def split(model, x):
    """No backend here takes a running maximum, so it cuts the graph in two."""
    return model.second(torch.topk(model.first(x), 3, dim=3).values.atan())


def scaled(model, x):
    return model.first(x).softmax(1) * 2.0


def branching(model, x):
    y = model.first(x)
    return model.second(torch.cond(x.mean() > 0, torch.sigmoid, torch.tanh, (y,)))


def rejected_by_export(model, x):
    if x.sum() > 0:
        return x + 1
    return x


class Keywords(nn.Module):
    def forward(self, x, *, gain, repeats):
        return {"sum": x + gain * repeats, "none": None, "parts": [x * gain, x.argmax(1)]}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4, 6))

    def forward(self, x):
        self.total.add_(x)
        x.mul_(2)
        return self.total + x


def keywords():
    return Keywords().eval(), {"x": torch.randn(4, 6), "repeats": 3, "gain": torch.randn(6)}


def dynamic():
    module, inputs = of(plain)()
    return module, inputs, ({2: torch.export.Dim("height", min=4, max=16)},)


def depth_pad():
    module = nn.Sequential(nn.ReflectionPad3d(1), nn.Conv3d(3, 2, 3))
    return module.eval(), torch.randn(1, 3, 4, 5, 6)


def raises():
    raise ValueError("no such checkpoint")


MODELS = {
    "plain": of(plain),
    "split": of(split),
    "channels_last": of(scaled, torch.channels_last),
    "flip": of(lambda model, x: model.second(model.first(x).flip(3))),
    "branching": of(branching),
    "keywords": keywords,
    "stateful": lambda: (Stateful().eval(), torch.randn(4, 6)),
    "dynamic": dynamic,
    "depth_pad": depth_pad,
}
