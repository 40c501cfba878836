"""What each of arm-flip's rewrites for speed saves on a whole model, by leaving it out."""

import functools

import pytest
import timm
import torch
from arm_lowering import U55, U85, lower
from camera_models import Camera, frame
from movement_models import MODELS, build
from test_arm_flip import ESTIMATED, FOLDING, network
from test_camera import raw_frames
from torch import nn

from arm_flip import TOSAPartitioner, quantizers
from arm_flip.cost import search

# Each stage of the search, a model that has what it matches, and a target.
STAGES = {
    "layout_matches": ("pad_reflect", U55),
    "copy_matches": ("pad_reflect", U55),
    "transpose_matches": ("espcn", U55),
    "sum_matches": ("style", U85),
    "constant_matches": ("swin_block", U55),
    "rescale_matches": ("swin_block", U55),
    "conv3d_matches": ("video_replicate", U85),
    "crop_matches": ("crop", U55),
    "packing_matches": ("nv12", U55),
}


def labels():
    head = lambda x: x.softmax(1).argmax(1).int()  # noqa: E731
    return Camera(nn.Identity(), network(), head), torch.randn(1, 3, 96, 96)


def preactivation():
    """Each block starts with a batch norm, which no convolution before it can take."""
    model = timm.create_model("resnetv2_18", layers=[1] * 4, width_factor=0.25, num_classes=10)
    return model.eval(), torch.randn(1, 3, 96, 96)


OWN = {"labels": labels, "preactivation": preactivation}


def cycles(name, target):
    torch.manual_seed(0)
    if name in OWN:
        model, *inputs = OWN[name]()
    elif name in MODELS:
        model, *inputs = build(name)
    elif name in FOLDING:
        front, *size = FOLDING[name]
        model, inputs = Camera(front, network()), [frame(1, *size, 3)]
    else:
        model, *inputs = dict(raw_frames(96, 96))[name]
    return lower(model, tuple(inputs), target).cycles


# The cycles with every rule, so it is called before any rule is left out.
whole_cycles = functools.cache(cycles)


def name_of(stage):
    return getattr(stage, "func", stage).__name__


def test_every_stage_has_a_model():
    assert set(STAGES) == set(map(name_of, search.ETHOS_U_STAGES))


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_pays(stage, figure, monkeypatch):
    name, target = STAGES[stage]
    whole = whole_cycles(name, target)
    others = [each for each in search.ETHOS_U_STAGES if name_of(each) != stage]
    monkeypatch.setattr(search, "ETHOS_U_STAGES", others)
    saved = 1 - whole / cycles(name, target)
    figure(f"{stage} on {name}, {target}: share of the cycles saved", saved, kind=ESTIMATED)
    assert saved >= 0.03


RULES = {
    "carry-turn": "quarter_turn",
    "fold-front-end": "bgr_mean_std",
    "drop-monotonic": "labels",
    "batch-norm": "preactivation",
}


@pytest.mark.parametrize(("rule", "name"), RULES.items())
def test_a_rule_of_the_quantizer_pays(rule, name, figure, monkeypatch):
    def without(rules):
        return tuple(each for each in rules if each.name != rule)

    whole, rules = whole_cycles(name, U55), quantizers.rules_after_training
    monkeypatch.setattr(quantizers, "rules_after_training", lambda config: without(rules(config)))
    monkeypatch.setattr(TOSAPartitioner, "RULES", without(TOSAPartitioner.RULES))
    saved = 1 - whole / cycles(name, U55)
    figure(f"{rule} on {name}, {U55}: share of the cycles saved", saved, kind=ESTIMATED)
    assert saved >= 0.03
