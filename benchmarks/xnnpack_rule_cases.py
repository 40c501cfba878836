"""Each XNNPACK rule by itself, near the ends of the sizes that its conditions allow.

A case is a name, which starts with the rule's, and the layers with their input's shape. Thin 1 x 1
convolutions around an image keep it in the layout that it has inside a network.
"""

import torch
import torch.nn.functional as F
from dimorder_harness import Calls
from torch import nn


def image(channels, side, *layers, out=None):
    layers = [each if isinstance(each, nn.Module) else Calls(each) for each in layers]
    last = nn.Conv2d(out or channels, 8, 1)
    return nn.Sequential(nn.Conv2d(4, channels, 1), *layers, last), (1, 4, side, side)


def tokens(width, count, layer):
    layer = layer if isinstance(layer, nn.Module) else Calls(layer)
    return nn.Sequential(nn.Linear(8, width), layer, nn.Linear(width, 8)), (1, count, 8)


def conv(*sizes, **options):
    return nn.Conv2d(*sizes, padding=sizes[2] // 2, **options)


def up(factor):
    return nn.Upsample(scale_factor=factor)


def heads(function, count):
    def layer(x):
        return function(x.unflatten(2, (count, -1)).transpose(1, 2)).transpose(1, 2).flatten(2)

    return layer


def channel_norm(channels):
    def layer(norm, x):
        return norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    return Calls(layer, nn.LayerNorm(channels))


def cases():
    torch.manual_seed(0)
    found = {}
    for c, side in ((3, 48), (64, 12)):
        at = f"{c} x {side} x {side}"
        found |= {
            f"pad reflect 1, {at}": image(c, side, nn.ReflectionPad2d(1)),
            f"pad replicate 8, {at}": image(c, side, nn.ReplicationPad2d(8)),
            f"pad circular 1, {at}": image(c, side, nn.CircularPad2d(1)),
            f"roll, {at}": image(c, side, lambda x: x.roll((1, 2), (2, 3))),
            f"flip, {at}": image(c, side, lambda x: x.flip(3)),
            f"split, {at}": image(c, side, lambda x: sum(x.split(1, 1)[:2]).tanh(), out=1),
            f"select, {at}": image(c, side, lambda x: x[:, 1][:, None].tanh(), out=1),
            f"upsampling 2, {at}": image(c, side, up(2), nn.Tanh()),
            f"upsampling 8, {at}": image(c, side // 4, up(8), nn.Tanh()),
            f"softmax, {at}": image(c, side, nn.Softmax(1)),
            f"layer-norm over channels, {at}": image(c, side, channel_norm(c)),
            f"reduction of channels, {at}": image(c, side, lambda x: x.mean(1, True), out=1),
            f"reduction of rows, {at}": image(c, side, lambda x: x.mean(2, True)),
            f"reduction of an image, {at}": image(
                c, side, lambda x: x.mean((2, 3))[..., None, None]
            ),
        }
    for c, side in ((16, 16), (32, 16), (32, 64), (48, 64), (256, 8)):
        found[f"instance-norm, {c} x {side} x {side}"] = image(
            c, side, nn.InstanceNorm2d(c, affine=True)
        )
        found[f"group-norm, {c} x {side} x {side}"] = image(c, side, nn.GroupNorm(4, c))
    for c, size in ((4, 7), (8, 7), (64, 7), (16, 13)):
        found[f"large-depthwise {size} x {size}, {c}"] = image(c, 24, conv(c, c, size, groups=c))
    for c, count, size in ((16, 2, 3), (16, 4, 3), (48, 2, 7)):
        layer = conv(c, c * count, size, groups=c)
        found[f"depth-multiplier {size} x {size}, {c} x {count}"] = image(
            c, 28, layer, out=c * count
        )
    for width in (24, 128, 240):
        found[f"layer-norm, {width}"] = tokens(width, 196, nn.LayerNorm(width))
    for count in (16, 196):
        attend = heads(lambda x: F.scaled_dot_product_attention(x, x, x), 2)
        found[f"attention, {count}"] = tokens(32, count, attend)
        found[f"matmul, {count}"] = tokens(32, count, heads(lambda x: x @ (x.mT @ x), 2))
    return found | {
        "layer-norm over channels, 8": image(8, 48, channel_norm(8)),
        "softmax by slices": image(21, 32, nn.Softmax(1)),
        "reduction and broadcast": tokens(16, 64, lambda x: F.normalize(x, dim=-1)),
    }
