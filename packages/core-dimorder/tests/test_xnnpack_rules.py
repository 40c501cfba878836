"""What each of XNNPACK's rules rewrites, where that then runs, and what it leaves alone."""

import copy
from functools import partial

import executorch.kernels.quantized  # noqa: F401  Registers the out variants of quantize.
import pytest
import torch
import torch.nn.functional as F
from against_stock import assert_costs_no_more, planned_bytes
from dimorder_harness import NHWC, Calls, export, fails, last
from torch import nn
from torch.export import Dim
from xnnpack_lowering import (
    StockPartitioner,
    StockQuantizer,
    error,
    lower,
    norm,
    quantize,
    rewrites,
)

import core_dimorder
from core_dimorder.xnnpack import XnnpackPartitioner, XNNPACKQuantizer

attend = F.scaled_dot_product_attention
upsample = partial(F.interpolate, scale_factor=2)


def blur(x):
    bell = torch.arange(-1.0, 2).square().neg().softmax(0)
    return F.conv2d(x, bell.outer(bell).expand(4, 1, 3, 3).to(x), groups=4)


def channel_norm(norm, x):
    return norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def causal(x):
    return attend(x, x, x, torch.ones(6, 6, dtype=torch.bool).tril())


def as_clip(*layers):
    """`layers` on four channels of 3 frames."""
    clip, image = Calls(lambda x: x.view(-1, 4, 3, 2, 8)), Calls(lambda x: x.reshape(-1, 4, 2, 8))
    return nn.Sequential(clip, *layers, Calls(lambda x: x[:, :, :1].contiguous()), image)


def widened(layer, channels=16):
    return nn.Sequential(nn.Conv2d(4, channels, 1), layer, nn.Conv2d(channels, 4, 1))


torch.manual_seed(0)
# Each case takes 4 channels from a convolution, and gives 4 to another. Its rule comes first.
CASES = {
    "pad reflect": Calls(lambda x: F.pad(x, (3, 2, 0, 1), "reflect")),
    "pad replicate": Calls(lambda x: F.pad(x, (0, 3, 1, -1), "replicate")),
    "pad circular": Calls(lambda x: F.pad(x, (1, 1, 0, 0), "circular")),
    "roll": Calls(lambda x: x.roll((1, -2), (2, 3))),
    "flip": Calls(lambda x: x.flip(3)),
    "split chunk": Calls(lambda x: torch.maximum(*x.chunk(2, 2))),
    "split of few channels": Calls(lambda x: torch.cat([y.tanh() for y in x.split([1, 3], 1)], 1)),
    "split unbind": Calls(lambda x: torch.sub(*x.unflatten(2, (2, 3)).unbind(2))),
    "select": Calls(lambda x: x.unflatten(3, (2, 4))[:, :, :, -1]),
    "idle": Calls(lambda x: x.expand(-1, 4, 6, 8)),
    "fold-constants": Calls(blur),
    "upsampling": Calls(lambda x: F.max_pool2d(upsample(x), 3, 1)),
    "attention": Calls(lambda x: attend(x, x, x)),
    "attention with a constant mask": Calls(causal),
    "matmul": Calls(lambda x: x @ x.mT),
    "matmul by a constant": Calls(lambda tied, x: x.mT @ tied.weight.t(), nn.Linear(6, 8)),
    "matmul of a constant": Calls(lambda tied, x: tied.weight @ x, nn.Linear(6, 6)),
    "cast-constant": Calls(lambda x: 1 - x.tanh() / 2),
    "cast-constant of bools": Calls(lambda x: (torch.arange(4) < 3).view(4, 1, 1) * x),
    "hardsigmoid": nn.Hardsigmoid(),
    "conv3d": as_clip(nn.Conv3d(4, 4, 3, padding="same"), norm(4, nn.BatchNorm3d), nn.ReLU()),
    "conv3d with a stride": as_clip(nn.Conv3d(4, 4, 3, (2, 1, 1), 1, groups=2, bias=False)),
    "conv3d along time": as_clip(nn.Conv3d(4, 4, (3, 1, 1), padding=(1, 0, 0))),
    "softmax over channels": Calls(lambda x: x.softmax(1)),
    "softmax over rows": Calls(lambda x: x.softmax(2)),
    "softmax by slices": Calls(lambda x: F.interpolate(x, (32, 32), mode="bilinear").softmax(1)),
    "large-depthwise": nn.Conv2d(4, 4, 7, padding=3, groups=4),
    "depth-multiplier": nn.Sequential(
        nn.Conv2d(4, 16, 1), nn.Conv2d(16, 48, 3, 1, 2, 2, groups=16), nn.Conv2d(48, 4, 1)
    ),
    "reduction of an image": Calls(lambda x: x.mean((2, 3)).view(-1, 4, 1, 1)),
    "layer-norm over channels": widened(Calls(channel_norm, nn.LayerNorm(8)), 8),
    "instance-norm": widened(nn.InstanceNorm2d(16, affine=True)),
    "group-norm": widened(nn.GroupNorm(4, 32), 32),
    "layer-norm": Calls(
        lambda norm, x: norm(x.flatten(2).mT.flatten(1).unflatten(1, (8, 24))).view(-1, 4, 6, 8),
        nn.LayerNorm(24),
    ),
    "reduction of channels": widened(Calls(lambda x: x - x.mean(1, True)), 32),
    "reduction of rows": widened(Calls(lambda x: x * x.sum(2, True)), 32),
    "broadcast": widened(
        Calls(lambda x: F.normalize(x.flatten(2), dim=2).unflatten(2, (6, 8))), 32
    ),
}
X = torch.randn(1, 3, 6, 8)
# With dynamic sizes, the CPU works out a shape and reshapes. A pixel shuffle also copies once.
FREE = ("sym_size", "add", "mul", "et_view", "_clone_dim_order")


def between_convolutions(*names):
    torch.manual_seed(0)
    cases = [copy.deepcopy(CASES[name]) for name in names]
    return nn.Sequential(nn.Conv2d(3, 4, 1), *cases, nn.Conv2d(4, 2, 1)).eval()


def rewrite(model, *inputs, **options):
    return XnnpackPartitioner().rewrite(export(model, *inputs, **options))


@pytest.mark.parametrize("name", CASES)
def test_a_rule_keeps_the_numbers_and_has_nothing_to_do_the_second_time(name):
    model = between_convolutions(name)
    program, findings = rewrite(model, X)
    assert name.split()[0] in rewrites(findings)
    assert error(program.module(), model, X) < 1e-5
    assert not rewrites(XnnpackPartitioner().rewrite(program)[1])


def test_all_the_forms_are_delegated_and_right():
    """One lowering for all of them, in which they must not get in each other's way."""
    parts = [copy.deepcopy(case) for case in CASES.values()]
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), Calls(lambda *given: [-part(given[-1]) for part in given[:-1]], *parts)
    ).eval()
    pte = lower(model, X)
    assert (pte.delegates, pte.kernels) == (1, [])
    assert error(pte.load(), model, X) < 1e-5


def test_a_wide_reflection_is_left_as_on_stock():
    model = nn.Sequential(nn.ReflectionPad1d(199), nn.Conv1d(9, 2, 400, 160))
    assert not rewrites(rewrite(model, torch.randn(1, 9, 4000))[1])


def test_int8_values_are_moved_exactly():
    model = quantize(between_convolutions("pad circular"), X, quantizer=XNNPACKQuantizer())
    pte = lower(model, X)
    assert (pte.delegates, pte.kernels) == (1, [])
    stock = lower(model, X, partitioner=StockPartitioner())
    assert torch.equal(pte.load()(X)[0], stock.load()(X)[0])


def test_a_mask_that_the_quantizer_folded_is_a_constant_to_the_partitioner():
    model = between_convolutions("attention with a constant mask")
    pte = lower(quantize(model, X, quantizer=XNNPACKQuantizer()), X)
    assert ("attention" in rewrites(pte.findings), pte.kernels) == (True, [])
    assert error(pte.load(), model, X) < 2e-2


def test_float_forms_between_quantized_operators_stay_float():
    """Two read one dequantize in different layouts, and one stands between two scales."""

    def readers(first, second, x):
        y = first(x)
        return y.roll(1, 3).tanh(), y.softmax(1), second(y.unflatten(3, (2, 4))[:, :, :, 1])

    model = Calls(readers, nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1))
    model = quantize(model, X, quantizer=StockQuantizer())
    pte = lower(model, X)
    assert pte.kernels == []
    assert error(pte.load(), model, X) < 1e-2


def test_channels_last_is_kept_by_our_entry_point():
    model = last(between_convolutions("pad circular"))
    pte = lower(model, last(X), entry=core_dimorder.to_edge_transform_and_lower)
    assert (pte.delegates, pte.kernels, pte.dim_orders("outputs")) == (1, [], [NHWC])
    assert error(pte.load(), model, X) < 1e-5


@pytest.mark.parametrize(
    "name",
    [
        *("pad reflect at any size", "pad circular", "split of few channels"),
        *("softmax at any size", "group-norm", "large-depthwise", "dynamic-resize"),
    ],
)
@pytest.mark.sample(3)
def test_a_form_holds_for_every_size_in_a_range(name):
    layers = CASES | {
        "pad reflect at any size": nn.ReflectionPad2d((3, 2, 1, 2)),
        "softmax at any size": nn.Sequential(nn.Upsample(None, 4, "bilinear"), nn.Softmax(1)),
        "dynamic-resize": widened(nn.Upsample(None, (4, 3), "bilinear"), 8),
    }
    model = nn.Sequential(nn.Conv2d(3, 4, 1), copy.deepcopy(layers[name]), nn.Conv2d(4, 2, 1))
    x, sides = torch.randn(1, 3, 9, 8), {2: Dim("h", min=5, max=24), 3: Dim("w", min=5, max=20)}
    ours, stock = (
        lower(model, x, partitioner=each, dynamic_shapes=[sides])
        for each in (None, StockPartitioner())
    )
    assert name.split()[0] in rewrites(ours.findings)
    assert set(ours.kernels) <= {"slice_copy", "upsample_bilinear2d", *FREE}
    if planned_bytes(ours.program) > planned_bytes(stock.program):
        # ExecuTorch 1.5.1 plans a circular pad for the example's size alone.
        assert fails(lambda: stock.load()(torch.randn(1, 3, 24, 20)))
    run = ours.load()
    for sizes in ((5, 5), (24, 20), (7, 19), (23, 5)):
        assert error(run, model, torch.randn(1, 3, *sizes)) < 1e-5


@pytest.mark.parametrize("factors", [(1, 2), (2, 2), (3, 8), (5, 3)])
def test_a_resize_under_a_dynamic_batch_is_delegated_and_right(factors):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Upsample(None, factors, "bilinear"))
    x = torch.randn(2, 3, 2, 5)
    pte = lower(model, x, dynamic_shapes=[{0: Dim("batch", max=4)}])
    assert (rewrites(pte.findings), pte.kernels) == ({"dynamic-resize", "pad"}, [])
    assert error(pte.load(), model, torch.cat([x, -x[:1]])) < 1e-6


@pytest.mark.parametrize(("groups", "filters", "size"), [(8, 2, 3), (16, 8, 3), (16, 2, 1)])
def test_a_depth_multiplier_that_would_lose_is_left_alone(groups, filters, size):
    model = nn.Conv2d(groups, groups * filters, size, groups=groups)
    assert not rewrite(model, torch.randn(1, groups, 6, 6))[1]


def test_a_slice_stays_on_the_cpu_if_a_size_has_no_bound():
    model = between_convolutions("split of few channels")
    program = export(model, X, dynamic_shapes=[{2: Dim("height")}])
    findings = XnnpackPartitioner().rewrite(program)[1]
    assert [f.kind for f in findings if "needs static sizes" in f.reason] == ["refused"]


def test_a_form_that_loses_on_arm_is_only_for_x86():
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.InstanceNorm2d(16))
    program = export(model, torch.randn(1, 3, 40, 40))
    assert not rewrites(XnnpackPartitioner().rewrite(program)[1])
    assert rewrites(XnnpackPartitioner(cpu="x86").rewrite(program)[1]) == {"instance-norm"}
    with pytest.raises(ValueError, match="cpu is one of 'arm', 'arm-neon', 'x86'"):
        XnnpackPartitioner(cpu="m4")


@pytest.mark.parametrize("size", [(256, 256), (2, 16384)])
def test_instance_norm_of_a_large_image_is_as_exact_as_stocks(size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.InstanceNorm2d(32))
    x = F.interpolate(torch.rand(1, 3, 2, 2), size)  # Over flat regions, roundings add up.
    ours, stock = lower(model, x), lower(model, x, partitioner=StockPartitioner())
    assert ours.kernels == []
    assert error(ours.load(), model, x) < 2 * error(stock.load(), model, x) + 1e-6


@pytest.mark.parametrize("visible", [600, 590])
def test_a_large_mask_that_repeats_one_row_needs_no_guard(visible):
    def masked(linear, x):
        x = linear(x)
        keys = (torch.arange(600) < visible).to(torch.bool)
        return attend(x, x, x, keys.expand(1, 1, 600, 600).contiguous())

    model, x = Calls(masked, nn.Linear(4, 4)), torch.randn(1, 2, 600, 4)
    pte = lower(model, x)
    assert pte.kernels == []
    assert error(pte.load(), model, x) < 1e-5


def convolve_with_itself(x):
    x = x.repeat(1, 2, 1, 1)
    return F.conv2d(x, x.view(6, 1, 6, 8), groups=6)


def written_view(x):
    x = x + 1.0
    x[0].mul_(2)
    return x


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Calls(lambda x: x.long().roll(1, 3) + 1), "does not take torch.int64"),
        (Calls(lambda x: x.cumsum(1).roll(1, 3).cumsum(2)), "would add a delegate"),
        (Calls(written_view), "written in place"),
        (Calls(lambda x: attend(x, x, x, x[..., :6] > 0)), "mask is known only at run time"),
        (
            Calls(lambda m, x: attend(x, x, x, m), torch.ones(6, 6).tril(-1) > 0),
            "hides a whole row",
        ),
        (Calls(lambda x: attend(x, x, x)), "may be infinite"),
        (Calls(lambda x: attend(x, x, x, dropout_p=0.5)), "dropout"),
        (Calls(lambda x: attend(x, x[:, :1], x[:, :1], enable_gqa=True)), "different batches"),
        (Calls(lambda x: x.softmax(1, torch.float64)), "changes the type"),
        (Calls(lambda x: F.interpolate(x, scale_factor=1.5)), "not whole numbers"),
        (nn.Sequential(nn.Conv2d(3, 8, 1), nn.InstanceNorm2d(8)), "below 16 channels"),
        (nn.Conv2d(3, 3, 6, groups=3), "so few channels"),
        (Calls(convolve_with_itself), "constant weights"),
        (Calls(lambda x: F.pad(x, (9, 0, 0, 0), "replicate")), "a border of over 8 rows"),
    ],
)
def test_a_refusal_gives_its_reason(model, reason):
    _, findings = rewrite(model, X)
    assert not rewrites(findings)
    assert [finding.kind for finding in findings if reason in finding.reason] == ["refused"]


def test_an_ordinary_model_is_left_as_it_is():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 5, 1, 2, groups=8)),
        *(nn.ZeroPad2d(1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2), nn.Softmax(1)),
    )
    assert rewrite(model, X)[1] == []


def test_the_bodies_of_control_flow_are_left_since_they_stay_on_the_cpu():
    model = Calls(lambda x: torch.cond(x.sum() > 0, lambda: (x + 1).roll(1, 3), lambda: x.sin()))
    assert rewrite(model, X)[1] == []


@pytest.mark.sample(1, per="name")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mode", ["fp32", "fp16", "int8", "dynamic"])
def test_each_form_is_no_worse_than_stock(mode, name):
    model, x, options = between_convolutions(name), X, {}
    if mode == "fp16":
        model, x = model.half(), x.half()
    if mode == "dynamic":
        x, options = torch.cat([x, -x]), {"dynamic_shapes": [{0: Dim("batch", max=4)}]}
    sides = [(None, XNNPACKQuantizer()), (StockPartitioner(), StockQuantizer())]
    models = [quantize(model, x, quantizer=q) if mode == "int8" else model for _, q in sides]
    ours, stock = (
        lower(ready, x, partitioner=partitioner, **options)
        for ready, (partitioner, _) in zip(models, sides, strict=True)
    )
    if mode == "dynamic" and not rewrites(ours.findings):
        assert ours.program.buffer == stock.program.buffer
        return
    assert ours.delegates <= stock.delegates
    assert len(ours.kernels) <= len(stock.kernels)
    assert_costs_no_more(ours.program, stock.program)
    x = torch.cat([x, x[:1]]) if mode == "dynamic" else x
    slack = {"fp16": 2e-3, "int8": 5e-3}.get(mode, 1e-5)
    # Stock's int8 program aborts where the model computes a convolution's weight, and its dynamic
    # one is fixed to the example's size after an uneven split. ExecuTorch 1.5.1 has no 3-D kernel.
    stock_runs = not fails(lambda: stock.load()(x))
    bound = 1.25 * error(stock.load(), model, x) + slack if stock_runs else 4 * slack
    assert error(ours.load(), model, x) <= bound
