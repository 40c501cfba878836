"""From a camera's frame to an answer. Core ML takes no bytes, so the cast stays on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from camera_models import FRONTS, RAW, Camera, camera
from coreml_lowering import FP32, assert_close, assert_delegated, export, lower, rules_of
from torch import nn


@pytest.mark.parametrize("name", FRONTS)
@pytest.mark.sample(2)
def test_a_frame_is_cropped_and_cast_and_the_rest_is_one_delegate(name):
    model, (x,) = camera(name)
    lowered = lower(export(model, x))
    assert lowered.delegates == 1
    assert [op for op in lowered.on_cpu if "slice" not in op] == [
        *["aten.view_copy.default"] * (name == "flat"),
        "dim_order_ops._to_dim_order_copy.default",
    ]
    lowered.assert_matches(model, x, tolerance=5e-3)


@pytest.mark.parametrize("name", RAW)
@pytest.mark.sample(1)
def test_a_raw_frame_is_cast_and_the_rest_is_one_delegate(name):
    model, planes = camera(name)
    lowered = lower(torch.export.export(model, planes))
    assert lowered.delegates == 1
    assert lowered.on_cpu == ["dim_order_ops._to_dim_order_copy.default"] * len(planes)
    assert_close(lowered.run(planes), model(*planes).detach(), 5e-3)


def test_a_label_map_needs_no_softmax():
    def labels(x):
        return F.interpolate(x, scale_factor=2.0, mode="bilinear").softmax(1).argmax(1)

    model = Camera(lambda x: (x.flip(1) - 0.5) * 4, nn.Conv2d(3, 5, 3), labels)
    lowered = assert_delegated(model, torch.rand(1, 3, 16, 16), **FP32)
    assert rules_of(lowered) == ["fold-front-end", "drop-monotonic"]
    assert lowered.mil_operators == ["sub", "conv", "upsample_bilinear", "reduce_argmax"]
