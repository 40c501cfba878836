"""What each of XNNPACK's rules for speed gains on a whole model, measured by leaving it out.

A rule stays if it takes operators off the CPU, or saves 3% of the time.
"""

import time
from functools import cache

import pytest
import test_camera
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from movement_models import build as build_moving
from xnnpack_lowering import lower
from xnnpack_models import build, dynamic_shapes
from xnnpack_programs import load, race

import core_dimorder
from core_dimorder.xnnpack import XnnpackPartitioner
from core_dimorder.xnnpack.rules import FOR_SPEED

RULES_OF = {
    "BGR, mean and deviation": "fold-front-end",
    "quarter turn": "flip",
    "labels": "argmax drop-monotonic",
    "image": "uint8-image",
    "boxes": "softmax split",
    "peaks": "comparison",
    "video_replicate": "conv3d",
    "feature_pyramid": "upsampling",
    "sharpening": "fold-constants",
    "unet_circular": "pad",
    "style_johnson": "instance-norm",
    "convnext_atto": "large-depthwise layer-norm",
    "vit_tiny": "attention select",
    "swin_t": "roll",
    "dynamic lraspp_softmax": "dynamic-resize hardsigmoid cast-constant",
    "edgenext_xx_small": "matmul reduction broadcast",
    "ghostnetv2_100": "idle",
    "fastvit_t8": "depth-multiplier",
    "poolformer_s12": "group-norm",
}
MODEL_OF = {rule: name for name, rules in RULES_OF.items() for rule in rules.split()}


@cache
def case(name):
    cameras = dict(test_camera.models())
    return cameras.get(name) or (build_moving if name == "video_replicate" else build)(name)


@cache
def lowered(name, without=None):
    class Partitioner(XnnpackPartitioner):
        RULES = tuple(rule for rule in XnnpackPartitioner.RULES if rule.name != without)

    entry, shapes = core_dimorder.to_edge_transform_and_lower, dynamic_shapes(name)
    return lower(*case(name), partitioner=Partitioner(), entry=entry, dynamic_shapes=shapes)


def test_every_rule_has_a_model():
    assert set(MODEL_OF) == {rule.name for rule in FOR_SPEED}


@pytest.mark.parametrize(("rule", "name"), MODEL_OF.items())
def test_a_rule_pays(rule, name, figure):
    _unsafe_reset_threadpool(1)
    programs, (_, x) = {"with": lowered(name), "without": lowered(name, rule)}, case(name)
    sides = {side: (load(each.program.buffer), x) for side, each in programs.items()}
    times = race(sides, time.process_time)
    saved = 1 - times["with"] / times["without"]
    kernels = len(programs["without"].kernels) - len(programs["with"].kernels)
    figure(f"{rule} on {name}: share of the time saved", saved, kind="measured")
    figure(f"{rule} on {name}: calls of CPU kernels saved", kernels, kind="counted")
    assert saved >= 0.03 or kernels > 0
