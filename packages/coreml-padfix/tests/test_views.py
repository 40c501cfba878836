"""Pixel shuffles, windows and diagonals, which only move data."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from coreml_lowering import IOS18, assert_delegated, export, lower, lower_on_stock, stock_fails

from core_dimorder import apply_rules
from core_dimorder.graph import arguments, rank
from coreml_padfix import RULES
from coreml_padfix.rules.views import diagonal, unfolded, unshuffled

IMAGE = (1, 4, 6, 8)


def test_the_forms_equal_pytorch():
    x = torch.randn(2, 12, 6)
    for axis, size, step in itertools.product((1, -1), range(1, 7), range(1, 8)):
        assert torch.equal(unfolded(x, axis, size, step), x.unfold(axis, size, step))
    for offset, axes in itertools.product((-1, 0, 1), itertools.permutations((0, 1, -1), 2)):
        assert torch.equal(diagonal(x, offset, *axes), x.diagonal(offset, *axes))
    for factor in (1, 2, 3):
        assert torch.equal(unshuffled(x, factor), F.pixel_unshuffle(x, factor))


@pytest.mark.parametrize("view", [lambda x: x.unfold(3, 5, 2), lambda x: x.diagonal(1, 2, 3)])
def test_no_slice_starts_inside_the_last_axis(view):
    """On the Neural Engine of M1 and M2 chips, such a slice overflows above 4,094."""
    program, _ = apply_rules(export(view, torch.randn(IMAGE)), RULES)
    slices = program.graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor)
    starts = [arguments(n)["start"] for n in slices if arguments(n)["dim"] in (-1, rank(n) - 1)]
    assert starts
    assert not any(starts)


def test_pixel_unshuffle_is_spelled_out_only_before_ios_16():
    model, x = torch.nn.PixelUnshuffle(2), torch.randn(IMAGE)
    assert stock_fails(model, x)
    assert assert_delegated(model, x).mil_operators == ["reshape", "transpose", "reshape"]
    assert assert_delegated(model, x, **IOS18).mil_operators == ["pixel_unshuffle"]


def test_pixel_shuffle_needs_no_batch():
    model, x = torch.nn.PixelShuffle(2), torch.randn(IMAGE[1:])
    assert stock_fails(model, x)
    assert_delegated(model, x)


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x.unfold(3, 4, 2), id="unfold"),
        pytest.param(lambda x: x[0].unfold(1, 3, 2).unfold(2, 5, 1), id="patches"),
        pytest.param(lambda x: x.diagonal(0, 2, 3), id="diagonal"),
        pytest.param(lambda x: torch.linalg.diagonal(x, offset=-2), id="linalg"),
        pytest.param(lambda x: x[0, 0].diag(1), id="diag"),
    ],
)
@pytest.mark.sample(2)
def test_a_view_that_leaves_stocks_delegate_stays_in_ours(view):
    def model(x):
        return view(x + 1) * 2

    x = torch.randn(IMAGE)
    assert stock_fails(model, x) or lower_on_stock(export(model, x)).on_cpu
    assert_delegated(model, x)


def test_a_view_that_is_written_to_is_left_alone():
    def model(x):
        y = x + 1
        y.diagonal().mul_(2)
        return y

    (finding,) = apply_rules(export(model, torch.randn(4, 4)), RULES)[1]
    assert (finding.kind, "written in place" in finding.reason) == ("refused", True)


def test_long_windows_take_few_operators():
    lowered = assert_delegated(lambda x: x.unfold(1, 200, 1), torch.randn(1, 256))
    assert len(lowered.mil_operators) < 32


def test_a_scale_factor_that_gives_no_whole_size_stays_on_the_cpu():
    def model(x):
        return F.interpolate(x + 1, scale_factor=1.5, mode="bilinear")

    x = torch.randn(1, 2, 5, 7)
    assert stock_fails(model, x)
    with pytest.warns(UserWarning, match="no whole size"):
        lowered = lower(export(model, x))
    assert lowered.on_cpu == ["aten.upsample_bilinear2d.vec"]
    lowered.assert_matches(model, x, tolerance=2e-3)
