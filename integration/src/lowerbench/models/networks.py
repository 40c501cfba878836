"""Published architectures that torchvision and timm do not have, for the zoo."""

import itertools
from collections import OrderedDict
from typing import Any, Literal

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.video import resnet as video
from torchvision.ops import FeaturePyramidNetwork

from lowerbench.models.model import IMAGENET

Padding = Literal["zeros", "reflect", "replicate", "circular"]


def _block(inputs: int, outputs: int, stride: int = 1, padding: Padding = "zeros") -> nn.Sequential:
    # With a bias: without one, stock folds the batch norm wrongly if the block is called twice.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, padding_mode=padding),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class UNet(nn.Module):
    """Segmentation: an encoder and a decoder of three levels, joined by skip connections."""

    def __init__(self, padding: Padding = "zeros", classes: int = 4) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            _block(inputs, outputs, padding=padding)
            for inputs, outputs in itertools.pairwise((3, 16, 32, 64))
        )
        self.up = nn.ModuleList(_block(3 * width, width, padding=padding) for width in (32, 16))
        self.head = nn.Conv2d(16, classes, 1)

    def forward(self, x: Tensor) -> Any:
        skips = []
        for level, block in enumerate(self.down):
            x = block(F.max_pool2d(x, 2) if level else x)
            skips.append(x)
        for block, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skip], 1))
        return self.head(x)


class Pyramid(nn.Module):
    """A detection backbone: ResNet-10 under a feature pyramid, with a dict of outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.body = timm.create_model(
            "resnet10t", features_only=True, out_indices=(2, 3, 4), channels=(16, 32, 64, 128)
        )
        self.fpn = FeaturePyramidNetwork([32, 64, 128], 32)

    def forward(self, x: Tensor) -> Any:
        return self.fpn(OrderedDict(zip(("p3", "p4", "p5"), self.body(x), strict=True)))


def _stage(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.ReflectionPad2d(kernel // 2),
        nn.Conv2d(inputs, outputs, kernel, stride),
        nn.InstanceNorm2d(outputs, affine=True),
        nn.ReLU(),
    )


class StyleTransfer(nn.Module):
    """Feed-forward style transfer with one residual block: reflect padding and instance norms."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(_stage(3, 16, 5), _stage(16, 32, 3, stride=2))
        self.residual = _stage(32, 32, 3)
        self.decoder = nn.Sequential(
            nn.Upsample(scale_factor=2), nn.Conv2d(32, 3, 5, padding=2, padding_mode="reflect")
        )

    def forward(self, x: Tensor) -> Any:
        x = self.encoder(x)
        return self.decoder(x + self.residual(x))


class FastStyle(nn.Module):
    """The whole network of fast neural style: five residual blocks, at a quarter of the size."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(_stage(3, 32, 9), _stage(32, 64, 3, 2), _stage(64, 128, 3, 2))
        self.blocks = nn.ModuleList(
            _stage(128, 128, 3) + _stage(128, 128, 3)[:-1] for _ in range(5)
        )
        self.decoder = nn.Sequential(
            nn.Upsample(scale_factor=2),
            _stage(128, 64, 3),
            nn.Upsample(scale_factor=2),
            _stage(64, 32, 3),
            nn.Conv2d(32, 3, 9, padding=4, padding_mode="reflect"),
        )

    def forward(self, x: Tensor) -> Any:
        x = self.encoder(x)
        for block in self.blocks:
            x = x + block(x)
        return self.decoder(x)


class FlipAveraging(nn.Module):
    """Takes BGR frames, and averages the network's maps for a frame and for its mirror image."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, bgr: Tensor) -> Any:
        rgb = bgr.flip(1)
        mirrored = self.network(rgb.flip(3)).flip(3)
        return (self.network(rgb) + mirrored) / 2


class FrameToLabels(nn.Module):
    """Takes a camera's frame, uint8 and NHWC with blue first, and gives each pixel's class."""

    def __init__(self, classes: int = 8) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(IMAGENET.mean).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(IMAGENET.std).view(3, 1, 1))
        self.network = heatmaps(classes)

    def forward(self, frame: Tensor) -> Any:
        rgb = frame.permute(0, 3, 1, 2).flip(1).float() / 255
        scores = self.network((rgb - self.mean) / self.std)
        scores = F.interpolate(scores, scale_factor=2, mode="bilinear")
        return scores.softmax(1).argmax(1).int()


def heatmaps(joints: int = 17) -> nn.Module:
    """Pose estimation: a strided encoder, and a head with a map for each joint."""
    return nn.Sequential(
        _block(3, 16, 2), _block(16, 32, 2), _block(32, 32), nn.Conv2d(32, joints, 1)
    )


def espcn(scale: int = 2) -> nn.Module:
    """Super-resolution by sub-pixel convolution."""
    return nn.Sequential(
        nn.Conv2d(3, 64, 5, padding=2),
        nn.Tanh(),
        nn.Conv2d(64, 32, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(32, 3 * scale**2, 3, padding=1),
        nn.PixelShuffle(scale),
    )


def tiny_yolo(anchors: int = 5, classes: int = 20) -> nn.Module:
    """The Tiny YOLOv2 detector, at a quarter of its width and with four poolings."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise((3, 8, 16, 32, 64, 128)):
        layers += [*_block(inputs, outputs)[:2], nn.LeakyReLU(0.1), nn.MaxPool2d(2)]
    return nn.Sequential(*layers[:-1], nn.Conv2d(128, anchors * (5 + classes), 1))


def r3d(padding: Padding, classes: int = 100) -> nn.Module:
    """The R3D video ResNet at a quarter of its width, with one block in each stage."""
    layers: list[nn.Module] = [
        nn.Conv3d(3, 16, (3, 7, 7), (1, 2, 2), (1, 3, 3), bias=False),
        nn.BatchNorm3d(16),
        nn.ReLU(),
        video.BasicBlock(16, 16, video.Conv3DSimple),
    ]
    for inputs, outputs in itertools.pairwise((16, 32, 64, 128)):
        shortcut = nn.Sequential(nn.Conv3d(inputs, outputs, 1, 2), nn.BatchNorm3d(outputs))
        layers.append(video.BasicBlock(inputs, outputs, video.Conv3DSimple, 2, shortcut))
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(128, classes))
    for layer in network.modules():
        if isinstance(layer, nn.Conv3d) and any(layer.padding):
            layer.padding_mode = padding
    return network
