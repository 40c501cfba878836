"""Small models that each show lowerbench one thing. The tests run this file as a suite."""

import os
import signal
import subprocess
import sys
import time
from collections import OrderedDict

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


class Ranking(nn.Module):
    """Core ML rejects the scaled sum, and the other backends the top-k."""

    def forward(self, x):
        top = torch.topk(x, 3, dim=3).values
        return torch.add(top, top, alpha=2)


def split():
    parts = OrderedDict(first=nn.Conv2d(3, 4, 1), ranking=Ranking(), last=nn.Conv2d(4, 4, 1))
    return nn.Sequential(parts).eval(), (torch.randn(1, 3, 8, 6),)


def retrained():
    module, inputs = split()
    module.last.bias.data += 0.01
    return module, inputs


def streaming(model, x):
    """The state is written back before the last layer, which a CPU operator keeps apart."""
    seen = torch.cat([model.past, x], 3)
    model.past.copy_(seen[..., -2:] * 0.5 + model.past)
    return model.second(torch.add(y := model.first(seen), y, alpha=2).cumsum(3))


def with_state():
    module, inputs = of(streaming)()
    module.past = nn.Buffer(torch.zeros(1, 3, 8, 2))
    return module, inputs


def boxes_and_scores(model, x):
    maps = model.first(x)
    return torch.cat([maps[:, :2].sigmoid() * 640, (maps[:, 2:] * 40).sigmoid()], 1).flatten(2)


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


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4))
        nn.init.constant_(self.branch[1].bias, 3)

    def forward(self, x):
        return self.branch(x) + self.branch(x * x)


class Camera(nn.Module):
    """Takes a frame as a camera gives it: uint8, NHWC, blue first."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, frame):
        return self.first(frame.permute(0, 3, 1, 2).flip(1).float() / 255 - 0.5)


def camera():
    return Camera().eval(), torch.randint(256, (1, 8, 6, 3), dtype=torch.uint8)


def large_maps():
    return nn.Conv2d(3, 3, 1).eval(), torch.rand(1, 3, 640, 640)


def wide_maps():
    """The middle of it needs much scratch, unless Vela computes a few rows at a time."""
    layers = nn.Conv2d(4, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 4, 3, padding=1)
    return nn.Sequential(*layers).eval(), torch.rand(1, 4, 96, 96)


class Ends(nn.Module):
    """Two poolings that each take longer than the one small layer between them."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        x = torch.max_pool2d(x, 5, 1)
        x = self.layer(x)
        return torch.max_pool2d(x, 5, 1)


def detections(model, x):
    maps = model.first(x).flatten(2)
    boxes, scores = maps[:, :2] * 640, maps[:, 2:].sigmoid()
    return torch.cat([boxes, scores], 1).transpose(1, 2)


def keywords():
    return Keywords().eval(), {"x": torch.randn(4, 6), "repeats": 3, "gain": torch.randn(6)}


def dynamic():
    module, inputs = of(plain)()
    return module, inputs, ({2: torch.export.Dim("height", min=4, max=16)},)


def depth_pad():
    module = nn.Sequential(nn.ReflectionPad3d(1), nn.Conv3d(3, 2, 3))
    return module.eval(), torch.randn(1, 3, 4, 5, 6)


MODELS = {
    "plain": of(plain),
    "split": split,
    "retrained": retrained,
    "streaming": with_state,
    "levels": of(lambda model, x: (model.first(x).sigmoid() * 7).round().to(torch.uint8)),
    "boxes_and_scores": of(boxes_and_scores),
    "channels_last": of(scaled, torch.channels_last),
    "flip": of(lambda model, x: model.second(model.first(x).flip(3))),
    "branching": of(branching),
    "keywords": keywords,
    "stateful": lambda: (Stateful().eval(), torch.randn(4, 6)),
    "siamese": lambda: (Siamese().eval(), torch.rand(1, 3, 8, 6)),
    "dynamic": dynamic,
    "depth_pad": depth_pad,
    "camera": camera,
    "large_maps": large_maps,
    "wide_maps": wide_maps,
    "detections": of(detections),
    "ends": lambda: (Ends().eval(), torch.rand(1, 3, 32, 32)),
}


def in_worker(action):
    """A model that exports well, and then does `action` in each process that lowers it."""

    def build():
        os.register_at_fork(after_in_child=action)
        return of(plain)()

    return build


def hang():
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    time.sleep(600)


def missing_checkpoint():
    raise FileNotFoundError("best.ckpt")


FAULTS = {
    "aborts": in_worker(os.abort),
    "killed": in_worker(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "exhausts_memory": lambda: torch.empty(2**60, dtype=torch.uint8),
    "unexportable": of(rejected_by_export),
    "raises": missing_checkpoint,
    "flipped": of(lambda model, x: x.flip(2) if torch.compiler.is_exporting() else x),
    "nan": of(lambda model, x: (x - 100).log()),
    "no_output": of(lambda model, x: x[:, :0]),
    "dead": of(lambda model, x: (model.first(x) - 100).relu()),
    "last": of(plain),
}

HANGS = {"first": of(plain), "hangs": in_worker(hang)}
