"""Dynamic sizes and run-time amounts. Each program also runs at sizes that it was not traced at."""

import math

import pytest
import torch
import torch.nn.functional as F
from coreml_lowering import IOS18, Model, assert_delegated, export, lower, specs, stock_fails
from coreml_pad_cases import MODES
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from torch import nn

from coreml_padfix import CoreMLPartitioner

HEIGHT_AND_WIDTH = {2: (33, 5000), 3: (33, 5000)}


def images():
    """The example, one that needs no padding, and one whose size fp16 cannot hold."""
    return [torch.randn(1, 2, *size) for size in ((41, 50), (64, 64), (4099, 35))]


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.sample(1)
def test_fixed_amounts_on_dynamic_axes_need_no_gather(mode):
    lowered = assert_delegated(
        lambda x: F.pad(x, (1, -1, 1, 1, 2, 2), mode),
        torch.randn(1, 2, 6, 7, 8),
        torch.randn(1, 2, 4, 16, 5),
        dynamic=dict.fromkeys((2, 3, 4), (4, 16)),
    )
    assert "gather" not in lowered.mil_operators


def test_replication_is_not_native_where_the_axis_may_be_too_short():
    model, frames = (
        Model(lambda x: F.pad(x, (2, 0), "replicate")),
        torch.export.Dim("t", min=1, max=9),
    )
    lowered = lower(
        torch.export.export(model, (torch.randn(1, 2, 5),), dynamic_shapes=({2: frames},))
    )
    assert "pad" not in lowered.mil_operators
    lowered.assert_matches(model, torch.randn(1, 2, 1))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sample(2)
def test_pad_to_a_multiple(mode):
    def model(x):
        return F.pad(x, (0, -x.shape[3] % 32, 0, (32 - x.shape[2] % 32) % 32), mode)

    assert stock_fails(model, images()[0], HEIGHT_AND_WIDTH)
    assert_delegated(model, *images(), dynamic=HEIGHT_AND_WIDTH)


@pytest.mark.parametrize(
    "amount",
    [
        pytest.param(lambda size: (size + 31) // 32 * 32 - size, id="floor division"),
        pytest.param(lambda size: math.ceil(size / 32) * 32 - size, id="ceil"),
        pytest.param(lambda size: size - math.floor(size / 32) * 32, id="floor"),
        pytest.param(lambda size: torch.sym_max(50 - size, 0), id="max"),
        pytest.param(lambda size: torch.sym_min(size - 40, 7), id="min"),
        pytest.param(lambda size: 50 - size, id="either sign"),
    ],
)
@pytest.mark.sample(3)
def test_amounts_are_exact_at_any_size(amount):
    def model(x):
        return F.pad(x, (0, 0, 0, amount(x.shape[2])), value=2)

    assert_delegated(model, *images(), dynamic={2: (33, 5000), 3: (33, 99)})


def test_a_model_can_crop_its_padding_off_again():
    def model(x, conv):
        height, extra = x.shape[2], -x.shape[2] % 8
        padded = F.pad(x, (0, 0, extra // 2, extra - extra // 2), "replicate")
        return F.interpolate(conv(padded), scale_factor=(2.0, 1.0)).narrow(2, extra // 2, height)

    assert_delegated(
        Model(model, nn.Conv2d(2, 2, 3, (2, 1), 1)), *images(), dynamic=HEIGHT_AND_WIDTH
    )


def test_a_gather_reads_the_size_after_a_stride_exactly():
    def model(x, conv):
        return F.pad(conv(x), (0, x.shape[2] - 30, 0, 0), "replicate")

    x, wide = torch.randn(1, 2, 41, 50), torch.randn(1, 2, 33, 4999)
    assert_delegated(Model(model, nn.Conv2d(2, 2, 3, 2)), x, wide, dynamic=HEIGHT_AND_WIDTH)


def test_a_run_time_pad_in_an_autocast_region_is_delegated():
    def model(x):
        extra = -x.shape[2] % 8
        with torch.autocast("cpu", enabled=False):
            return F.pad(x, (1, 1, 0, extra), "circular")

    assert_delegated(model, *images(), dynamic=HEIGHT_AND_WIDTH)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_run_time_pads_of_tokens_and_masks_are_exact(dtype):
    x, other = (torch.randint(2, (2, length)).mul(70_001).to(dtype) for length in (9, 16))
    assert_delegated(
        lambda x: F.pad(x, (0, -x.shape[1] % 8), value=1), x, other, dynamic={1: (4, 99)}, **IOS18
    )


def test_an_axis_may_be_longer_than_int16_counts():
    assert_delegated(
        lambda x: F.pad(x, (0, -x.shape[2] % 320), "reflect"),
        torch.randn(1, 1, 1000),
        torch.randn(1, 1, 70_001),
        dynamic={2: (400, 200_000)},
        **IOS18,
    )


def test_a_run_time_pad_of_rank_1_stays_native():
    lowered = assert_delegated(
        lambda x: F.pad(x, (1, -x.shape[0] % 8)),
        torch.randn(9),
        torch.randn(16),
        dynamic={0: (4, 99)},
    )
    assert "pad" in lowered.mil_operators


def test_enumerated_shapes_still_apply():
    model = Model(lambda x: F.pad(x, (0, -x.shape[2] % 8), "circular"))
    program = export(model, torch.randn(1, 2, 13), {2: (9, 99)})
    shapes = CoreMLBackend.generate_enumerated_shapes_compile_spec(
        program, {"x": [[1, 2, 13], [1, 2, 16]]}
    )
    lowered = lower(
        program, CoreMLPartitioner(compile_specs=[*specs(), shapes], lower_full_graph=True)
    )
    lowered.assert_matches(model, torch.randn(1, 2, 16))
