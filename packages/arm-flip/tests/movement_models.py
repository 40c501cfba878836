"""Models whose cycles go to moving data: name -> (a function that builds it, its input's shape)."""

import functools
import itertools

import torch
from arm_lowering import Calls, conv
from torch import nn
from torchvision.models.shufflenetv2 import InvertedResidual


def chain(layers):
    """`layers` with a ReLU between each two."""
    first, *others = layers
    return nn.Sequential(first, *itertools.chain(*((nn.ReLU(), layer) for layer in others)))


def residual(*layers):
    return Calls(lambda m, x: x + m.body(x), body=nn.Sequential(*layers))


def padded(mode):
    widths = itertools.pairwise([3, 16, 16, 16, 3])
    return chain([conv(inputs, outputs, padding_mode=mode) for inputs, outputs in widths])


def espcn():
    return nn.Sequential(chain([conv(3, 32, 5), conv(32, 16), conv(16, 12)]), nn.PixelShuffle(2))


def edsr():
    body = residual(residual(chain([conv(16, 16), conv(16, 16)])), conv(16, 16))
    doublings = [layer for _ in range(2) for layer in (conv(16, 64), nn.PixelShuffle(2))]
    return nn.Sequential(conv(3, 16), body, *doublings, conv(16, 3))


def shuffle_stage():
    stem = conv(3, 24, stride=2), nn.ReLU(), nn.MaxPool2d(2), InvertedResidual(24, 116, 2)
    blocks = [InvertedResidual(116, 116, 1) for _ in range(3)]
    return nn.Sequential(*stem, *blocks, conv(116, 128, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1))


def swin_block():
    from timm.models.swin_transformer import SwinTransformerBlock

    return SwinTransformerBlock(48, (14, 14), num_heads=2, window_size=7, shift_size=3)


def style():
    mirrored = functools.partial(conv, padding_mode="reflect")
    norm = functools.partial(nn.InstanceNorm2d, affine=True)
    encoder = (
        mirrored(3, 16, 9),
        norm(16),
        nn.ReLU(),
        mirrored(16, 32, stride=2),
        norm(32),
        nn.ReLU(),
    )
    middle = residual(chain([mirrored(32, 32), mirrored(32, 32)]))
    decoder = chain([mirrored(32, 16), mirrored(16, 3, 9)])
    return nn.Sequential(*encoder, middle, nn.Upsample(scale_factor=2.0), decoder)


def video():
    layers = [nn.Conv3d(inputs, 16, 3, padding=1, padding_mode="replicate") for inputs in (3, 16)]
    return nn.Sequential(chain(layers), nn.ReLU())


def mobilenet_v1():
    """A quarter as wide, with two of its five repeated blocks."""
    layers = [conv(3, 8, stride=2)]
    widths = [8, 16, 32, 32, 64, 64, 128, 128, 128, 256, 256]
    for inputs, outputs in itertools.pairwise(widths):
        stride = 2 if outputs > inputs > 8 else 1
        layers += [conv(inputs, inputs, stride=stride, groups=inputs), conv(inputs, outputs, 1)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    head = nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)
    return nn.Sequential(chain(layers), *head)


MODELS = {
    **{
        f"pad_{mode}": (functools.partial(padded, mode), (1, 3, 64, 64))
        for mode in ("reflect", "replicate", "circular")
    },
    "espcn": (espcn, (1, 3, 64, 64)),
    "edsr_x4": (edsr, (1, 3, 32, 32)),
    "shuffle_stage": (shuffle_stage, (1, 3, 128, 128)),
    "swin_block": (swin_block, (1, 14, 14, 48)),
    "style": (style, (1, 3, 64, 64)),
    "video_replicate": (video, (1, 3, 4, 32, 32)),
    "mobilenet_v1": (mobilenet_v1, (1, 3, 96, 96)),
}


def build(name):
    torch.manual_seed(0)
    make, shape = MODELS[name]
    return make().eval().requires_grad_(False), torch.randn(shape)
