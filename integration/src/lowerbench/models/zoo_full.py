"""The suite of published architectures, uncut and at their own input size.

Each has its pretrained weights where they can be downloaded, and seeded ones elsewhere.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lowerbench.models import libraries, networks
from lowerbench.models.model import Call, Model, Normalization
from lowerbench.models.seeding import seeded_note
from lowerbench.settings import Settings

Loader = Callable[[Settings], Model]


def _hub(name: str, side: int, architecture: str, **config: Any) -> Loader:
    """`config` is where the published model differs from its class's defaults."""

    def load(settings: Settings) -> Model:
        from lowerbench.models import huggingface

        return huggingface.load_or_seed(name, settings, side, architecture, **config)

    return load


def _own(build: Callable[[], nn.Module], *shape: int) -> Loader:
    def load(_: Settings) -> Model:
        example = Call((torch.zeros(1, 3, *shape),), {})
        note = seeded_note(LookupError("no model hub has them"))
        return Model(build(), example, normalization=Normalization(), seeded=True, notes=[note])

    return load


MODELS: dict[str, Loader] = {
    "resnet50": partial(libraries.load_timm, "resnet50.a1_in1k"),
    "mobilenet_v2": partial(libraries.load_torchvision, "mobilenet_v2"),
    "shufflenet_v2": partial(libraries.load_torchvision, "shufflenet_v2_x1_0"),
    "convnext_tiny": partial(libraries.load_timm, "convnext_tiny.fb_in1k"),
    "swin_tiny": partial(libraries.load_torchvision, "swin_t"),
    "vit_base": _hub(
        "google/vit-base-patch16-224", 224, "ViTForImageClassification", num_labels=1000
    ),
    "dinov2_small": _hub(
        "facebook/dinov2-small",
        224,
        "Dinov2Model",
        hidden_size=384,
        num_attention_heads=6,
        image_size=518,
    ),
    "segformer_b0": _hub(
        "nvidia/segformer-b0-finetuned-ade-512-512",
        512,
        "SegformerForSemanticSegmentation",
        num_labels=150,
    ),
    "detr_resnet50": _hub("facebook/detr-resnet-50", 800, "DetrForObjectDetection", num_labels=91),
    "espcn_x3": _own(partial(networks.espcn, 3), 360, 640),
    "style_transfer": _own(networks.FastStyle, 256, 256),
}
