"""Whole models with flips in them, and random graphs."""

import random

import torch
import torch.nn.functional as F
import torchvision
from arm_lowering import Calls, conv
from torch import nn


def mobilenet(x):
    """MobileNetV2 with seeded weights, and batch norms fitted to `x` so that its output varies."""
    torch.manual_seed(0)
    model = torchvision.models.mobilenet_v2()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(x)
    return model.eval()


def mobilenet_with_bgr_input(x):
    mean = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    net = mobilenet((x.flip(1) - mean) / std)
    return Calls(lambda m, x: m.net((x.flip(1) - m.mean) / m.std), net=net, mean=mean, std=std)


def mobilenet_with_flip_averaging(x):
    return Calls(lambda m, x: (m.net(x) + m.net(x.flip(3))) * 0.5, net=mobilenet(x))


class CrossScanBlock(nn.Module):
    """Reads the image by rows and by columns, each both ways, as VMamba does.

    A causal convolution stands in for the selective scan.
    """

    def __init__(self, channels):
        super().__init__()
        self.project = conv(channels, 2 * channels, 1)
        self.local = conv(channels, channels, groups=channels)
        self.scan = nn.Conv1d(4 * channels, 4 * channels, 4, padding=3, groups=4 * channels)
        self.out = conv(channels, channels, 1)

    def forward(self, x):
        _, channels, height, width = x.shape
        y, gate = self.project(x).chunk(2, 1)
        y = F.silu(self.local(y))
        paths = torch.cat([y.flatten(2), y.transpose(2, 3).flatten(2)], 1)
        scanned = self.scan(torch.cat([paths, paths.flip(2)], 1))[..., : height * width]
        forwards, backwards = scanned.chunk(2, 1)
        rows, columns = (forwards + backwards.flip(2)).chunk(2, 1)
        y = rows.reshape(x.shape) + columns.reshape(-1, channels, width, height).transpose(2, 3)
        return x + self.out(y * F.silu(gate))


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def random_model(seed):
    """A graph of 4-channel square tensors, thick with flips, forks and shared layers."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layers = nn.ModuleList([conv(4, 4, rng.choice([1, 3]), groups=g) for g in (1, 1, 2, 4)])
    layers += [batch_norm(4), nn.Linear(4, 4), nn.MaxPool2d(3, 1, 1), nn.PReLU(4)]
    constants = [torch.randn(sizes) for sizes in [(4, 1, 1), (4,), (4, 4)]]
    unary = [
        *layers,
        torch.tanh,
        lambda x: x.clone().relu_(),
        lambda x: x.softmax(1),
        lambda x: x.cumsum(2),
        lambda x: x.transpose(1, 3),
        lambda x: x.mean(3, keepdim=True).expand_as(x).contiguous(),
        lambda x: x.flatten(2).flip(2).reshape(x.shape),
        lambda x: F.interpolate(F.avg_pool2d(x, 2), scale_factor=2),
        lambda x: F.pad(x, (1, 0))[..., :4],
        lambda x: x.rot90(1, (2, 3)),
        lambda x: x[:, [3, 2, 1, 0]],
        *(lambda x, c=c: x * c for c in constants),
    ]
    favourite = rng.sample([1, 2, 3], rng.randint(1, 2))
    steps = []
    for index in range(rng.randint(4, 10)):
        sources = [max(0, index - rng.choice([0, 0, 0, 1, 2])), rng.randint(0, index)]
        kind = rng.random()
        if kind < 0.4:
            steps.append((lambda x, y: x.flip(favourite), sources))
        elif kind < 0.5:
            steps.append((torch.add, sources))
        else:
            steps.append((lambda x, y, f=rng.choice(unary): f(x), sources))  # noqa: B008
    reduced = rng.choice([(), (), (2, 3), (1,)])

    def forward(m, x):
        values = [x]
        for function, sources in steps:
            values.append(function(*(values[source] for source in sources)))
        return values[-1].sum(reduced) if reduced else values[-1]

    return Calls(forward, layers=layers)
