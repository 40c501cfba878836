"""From a camera's frame to an answer, on the XNNPACK runtime."""

import executorch.kernels.quantized  # noqa: F401  Registers the out variants of quantize.
import pytest
import torch
import torch.nn.functional as F
from against_stock import assert_costs_no_more
from camera_models import FRONTS, RAW, Camera, Detector, camera, frame
from torch import nn
from xnnpack_lowering import StockPartitioner, StockQuantizer, error, lower, quantize, rewrites

from core_dimorder.xnnpack import XNNPACKQuantizer


def work(pte):
    """The CPU kernels, less casts, and the crops and reshapes that come before one."""
    return set(pte.kernels) - {"_to_dim_order_copy", "slice_copy", "view_copy", "view"}


@pytest.mark.parametrize("name", FRONTS | RAW)
@pytest.mark.sample(3)
def test_a_frame_is_cropped_and_cast_and_the_rest_is_one_delegate(name):
    model, inputs = camera(name)
    pte = lower(model, *inputs)
    pte.assert_matches(model, inputs)
    assert (pte.delegates, work(pte)) == (1, set())
    assert_costs_no_more(pte.program, lower(model, *inputs, partitioner=StockPartitioner()).program)


@pytest.mark.parametrize("name", ["bgr", "crop", "focus", "letterbox", "quarter turn", "scale"])
@pytest.mark.sample(1)
def test_a_quantized_model_reads_its_frame_as_exactly_as_on_stock(name):
    model, inputs = camera(name)
    ours = lower(quantize(model, *inputs, quantizer=XNNPACKQuantizer()), *inputs)
    stock = quantize(model, *inputs, quantizer=StockQuantizer())
    assert "permute_copy" not in ours.kernels
    assert error(ours.load(), model, *inputs) <= 1.1 * error(stock, model, *inputs)


def test_a_folded_kernel_of_one_pixel_leaves_the_layout_as_on_stock():
    def front(x):
        return F.interpolate((x.float() / 127.5 - 1).movedim(3, 1), (18, 22))

    model = Camera(front, nn.Conv2d(4, 16, 1), lambda y: y.diagonal(1, 2, 3))
    x = frame(2, 24, 32, 4)
    pte = lower(model, x)
    assert "diagonal_copy" in pte.kernels
    assert error(pte.load(), model, x) < 1e-5


def test_a_frame_of_any_size_is_only_cast_on_the_cpu():
    model, inputs = camera("bgr")
    sides = dict.fromkeys((1, 2), torch.export.Dim.AUTO(max=64))
    pte = lower(model, *inputs, dynamic_shapes=[sides])
    pte.assert_matches(model, inputs, (frame(1, 37, 50, 3),))
    assert (pte.delegates, work(pte)) == (1, set())


def as_bytes(x):
    return x.to(torch.uint8)


def peaks(x):
    return x * (F.max_pool2d(x, 3, 1, 1) == x)


HEADS = {
    "argmax": [
        lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear").softmax(1).argmax(1),
        lambda x: x.relu().argmax(-3, keepdim=True),
        lambda x: x[0].permute(2, 1, 0).max(-1).indices,
    ],
    "comparison": [
        lambda x: peaks(x) + (F.max_pool2d(x, 3, 1, 1) <= x) * x,
        lambda x: (x > 1).float() + (x <= 1).float() * 2 + (x != 0) * x,
        lambda x: (x.relu() >= x) * x - x * (x < 0),
    ],
    "uint8-image": [
        lambda x: as_bytes((x.clamp(0, 1) * 255).round()).permute(0, 2, 3, 1).contiguous(),
        lambda x: as_bytes(x[0].mul(32).add_(0.5).clamp_(0, 255).permute(1, 2, 0)),
        lambda x: as_bytes((x * 2).round().clamp(0, 255)),
    ],
}


def with_head(head):
    """Quarters, and weights that are whole numbers, make every value exact and many of them tie."""
    conv = nn.Conv2d(2, 3, 1, bias=False)
    conv.weight.data = torch.tensor([[1.0, 0], [0, 1], [1, -1]]).view(3, 2, 1, 1)
    return Camera(nn.Identity(), conv, head), (torch.randint(-8, 8, (1, 2, 6, 16)) / 4,)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("rule", HEADS)
@pytest.mark.sample(1, per="rule")
def test_a_head_leaves_only_a_cast_on_the_cpu_and_breaks_ties_as_eager_does(rule, index):
    model, inputs = with_head(HEADS[rule][index])
    pte, stock = lower(model, *inputs), lower(model, *inputs, partitioner=StockPartitioner())
    pte.assert_matches(model, inputs, atol=0, rtol=0)
    assert rule in rewrites(pte.findings)
    assert (pte.delegates, work(pte)) == (1, set())
    assert work(stock)


def test_a_mask_needs_no_sigmoid():
    model, inputs = with_head(lambda x: (x.sigmoid() > 0.5, x >= 0.25))
    pte = lower(model, *inputs)
    pte.assert_matches(model, inputs)
    assert pte.kernels == ["gt", "ge"]
    assert rewrites(pte.findings) == {"drop-monotonic"}


OUTSIDE = torch.zeros(6, 1).index_fill(0, torch.tensor(0), -torch.inf)
SPECIAL = {
    "a masked row": lambda x: (x + OUTSIDE).argmax(1),
    "tiny scores": lambda x: (x * 2.0**-60 * 2.0**-62).argmax(1),
    "a guard against inf": lambda x: torch.where((d := 2 / x.relu()) < 10, d, 0.0),
    "equal infinities": lambda x: ((d := 1 / x) >= d.abs()).float(),
    "holes": lambda x: (x.log() <= 0).float(),
    "the sign of a zero": lambda x: 1 / (x < 0).float() + 1 / torch.where(x > 0, x, 0.0),
    "a rounded zero": lambda x: as_bytes(x.round().reciprocal().clamp(0, 9)),
}


@pytest.mark.parametrize("name", SPECIAL)
@pytest.mark.sample(2)
def test_a_head_is_exact_on_special_values(name):
    model, inputs = with_head(SPECIAL[name])
    lower(model, *inputs).assert_matches(model, inputs, atol=0, rtol=0)


def test_a_mask_is_right_where_denormals_are_flushed():
    model, inputs = with_head(lambda x: (x.relu() > 0, x.tanh() > 0))
    torch.set_flush_denormal(True)
    try:
        lower(model, *inputs).assert_matches(model, inputs)
    finally:
        torch.set_flush_denormal(False)


def test_other_heads_are_left_alone():
    def heads(x):
        return (
            x.argmax(2),
            x.argmax(),
            (x < 0).sum(),
            x.round(),
            as_bytes(x.abs()),
        )

    model, inputs = with_head(heads)
    assert lower(model, *inputs).findings == []


def test_a_quantized_label_map_is_that_of_its_quantized_scores():
    model, inputs = with_head(lambda x: x.softmax(1).argmax(1))
    quantized = quantize(model, *inputs, quantizer=XNNPACKQuantizer())
    pte = lower(quantized, *inputs)
    pte.assert_matches(quantized, inputs)
    assert "argmax" not in pte.kernels


def test_scores_beside_boxes_survive_int8():
    model, x = Detector().eval(), torch.randn(1, 8, 6, 6)

    def worst_score(quantizer):
        (actual,) = lower(quantize(model, x, quantizer=quantizer), x).load()(x)
        return (actual - model(x))[..., 4:].abs().max()

    quantizer = XNNPACKQuantizer()
    assert worst_score(quantizer) < 0.05 < 0.3 < worst_score(StockQuantizer())
    assert [finding.rule for finding in quantizer.findings] == ["mixed-ranges"]
