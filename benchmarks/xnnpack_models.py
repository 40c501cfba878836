"""Whole models for the XNNPACK benchmark: seeded, contiguous, and most of them cut in depth."""

import random
from functools import partial

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.export import Dim


class Skip(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.body(x)


def conv(inputs, outputs, size=3, stride=1, mode="zeros"):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode=mode)


def mobilevit():
    model = timm.create_model("mobilevit_xxs")
    for index in (2, 3, 4):
        del model.stages[index][1].transformer[1:]
    return model


def efficientnet_lite():
    model = timm.create_model("tf_efficientnet_lite0")
    for stage in model.blocks:
        del stage[2:]
    return model


def style_transfer():
    def layer(*arguments, relu=True):
        reflecting = conv(*arguments, mode="reflect")
        norm = nn.InstanceNorm2d(reflecting.out_channels, affine=True)
        return nn.Sequential(reflecting, norm, nn.ReLU() if relu else nn.Identity())

    layers = [layer(3, 32, 9), layer(32, 64, 3, 2), layer(64, 128, 3, 2)]
    layers += [Skip(layer(128, 128), layer(128, 128, relu=False)) for _ in range(2)]
    for width in (128, 64):
        layers += [nn.Upsample(scale_factor=2), layer(width, width // 2)]
    return nn.Sequential(*layers, conv(32, 3, 9, mode="reflect"))


class Level(nn.Module):
    """One level of a U-Net with circular padding, and all the levels below it."""

    def __init__(self, inputs, width, below):
        super().__init__()
        self.encode = self.twice(inputs, width)
        self.inner = Level(width, 2 * width, below - 1) if below else None
        if below:
            self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.decode = self.twice(2 * width, width)

    @staticmethod
    def twice(inputs, width):
        convs = [conv(count, width, mode="circular") for count in (inputs, width)]
        return nn.Sequential(*(nn.Sequential(c, nn.BatchNorm2d(width), nn.ReLU()) for c in convs))

    def forward(self, x):
        x = self.encode(x)
        if self.inner is None:
            return x
        return self.decode(torch.cat([self.up(self.inner(F.max_pool2d(x, 2))), x], 1))


def espcn():
    features = [conv(3, 64, 5), nn.ReLU(), conv(64, 32), nn.ReLU()]
    return nn.Sequential(*features, conv(32, 27), nn.PixelShuffle(3))


def edsr():
    blocks = [Skip(conv(32, 32), nn.ReLU(), conv(32, 32)) for _ in range(2)]
    doublings = [nn.Sequential(conv(32, 128), nn.PixelShuffle(2)) for _ in range(2)]
    return nn.Sequential(conv(3, 32), Skip(*blocks, conv(32, 32)), *doublings, conv(32, 3))


class LRASPP(nn.Module):
    def __init__(self, decide):
        super().__init__()
        build = torchvision.models.segmentation.lraspp_mobilenet_v3_large
        self.model, self.decide = build(weights_backbone=None), decide
        self.model.backbone.update({str(block): nn.Identity() for block in (3, 6, 9, 10, 12, 15)})

    def forward(self, x):
        return self.decide(self.model(x)["out"], 1)


def separable(inputs, outputs, stride=1):
    depthwise = nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs)
    return nn.Sequential(depthwise, conv(inputs, outputs, 1), nn.ReLU())


class FlipAveraging(nn.Module):
    """Heatmaps of a BGR image, averaged with those of its mirror image."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(conv(3, 16, 3, 2), separable(16, 32, 2), conv(32, 17, 1))

    def forward(self, x):
        x = x.flip(1)
        return self.net(x) + self.net(x.flip(3)).flip(3)


class Pyramid(nn.Module):
    """A feature pyramid of separable convolutions."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = conv(3, 32, 3, 2), separable(32, 8)
        self.down = nn.ModuleList(separable(32, 32, 2) for _ in range(2))

    def forward(self, x):
        levels = [self.stem(x)]
        for down in self.down:
            levels.append(down(levels[-1]))
        x = levels.pop()
        for level in reversed(levels):
            x = level + F.interpolate(x, scale_factor=2)
        return self.head(x)


class Sharpening(nn.Module):
    """An unsharp mask whose Gaussian is computed in `forward`, before a small network."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(conv(3, 16, 3, 2), separable(16, 32, 2))

    def forward(self, x):
        bell = (-((torch.arange(5.0) - 2) ** 2) / 2).softmax(0)
        blurred = F.conv2d(x, bell.outer(bell).expand(3, 1, 5, 5), padding=2, groups=3)
        return self.net(2 * x - blurred)


# Each model, and the height and width of its input. The geometric means are over these.
MODELS = {
    "convnext_atto": (partial(timm.create_model, "convnext_atto", depths=(1, 1, 3, 1)), 224, 224),
    "swin_t": (
        partial(timm.create_model, "swin_tiny_patch4_window7_224", depths=(2, 2, 2, 1)),
        224,
        224,
    ),
    "vit_tiny": (partial(timm.create_model, "vit_tiny_patch16_224", depth=3), 224, 224),
    "mobilevit_xxs": (mobilevit, 256, 256),
    "shufflenet_v2": (
        partial(torchvision.models.ShuffleNetV2, [2, 4, 2], [24, 116, 232, 464, 1024]),
        224,
        224,
    ),
    "tf_efficientnet_lite0": (efficientnet_lite, 224, 224),
    "style_johnson": (style_transfer, 224, 224),
    "unet_circular": (lambda: nn.Sequential(Level(3, 16, 2), conv(16, 4, 1)), 128, 256),
    "espcn": (espcn, 180, 320),
    "edsr_x4": (edsr, 96, 96),
    "lraspp_softmax": (partial(LRASPP, torch.softmax), 320, 320),
    "lraspp_argmax": (partial(LRASPP, torch.argmax), 320, 320),
}
# One for each rule that none of those needs.
SMALL_MODELS = {
    "flip_averaging": (FlipAveraging, 256, 192),
    "feature_pyramid": (Pyramid, 224, 224),
    "sharpening": (Sharpening, 224, 224),
}
# These six again, with a height and a width of any multiple of the number, up to 512.
DYNAMIC = {
    "dynamic style_johnson": 4,
    "dynamic unet_circular": 4,
    "dynamic espcn": 2,
    "dynamic convnext_atto": 32,
    "dynamic shufflenet_v2": 32,
    "dynamic lraspp_softmax": 32,
}
# timm's models, uncut and at their own input size. The rules were tuned on these six.
_PUBLISHED = """efficientvit_b0 edgenext_xx_small levit_128s fastvit_t8 ghostnetv2_100
    poolformer_s12"""
# One small member of each other mobile family. Ten are drawn, and nothing is tuned on them.
_OTHERS = """convnextv2_atto dla46_c efficientformer_l1 efficientformerv2_s0 efficientvit_m0
    fasternet_t0 fbnetc_100 hardcorenas_a inception_next_atto lcnet_100 mixnet_s mnasnet_100
    mobilenetv3_small_100 mobilenetv4_conv_small mobileone_s0 mobilevitv2_050 pit_ti_224
    regnety_002 repghostnet_100 repvit_m0_9 rexnet_100 shvit_s1 starnet_s1 swiftformer_xs
    tiny_vit_5m_224 tinynet_e"""
GROUPS = {
    "twelve": list(MODELS),
    "small": list(SMALL_MODELS),
    "dynamic": list(DYNAMIC),
    "published": _PUBLISHED.split(),
    "unseen": sorted(random.Random(0).sample(_OTHERS.split(), 10)),
}


def build(name):
    """The model in evaluation mode, with batch norms that fit its activations, and an input."""
    if (name := name.removeprefix("dynamic ")) in MODELS | SMALL_MODELS:
        make, height, width = (MODELS | SMALL_MODELS)[name]
    else:
        _, height, width = timm.get_pretrained_cfg(name).input_size
        make = partial(timm.create_model, name)
    torch.manual_seed(0)
    model = make()
    with torch.no_grad():
        # Layer scales and the like start at 0 or 1, which would let XNNPACK drop them.
        for vector in (each for each in model.parameters() if each.squeeze().dim() == 1):
            vector.add_(0.1 * torch.randn_like(vector))
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, height, width)], model)
    return model.eval().requires_grad_(False), torch.randn(1, 3, height, width)


def dynamic_shapes(name):
    if step := DYNAMIC.get(name):
        sides = (step * Dim(side, min=max(16 // step, 3), max=512 // step) for side in "hw")
        return [dict(zip((2, 3), sides, strict=True))]
    return None
