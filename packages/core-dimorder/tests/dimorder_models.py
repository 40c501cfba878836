"""Whole vision models with seeded weights, for the tests and the benchmarks."""

import timm
import torch
from torch import nn
from torchvision import models
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64)):
        super().__init__()
        pairs = list(zip((3, *widths), widths, strict=False))
        self.down = nn.ModuleList(self.block(a, b) for a, b in pairs)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairs[:0:-1])
        self.up = nn.ModuleList(self.block(2 * a, a) for a, _ in pairs[:0:-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    @staticmethod
    def block(a, b):
        return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU())

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([grow(x), skip], 1))
        return self.head(x)


MODELS = {
    "resnet18": models.resnet18,
    "resnet50": models.resnet50,
    "mobilenet_v2": models.mobilenet_v2,
    "mobilenet_v3_small": models.mobilenet_v3_small,
    "efficientnet_b0": models.efficientnet_b0,
    "shufflenet_v2": models.shufflenet_v2_x0_5,
    "squeezenet": models.squeezenet1_1,
    "vit_tiny": lambda size: timm.create_model("vit_tiny_patch16_224", img_size=size),
    "convnext_atto": lambda: timm.create_model("convnext_atto", ls_init_value=0.5),
    "lraspp": lambda: models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
    "resnet18_fpn": lambda: resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d
    ),
    "unet": UNet,
}


def build(name, size=224):
    """A contiguous model and its input. Batch norms are calibrated, so that outputs vary."""
    torch.manual_seed(0)
    model = MODELS[name](size) if name == "vit_tiny" else MODELS[name]()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(4, 3, size, size))
    return model.eval(), torch.randn(1, 3, size, size)
