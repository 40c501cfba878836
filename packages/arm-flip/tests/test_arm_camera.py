"""From a camera's uint8 frame to an answer, with nothing left for the CPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from arm_lowering import U55, U85, Calls, conv, lower, make_partitioner, make_quantizer, quantize
from camera_models import FRONTS, RAW, Camera, Detector, camera, frame, network, unit
from executorch.backends.arm.quantizer import get_symmetric_quantization_config
from hypothesis import given, settings
from hypothesis import strategies as st
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e

from arm_flip.rules import heads, resizes
from core_dimorder.graph import QUANTIZE

CAST = "dim_order_ops._to_dim_order_copy.default"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def as_stock_quantizes(model, inputs, **options):
    return quantize(model, inputs, make_quantizer(U55, stock=True, **options))


@pytest.mark.parametrize("name", FRONTS | RAW)
@pytest.mark.sample(2)
def test_a_front_end_stays_on_the_npu_and_is_as_exact_as_on_stock(name):
    model, inputs = camera(name)
    fixed = lower(model, inputs, U55)
    assert fixed.calls == ["executorch_call_delegate", "getitem", fixed.calls[-1]]
    stock = as_stock_quantizes(model, inputs)
    # Other weights round otherwise. On so small a model the ratio goes from 0.85 to 1.23 by seed.
    assert error(fixed(*inputs), model(*inputs)) <= 1.25 * error(stock(*inputs), model(*inputs))


def test_the_partitioner_alone_takes_the_bytes_that_stock_leaves_to_the_cpu():
    model = Calls(lambda m, x: m.a(x[:, 4:36, 8:40].permute(0, 3, 1, 2).float()), a=conv(3, 4))
    quantized = as_stock_quantizes(model, (x := frame(1, 40, 48, 3),))
    stock, fixed = (lower(quantized, (x,), U55, stock=s, quantizer=None) for s in (True, False))
    assert CAST in stock.cpu_operators
    assert fixed.is_whole
    assert "crop" in [finding.rule for finding in fixed.findings]
    fixed.assert_matches(x, steps=1)


@pytest.mark.parametrize("window", [np.s_[:, 200:232, 300:332], np.s_[:, ::8, ::8]], ids=str)
@pytest.mark.sample(1)
def test_a_small_part_of_a_large_frame_is_cut_out_on_the_cpu(window):
    model, inputs = Camera(lambda x: unit(x[window]), network()), (frame(1, 480, 640, 3),)
    stock, fixed = (lower(model, inputs, U55, stock=each) for each in (True, False))
    assert set(fixed.cpu_operators) == {"aten.slice_copy.Tensor"}
    assert fixed.sram_kib <= 1.1 * stock.sram_kib + 64
    fixed.assert_matches(*inputs, steps=1)


@pytest.mark.sweep
def test_planes_that_do_not_fold_are_quantized():
    def forward(m, luma, chroma):
        chroma = F.interpolate(chroma.float(), scale_factor=2.0)
        return m.a(torch.cat([luma.float(), chroma], 1))

    inputs = frame(1, 1, 16, 16), frame(1, 3, 8, 8)
    fixed = lower(Calls(forward, a=conv(4, 4)), inputs, U55)
    assert fixed.is_whole
    fixed.assert_matches(*inputs, steps=1)


def test_a_rounded_level_is_not_truncated():
    model = Calls(lambda m, x: (m.a(x).sigmoid() * 7).round().to(torch.uint8), a=conv(3, 4))
    x = torch.randn(1, 3, 6, 8)
    assert (lower(model, (x,), U55)(x) == model(x)).float().mean() > 0.9


def test_a_model_in_training_keeps_the_names_that_it_has_on_stock():
    model, inputs = camera("bgr")

    def names(stock):
        module = torch.export.export(model, inputs).module(check_guards=False)
        return prepare_qat_pt2e(module, make_quantizer(U55, stock=stock, qat=True)).state_dict()

    assert names(stock=False).keys() == names(stock=True).keys()


MODES = [
    {"mode": "nearest"},
    {"mode": "nearest-exact"},
    {"mode": "bilinear"},
    {"mode": "bilinear", "align_corners": True},
    {"mode": "bilinear", "antialias": True},
    {"mode": "bicubic"},
]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.tuples(*[st.integers(2, 48)] * 2),
    wanted=st.one_of(
        st.fixed_dictionaries({"size": st.tuples(*[st.integers(1, 48)] * 2)}),
        st.fixed_dictionaries({"scale_factor": st.sampled_from([0.5, 0.75, 1.7, 2, (3, 0.6)])}),
    ),
    mode=st.sampled_from(MODES),
)
def test_a_resize_is_two_matrices_of_small_integers(sizes, wanted, mode):
    model, x = Calls(lambda m, x: F.interpolate(x, **wanted, **mode)), torch.rand(1, 1, *sizes)
    (node,) = torch.export.export(model, (x,)).graph.output_node().args[0]
    matrices = []
    for axis in (2, 3):
        levels = resizes.as_fractions(resizes.repeated_block(resizes.matrix_of(node, axis), 1))
        blocks = [levels / levels.sum(1, keepdim=True)] * (x.shape[axis] // levels.shape[1])
        matrices.append(torch.block_diag(*blocks))
    torch.testing.assert_close(matrices[0] @ x @ matrices[1].T, model(x), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("rule", "layer"),
    [
        ("resize", torch.nn.Upsample((7, 13), mode="bicubic")),
        ("instance-norm", torch.nn.InstanceNorm2d(4, affine=True)),
    ],
)
def test_the_check_keeps_a_rewrite_that_is_a_step_off_on_purpose(rule, layer):
    quantized = as_stock_quantizes(layer, inputs := (torch.randn(1, 4, 12, 9),))
    program, findings = make_partitioner(U55).rewrite(torch.export.export(quantized, inputs))
    assert [finding.kind for finding in findings if finding.rule == rule] == ["rewritten"]
    expected = quantized(*inputs)
    step = expected.unique().diff().min()
    assert (program.module()(*inputs) - expected).abs().max() < 1.5 * step


def test_resizes_stay_on_u55():
    def forward(m, x):
        return (
            F.interpolate(x, (9, 30), mode="bilinear"),
            F.interpolate(x, (17, 13), mode="bilinear", align_corners=True),
            F.interpolate(x, scale_factor=0.5, mode="bilinear"),
        )

    quantized = as_stock_quantizes(Calls(forward), (x := torch.rand(2, 3, 12, 40),))
    fixed = lower(quantized, (x,), U55, quantizer=None)
    assert fixed.is_whole
    fixed.assert_matches(x, steps=1)


@pytest.mark.parametrize(
    ("target", "bits", "options", "is_rewritten"),
    [
        (U55, 8, {"size": (5, 7)}, True),
        (U55, 8, {"scale_factor": 2}, False),
        (U55, 16, {"scale_factor": 2, "mode": "bilinear"}, True),
        (U85, 8, {"size": (9, 30), "mode": "bilinear", "align_corners": True}, False),
        (U85, 8, {"size": (3, 1), "mode": "bilinear"}, True),
        (U85, 8, {"scale_factor": 1.75, "mode": "bilinear"}, True),
    ],
    ids=str,
)
@pytest.mark.sample(1, per="is_rewritten")
def test_a_resize_is_rewritten_only_where_stock_falls_short(target, bits, options, is_rewritten):
    model, x = Calls(lambda m, x: F.interpolate(x, **options)), torch.rand(1, 2, 6, 21)
    quantized = as_stock_quantizes(model, (x,), bits=bits)
    stock, fixed = (lower(quantized, (x,), target, stock=s, quantizer=None) for s in (True, False))
    assert fixed.is_whole
    fixed.assert_matches(x, steps=1)
    assert ("RESIZE" not in fixed.tosa_operators) == is_rewritten
    assert (not stock.is_whole or error(stock(x), model(x)) > 0.02) == is_rewritten


@pytest.mark.parametrize("comparison", ["gt", "lt", "ge", "le", "eq", "ne"])
def test_a_mask_is_right_for_every_pair_of_int8_values(comparison):
    a = torch.arange(-128, 128, dtype=torch.int8)
    expected = getattr(torch, comparison)(a[:, None], a).float()
    assert torch.equal(heads.mask(a[:, None], a, comparison), expected)


def answers(m, x):
    y = m.a(x)
    image = (y.clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
    truncated = (y.abs() * 99).to(torch.uint8)
    peaks = y * (F.max_pool2d(y, 3, 1, 1) == y)
    return image, truncated, peaks, y.argmax(1).to(torch.uint8), y.argmax(2, keepdim=True)


@pytest.mark.parametrize("target", [U55, pytest.param(U85, marks=pytest.mark.sweep)])
def test_images_masks_and_labels_come_from_the_npu(target):
    quantized = as_stock_quantizes(Calls(answers, a=conv(3, 5, 1)), (x := torch.rand(1, 3, 6, 8),))
    fixed = lower(quantized, (x,), target, quantizer=None)
    assert (fixed.delegates, fixed.cpu_operators) == (1, [CAST])  # TOSA has no int64.
    (image, *others), (expected, *exact) = fixed(x), quantized(x)
    torch.testing.assert_close(image, expected, atol=1, rtol=0)
    torch.testing.assert_close(others, exact)


@pytest.mark.parametrize("sizes", [(2, 5, 4, 6), (1, 5, 2, 4, 6)])
def test_u55_takes_an_argmax_of_a_batch_or_a_video(sizes):
    x = torch.rand(sizes)
    fixed = lower(Calls(lambda m, x: (x + x).argmax(1).int()), (x,), U55)
    assert fixed.is_whole
    assert torch.equal(fixed(x), fixed.reference(x))


def test_an_argmax_whose_commands_would_exceed_the_budget_stays_on_the_cpu():
    """Either of the two would fit alone."""
    model = Calls(lambda m, x: ((x + x).argmax(1).int(), (x * x).argmax(1).int()))
    quantized = as_stock_quantizes(model, (x := torch.rand(1, 2, 264, 256),))
    partitioner = make_partitioner(U55, max_growth=500_000)
    _, findings = partitioner.rewrite(torch.export.export(quantized, (x,)))
    assert [finding.kind for finding in findings] == ["rewritten", "refused"]
    assert "max_growth" in findings[1].reason


def test_an_argmax_that_u55_lacks_stays_on_the_cpu():
    model, x = Calls(lambda m, x: (x + x).argmax(1).to(torch.int32)), torch.rand(1, 200)
    fixed = lower(model, (x,), U55)
    assert any("at most 127" in finding.reason for finding in fixed.findings)
    assert torch.equal(fixed(x), fixed.reference(x))


def test_scores_beside_boxes_are_kept_or_else_named():
    model, inputs = Detector().eval(), (torch.randn(1, 8, 4, 4),)

    def miss(run):
        return (run(*inputs) - model(*inputs))[..., 4:].abs().max()

    assert miss(as_stock_quantizes(model, inputs)) > 0.3
    fixed = lower(model, inputs, U55)
    assert miss(fixed) < 0.01

    graph = fixed.reference.graph
    (result,) = graph.output_node().args[0]
    with graph.inserting_before(graph.output_node()):
        levels = graph.call_function(QUANTIZE, (result, 2.0, 0, -128, 127, torch.int8))
    graph.output_node().args = ([levels],)
    fixed.reference.recompile()
    in_int8 = lower(fixed.reference, inputs, U55, quantizer=None)
    assert in_int8.is_whole
    torch.testing.assert_close(in_int8(*inputs), fixed.reference(*inputs), atol=1, rtol=0)
    quantizer = make_quantizer(U55).set_io(get_symmetric_quantization_config())
    quantize(model, inputs, quantizer)
    for findings in (in_int8.findings, quantizer.findings):
        (finding,) = (each for each in findings if each.rule == "mixed-ranges")
        assert "Return the two apart" in finding.reason
        assert finding.file.endswith("camera_models.py")
