"""Faults of the kinds that a lowering makes, planted in one convolution of a graph."""

import copy
import operator

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from core_dimorder.graph import arguments

aten = torch.ops.aten
CONVOLUTIONS = (aten.conv2d.default, aten.conv3d.default)


def wrong_axis(convolve, x, options):
    return convolve(x, **options | {"weight": options["weight"].transpose(-1, -2)})


def wrong_pad(convolve, x, options):
    amounts = [amount for amount in reversed(options["padding"]) for _ in "lr"]
    padding = [0] * len(options["padding"])
    return convolve(F.pad(x, amounts, mode="replicate"), **options | {"padding": padding})


def wrong_bias(convolve, x, options):
    """Every other channel is raised, and the rest lowered, by a quarter of the layer's spread."""
    y = convolve(x, **options)
    signs = 1 - 2 * (torch.arange(y.shape[1]) % 2)
    return y + signs.view(-1, *[1] * (y.dim() - 2)) * (y - y.mean()).square().mean().sqrt() / 4


def wrong_scale(convolve, x, options):
    return convolve(x, **options) * 1.25


def wrong_shift(convolve, x, options):
    y = convolve(x, **options)
    return torch.cat([y[..., :1], y[..., :-1]], -1)


def wrong_channel(convolve, x, options):
    y = convolve(x, **options)
    return torch.cat([y[:, 1:2], y[:, :1], y[:, 2:]], 1)


def wrong_region(convolve, x, options):
    """The corner of a quarter of the height and of the width is zero."""
    y = convolve(x, **options)
    rows, columns = (4 * torch.arange(size) < size for size in y.shape[-2:])
    return y * ~(rows[:, None] & columns)


FAULTS = {
    fault.__name__.removeprefix("wrong_"): fault
    for fault in (
        *(wrong_axis, wrong_pad, wrong_bias, wrong_scale),
        *(wrong_shift, wrong_channel, wrong_region),
    )
}


def with_each_fault(module):
    """Each kind of fault in the first, the middle and the last convolution that can have it."""
    nodes = list(module.graph.nodes)
    for kind in FAULTS:
        fitting = [
            position
            for position, node in enumerate(nodes)
            if node.target in CONVOLUTIONS and _can_have(module, node, kind)
        ]
        middle = len(fitting) // 2
        for position in dict.fromkeys(fitting[:1] + fitting[middle : middle + 1] + fitting[-1:]):
            yield f"{kind} in {nodes[position].name}", _planted(module, position, kind)


def _planted(module, position, kind):
    graph = copy.deepcopy(module.graph)
    node = list(graph.nodes)[position]
    convolve, options = node.target, arguments(node)

    def faulty(x, options):
        return FAULTS[kind](convolve, x, options)

    node.target, node.args, node.kwargs = faulty, (options.pop("input"), options), {}
    return GraphModule(module, graph)


def _can_have(module, node, kind):
    options = arguments(node)
    if kind == "pad":
        return any(options["padding"])
    if kind == "axis":
        weight = options["weight"]
        while weight.op != "get_attr":
            weight = weight.all_input_nodes[0]
        height, width = operator.attrgetter(weight.target)(module).shape[-2:]
        return height == width > 1
    return True
