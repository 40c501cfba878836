"""What a random program is made of. A new rule needs a step here that makes it fire.

Each takes a `Step` of `random_programs.py`, which draws its numbers and layers, and an NCHW image
whose sides are at least 6. It must not fix the batch size.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

attend = F.scaled_dot_product_attention


def from_nv12(s, frame):
    luma, chroma = frame[:, None].split([24, 12], 2)
    chroma = chroma[:, 0].unflatten(2, (-1, 2)).permute(0, 3, 1, 2).to(s.dtype) - 128
    y, (u, v) = luma.to(s.dtype), F.interpolate(chroma, scale_factor=2).split(1, 1)
    return torch.cat([y + 1.4 * v, y - 0.34 * u - 0.71 * v, y + 1.77 * u], 1).clamp(0, 255) / 255


def from_bayer(s, frame):
    red, green, other, blue = F.pixel_unshuffle((frame.to(s.dtype) - 16) / 239, 2).split(1, 1)
    return torch.cat([red * 1.9, (green + other) / 2, blue * 1.6], 1).clamp(0, 1)


#: From a frame to an image. Each has the frame's shape without the batch, and whether it is bytes.
FRAMES = {
    "rgb": (lambda s, x: x.permute(0, 3, 1, 2).to(s.dtype) / 255, (24, 32, 3), True),
    "floats": (lambda s, x: x.clone(), (3, 24, 32), False),
    "rgba": (lambda s, x: (x.to(s.dtype).div_(127.5) - 1).movedim(3, 1), (24, 32, 4), True),
    "nv12": (from_nv12, (36, 32), True),
    "depth": (lambda s, x: (x[:, None] - 1000) / 2, (24, 32), False),
    "bayer": (from_bayer, (1, 48, 48), True),
    "floats in NHWC": (lambda s, x: x.permute(0, 3, 1, 2) * 0.5, (24, 32, 4), False),
}


def per_channel(s, x):
    return s.constant(x.shape[1], 1, 1)


def even(x):
    return x[..., : x.shape[2] // 2 * 2, : x.shape[3] // 2 * 2]


#: What an app does to a frame before its network.
FRONT_END = {
    "normalise": lambda s, x: (x - per_channel(s, x)) / (per_channel(s, x).abs() + 0.5),
    "swap channels": lambda s, x: x.flip(1),
    "crop": lambda s, x: x[..., s.int(0, 2) :, : -s.int(1, 3)],
    "mirror": lambda s, x: x.flip(s.pick(2, 3)),
    "drop a channel": lambda s, x: x.split([3, 1], 1)[0] if x.shape[1] == 4 else x[:, [0, -1]],
    "turn": lambda s, x: x.rot90(s.pick(1, 3), (2, 3)),
    "shrink": lambda s, x: F.interpolate(x, (18, 22), mode=s.pick("bilinear", "nearest")),
    "grey": lambda s, x: (x * per_channel(s, x)).sum(1, keepdim=True),
    "letterbox": lambda s, x: F.pad(x, (0, 0, 2, 1), value=s.pick(0.0, 0.447)),
    "every other row": lambda s, x: x[:, :, s.int(0, 1) :: 2],
    "space to depth": lambda s, x: F.pixel_unshuffle(even(x), 2),
    "saturate": lambda s, x: (x * 1.5).clamp(0, 1),
}


def pad(mode, least=0):
    return lambda s, x: F.pad(x, [s.int(1, 3), *(s.int(least, 2) for _ in range(3))], mode)


def halves(s, x):
    """`x`, with an even number of channels."""
    return s.conv(x, 8) if x.shape[1] % 2 else x


def with_zeros_between(s, x):
    batch, channels, height, width = x.shape
    deep = F.pad(x.reshape(batch, channels, height, 1, width, 1), (0, 1))
    return deep.reshape(batch, channels, height, 2 * width)


def to_a_vector(s, x):
    flat = F.max_pool2d(x, 3).flip(s.pick(1, 3)).flatten(1)
    return x * s.layer(nn.Linear, flat.shape[1], x.shape[1])(flat).sigmoid()[..., None, None]


MOVES = {
    "reflect": pad("reflect"),
    "replicate": pad("replicate"),
    "wrap": pad("circular"),
    "pad and crop": pad("constant", -2),
    "pad the channels": lambda s, x: F.pad(x, (0, 0, 0, 0, 1, 0), s.pick("replicate", "constant")),
    "pad with zeros": lambda s, x: F.pad(s.conv(x), (1, 0, 0, 1)).sin(),
    "roll": lambda s, x: x.roll((s.int(-3, 3), s.int(1, 2)), s.pick((2, 3), (1, 3))),
    "roll as one row": lambda s, x: x.flatten(1).roll(5, 1).reshape(x.shape),
    "flip": lambda s, x: x.flip(s.pick((3,), (2, 3), (1, 2))),
    "flip the channels": lambda s, x: x.fliplr(),
    "flip twice": lambda s, x: x.flip(3).relu().flip(-1),
    "flip one element": lambda s, x: x - x.amax(2, keepdim=True).flip(2),
    "flip before a linear layer": to_a_vector,
    "count down": lambda s, x: x[:, :, list(range(x.shape[2]))[::-1]],
    "reorder": lambda s, x: x[:, s.rng.sample(range(x.shape[1]), x.shape[1])],
    "shuffle": lambda s, x: halves(s, x).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
    "channel_shuffle": lambda s, x: F.channel_shuffle(halves(s, x), 2),
    "chunk": lambda s, x: torch.maximum(*even(x).chunk(2, s.pick(2, 3))),
    "split": lambda s, x: torch.cat([y.tanh() for y in x.split([2, x.shape[3] - 2], 3)], 3),
    "unbind": lambda s, x: torch.sub(*halves(s, x).unflatten(1, (2, -1)).unbind(1)),
    "select": lambda s, x: x[:, -1].unsqueeze(1) + x,
    "unit axes": lambda s, x: x.unsqueeze(2).tanh().squeeze(2),
    "idle": lambda s, x: F.pad(x.expand(x.shape), (0, 0)),
    "expand": lambda s, x: x * x[:, :1].sigmoid().expand(-1, x.shape[1], -1, -1),
    "transpose": lambda s, x: x.transpose(2, 3),
    "through NHWC": lambda s, x: x.permute(0, 2, 3, 1).contiguous().tanh().permute(0, 3, 1, 2),
    "views": lambda s, x: x.type_as(x).flatten(1).reshape(x.shape)[None][0],
    "einsum": lambda s, x: torch.einsum("nchw->ncwh", x),
    "concat": lambda s, x: torch.cat([s.conv(x).relu(), s.earlier(x)], 1),
    "pixel shuffle": lambda s, x: F.pixel_shuffle(s.conv(x, 8)[:, None], 2)[:, 0],
    "pixel unshuffle": lambda s, x: F.pixel_unshuffle(even(x), 2),
    "unfold": lambda s, x: x.unfold(3, s.int(2, 4), s.int(2, 3)).flatten(3),
    "diagonal": lambda s, x: x + x.diagonal(s.int(-1, 1), 2, 3)[..., 1:2, None],
    "zeros between": with_zeros_between,
}


def assign(s, x):
    x[:, :1] = s.earlier(x)[:, -1:].clone() if s.pick(True, False) else 0
    return x


def decode(s, x):
    x[:, ::2].sigmoid_()
    return x


def write_after(s, x):
    """A view follows a write to its operand, and a copy does not."""
    moved = s.pick(x.mT.mT, x[:], x.expand(x.shape), x.roll(0, 2), F.pad(x, (0, 0)), x.flip(3))
    s.pick(x, moved).add_(1)
    return moved * x


WRITES = {
    "relu_": lambda s, x: x.relu_(),
    "add_": lambda s, x: x.add_(s.earlier(x).clone()).mul_(0.5),
    "assign": assign,
    "decode": decode,
    "write after a move": write_after,
    "write to an earlier value": lambda s, x: s.conv(x, x.shape[1]) - s.earlier(x).mul_(2),
}

ARITHMETIC = {
    "residual": lambda s, x: x + s.earlier(x),
    "scale": lambda s, x: x.tanh() * s.pick(0.1, per_channel(s, x)),
    "whole numbers": lambda s, x: 1 - x / 2,
    "mask of bools": lambda s, x: x * (per_channel(s, x) > -0.5),
    "ramp": lambda s, x: x + torch.arange(x.shape[3]).flip(0).to(x) / 8,
    "activation": lambda s, x: s.pick(F.relu6, F.hardswish, F.silu, F.gelu, F.hardtanh)(x),
    "hardsigmoid": lambda s, x: x * F.hardsigmoid(x),
    "threshold": lambda s, x: torch.where(x > s.pick(0, 0.5), x, 0.0),
    "peaks": lambda s, x: x * (x == F.max_pool2d(x, 3, 1, 1)),
    "greater": lambda s, x: torch.where(x > (other := s.earlier(x)), x, other),
    "poles": lambda s, x: torch.where((d := 2 / x.relu()) < 10, d, 0.0) / 4,
    "sign of zero": lambda s, x: (1 / torch.where(x > 0, x, 0.0)).clamp(0, 2),
    "fraction": lambda s, x: x % 1 + x // 1 / 2,
    "integers": lambda s, x: F.pad((x.clamp(-4, 4) * 3).int().flip(3), (1, 0)).to(x.dtype) / 3,
}


def branches(s, x):
    channels = x.shape[1]
    return s.conv(x, channels, 3) + 0.5 * s.conv(x, channels, 1) + s.norm(nn.BatchNorm2d, x)


def depthwise(kernel, multiplier=1):
    def step(s, x):
        x = s.conv(x, 16)
        return s.conv(x, 16 * multiplier, kernel, groups=16)

    return step


def blur(s, x):
    bell = torch.arange(-1.0, 2).square().neg().softmax(0)
    kernel = bell.outer(bell).expand(x.shape[1], 1, 3, 3).to(x)
    return F.conv2d(x, kernel, padding=1, groups=x.shape[1])


def twice(s, x):
    conv = s.layer(nn.Conv2d, x.shape[1], x.shape[1], 3, padding=1)
    return conv(s.norm(nn.BatchNorm2d, conv(x).relu()))


def tied(s, x):
    conv = s.layer(nn.Conv2d, x.shape[1], 8, 3)
    return F.conv_transpose2d(conv(x).relu(), conv.weight)


def grouped_transposed(s, x):
    up = s.layer(nn.ConvTranspose2d, 8, 4, 2, 2, groups=2)
    return s.norm(nn.BatchNorm2d, up(s.conv(x, 8, stride=2)))


def patches(s, x):
    x = F.interpolate(x[:, :3], (16, 16)).flatten(2).softmax(2).unflatten(2, (16, 16)) * 64
    return s.layer(nn.Conv2d, x.shape[1], 24, 8, 8)(x).reshape(-1, 1, 8, 12)


def as_a_clip(layer):
    """`layer` on two frames, which are halves of the channels."""
    return lambda s, x: layer(s, halves(s, x).unflatten(1, (-1, 2))).flatten(1, 2)


def dilated_rows(s, x):
    conv = s.layer(nn.Conv1d, 8, 8, 3, padding=2, dilation=2, groups=2)
    return conv(s.conv(x, 8).flatten(2)).unflatten(2, x.shape[2:])


def upsampled(s, x):
    return F.interpolate(x, scale_factor=s.pick(2, (2, 3)))


def resize(**options):
    return lambda s, x: F.interpolate(x, mode="bilinear", **options)


def by_a_kernel_of_one(s, x):
    return F.max_pool2d(x.flatten(0, 1), [2], [1]).reshape(*x.shape[:2], x.shape[2] - 1, -1)


LAYERS = {
    "convolution": lambda s, x: s.conv(x, padding_mode=s.pick("zeros", "reflect", "circular")),
    "stride": lambda s, x: s.norm(nn.BatchNorm2d, s.conv(x, stride=2)).relu(),
    "narrow": lambda s, x: s.conv(x, s.pick(1, 4), 7 if x.shape[1] < 16 else 3),
    "large depthwise": depthwise(7),
    "depth multiplier": depthwise(3, 2),
    "branches": branches,
    "computed kernel": blur,
    "layer twice": twice,
    "tied weight": tied,
    "grouped transposed": grouped_transposed,
    "output padding": lambda s, x: s.layer(nn.ConvTranspose2d, x.shape[1], 4, 2, 2, 0, 1)(x),
    "patches": patches,
    "3-D": as_a_clip(lambda s, x: s.layer(nn.Conv3d, x.shape[1], 4, 3, padding=1)(x)),
    "dilated rows": dilated_rows,
    "upsample": lambda s, x: F.max_pool2d(upsampled(s, x), 3, 2),
    "upsample and convolve": lambda s, x: s.conv(F.interpolate(x, scale_factor=2), 8, 3),
    "bilinear": resize(scale_factor=2),
    "fractional scale": resize(scale_factor=(1.25, 1.5)),
    "resize": resize(size=(13, 18), align_corners=True),
    "overhang": lambda s, x: F.avg_pool2d(x, (3, 2), 2, ceil_mode=True),
    "divisor": lambda s, x: F.avg_pool2d(x, 2, 1, divisor_override=3),
    "dilated pooling": lambda s, x: F.max_pool2d(x, 3, (2, s.pick(1, 2)), 1, dilation=2),
    "pooling without a batch": by_a_kernel_of_one,
}


def squeeze_and_excite(s, x):
    return x * s.conv(x.mean((2, 3), keepdim=True), x.shape[1], 1).sigmoid()


def channel_norm(s, x):
    return s.layer(nn.LayerNorm, x.shape[1])(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def token_norm(s, x):
    tokens = s.layer(nn.Linear, x.shape[1], 24)(x.flatten(2).mT)
    return s.layer(nn.LayerNorm, 24)(tokens).mT.unflatten(2, x.shape[2:])


def masked_attention(s, x):
    mask = torch.ones(x.shape[2], x.shape[2], dtype=torch.bool).tril()
    return attend(x, s.earlier(x), x, s.pick(mask, torch.where(mask, 0, -math.inf).to(x)))


def wide(channels, step):
    return lambda s, x: step(s, x if x.shape[1] == channels else s.conv(x, channels))


SUMS = {
    "softmax of channels": lambda s, x: x.softmax(1) * 4,
    "softmax of rows": lambda s, x: x.softmax(2) * 4,
    "softmax of columns": lambda s, x: x.softmax(3) * 4,
    "attention": lambda s, x: attend(x, x, s.earlier(x), is_causal=s.pick(False, True)),
    "masked attention": masked_attention,
    "product": lambda s, x: x @ (x.mT @ x).tanh() / 4,
    "product with a constant": lambda s, x: x @ s.constant(8, x.shape[3]).t() / 4,
    "product with a vector": lambda s, x: x + (x @ s.constant(x.shape[3]))[..., None] / 4,
    "global mean": lambda s, x: x - x.mean((2, 3))[..., None, None],
    "squeeze and excite": squeeze_and_excite,
    "mean": wide(32, lambda s, x: x - x.mean(s.pick(1, 2, 3), keepdim=True)),
    "length": wide(32, lambda s, x: F.normalize(x, dim=s.pick(1, 3), eps=0.1) * 4),
    "instance norm": wide(32, lambda s, x: s.norm(nn.InstanceNorm2d, x, affine=True)),
    "group norm": wide(32, lambda s, x: s.layer(nn.GroupNorm, 4, 32)(x)),
    "channel norm": wide(32, channel_norm),
    "layer norm": token_norm,
    "running statistics": lambda s, x: s.norm(nn.InstanceNorm2d, x, track_running_stats=True),
    "norm of a clip": as_a_clip(lambda s, x: s.norm(nn.BatchNorm3d, x)),
    "group norm of a clip": as_a_clip(lambda s, x: s.layer(nn.GroupNorm, 1, x.shape[1])(x)),
}

STEPS = MOVES | WRITES | ARITHMETIC | LAYERS | SUMS


def enlarged(x):
    return F.interpolate(x, (16, 20), mode="bilinear") if x.shape[3] < 16 else x


def masked_labels(s, x):
    hidden = (s.constant(x.shape[2], 1) < -0.5) * -1.0
    return (x + hidden.masked_fill(hidden < 0, -math.inf)).argmax(1)


def image(s, x):
    return (x[:, :3].clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1)


def boxes_and_scores(s, x):
    boxes, scores = x.flatten(2).split([2, x.shape[1] - 2], 1)
    return torch.cat([boxes * 100, scores.sigmoid()], 1)


#: From an image of at least 3 channels to an answer.
HEADS = {
    "labels": lambda s, x: enlarged(x).softmax(1).argmax(1),
    "image": image,
    "mask": lambda s, x: x.sigmoid() > 0.5,
    "boxes and scores": boxes_and_scores,
    "features": lambda s, x: x,
    "padded by the batch": lambda s, x: F.pad(x, (0, x.shape[0] % 2 + 1)),
    "mask of floats": lambda s, x: (x.relu() > 0).to(x.dtype),
    "masked labels": masked_labels,
    "class": lambda s, x: s.layer(nn.Linear, x.shape[1], 5)(x.mean((2, 3))).softmax(1),
    "saturated labels": lambda s, x: (x * 8).sigmoid().argmax(1).to(torch.int32),
}
