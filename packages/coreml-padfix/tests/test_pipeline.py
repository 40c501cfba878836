"""A coremltools pass is left out where it would break the program, and only there."""

import json

import pytest
import torch
import torch.nn.functional as F
from coreml_lowering import (
    FP32,
    Model,
    assert_delegated,
    export,
    lower,
    lower_on_stock,
    stock_fails,
)
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch import nn

VIDEO = (1, 2, 5, 6, 7)


def pipelines(lowered):
    """The passes that each delegate was compiled with, or None for the default ones."""
    modules = get_lowered_backend_modules(lowered.edge.exported_program().graph_module)
    by_key = [{spec.key: spec.value for spec in module.compile_specs} for module in modules]
    return [json.loads(specs.get("pass_pipeline", "null")) for specs in by_key]


def before_a_convolution(mode, order):
    def model(x, conv):
        return conv(F.pad(x, (1, 1, 0, 0, 0, 0), mode).clone().permute(order) * 1)

    return Model(model, nn.Conv3d(2, 3, 3))


def twice(first, second):
    return lambda x: F.pad(F.pad(x, first, "reflect").clone(), second, "reflect")


def reflect_by_hand(x, conv):
    return conv(torch.cat([x[..., 1:2], x, x[..., -2:-1]], 4).permute(0, 1, 4, 2, 3))


@pytest.mark.parametrize(
    ("name", "model", "shape"),
    [
        ("fuse_pad_conv", before_a_convolution("replicate", (0, 1, 4, 2, 3)), VIDEO),
        ("merge_consecutive_paddings", twice((3, 0), (0, 6)), (1, 3, 4)),
        ("use_reflection_padding", Model(reflect_by_hand, nn.Conv3d(2, 3, 3)), VIDEO),
    ],
)
def test_a_pass_that_would_break_the_program_is_left_out(name, model, shape):
    x = torch.randn(shape)
    assert stock_fails(model, x)
    lowered = assert_delegated(model, x)
    (notice,) = lowered.findings
    assert notice.kind == "notice"
    assert name in notice.reason
    assert f"common::{name}" not in pipelines(lowered)[0]


@pytest.mark.parametrize("scale", [nn.BatchNorm2d(4).eval(), None], ids=["norm", "product"])
def test_a_scale_after_a_grouped_transposed_convolution_meets_its_own_channels(scale):
    gains, x = torch.tensor([1.0, 2, 3, 4]), torch.randn(1, 8, 4, 4)
    if scale:
        scale.weight.data = gains
    scale = scale or Model(lambda y: y * gains.view(1, 4, 1, 1))
    model = nn.Sequential(nn.ConvTranspose2d(8, 4, 2, 2, groups=2), scale).eval()
    assert stock_fails(model, x)
    assert_delegated(model, x)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (before_a_convolution("constant", (0, 1, 4, 2, 3)), VIDEO),
        (before_a_convolution("replicate", (0, 1, 2, 4, 3)), VIDEO),
        (twice((3, 0), (0, 3)), (1, 3, 4)),
        (nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"), (1, 3, 7, 8)),
    ],
)
@pytest.mark.sample(2)
def test_other_programs_get_every_pass_and_fuse_as_on_stock(model, shape):
    x = torch.randn(shape)
    lowered = assert_delegated(model, x)
    assert pipelines(lowered) == [None]
    assert lowered.mil_operators == lower_on_stock(export(model, x)).mil_operators


def test_the_users_passes_and_specs_apply_otherwise():
    chosen = ["common::const_elimination", "common::merge_consecutive_paddings"]
    model, x = twice((3, 0), (0, 6)), torch.randn(1, 3, 4)
    lowered = assert_delegated(model, x, tolerance=0, pass_names=chosen, **FP32)
    assert pipelines(lowered) == [["common::const_elimination"]]


def test_only_the_delegate_at_risk_loses_the_pass():
    def model(x):
        # Core ML has no asinh, so it parts two delegates.
        return twice((3, 0), (0, 6))(x.relu().asinh())

    x = torch.randn(1, 3, 4)
    lowered = lower(export(model, x))
    assert sorted(passes is None for passes in pipelines(lowered)) == [False, True]
    lowered.assert_matches(model, x)
