"""What each of arm-flip's rewrites for speed saves on a whole model, by leaving it out."""

import functools

import pytest
import torch
from arm_lowering import U55, U85, lower
from camera_models import Camera, frame
from movement_models import MODELS, build
from test_arm_flip import ESTIMATED, FOLDING, network
from test_camera import raw_frames

from arm_flip import quantizers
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


def cycles(name, target):
    torch.manual_seed(0)
    if name in MODELS:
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


@pytest.mark.parametrize(
    ("rule", "name"), [("carry-turn", "quarter_turn"), ("fold-front-end", "bgr_mean_std")]
)
def test_a_rule_of_the_quantizer_pays(rule, name, figure, monkeypatch):
    whole, rules = whole_cycles(name, U55), quantizers.rules_after_training
    monkeypatch.setattr(
        quantizers, "rules_after_training", lambda c: tuple(r for r in rules(c) if r.name != rule)
    )
    saved = 1 - whole / cycles(name, U55)
    figure(f"{rule} on {name}, {U55}: share of the cycles saved", saved, kind=ESTIMATED)
    assert saved >= 0.03
