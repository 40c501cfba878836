"""The evaluator, on what stock's partitioner makes of many operators."""

import coremltools as ct
import pytest
import torch
import torch.nn.functional as F
from coreml_lowering import FP32, IOS18, Model, export, lower_on_stock
from torch import nn

from coreml_padfix import mil
from coreml_padfix.mil.kernels import KERNELS

IMAGE = (2, 4, 8, 10)


def evaluate(model, x, dynamic=None, **options):
    (program,) = mil.delegates(lower_on_stock(export(model, x, dynamic), **options).pte)
    return program


def arithmetic(x):
    unary = "abs acos asin atan atanh ceil cos cosh erf exp floor neg round sign sin sinh tan tanh"
    activations = (F.elu, F.gelu, F.hardsigmoid, F.hardswish, F.leaky_relu, F.relu6, F.silu)
    positive = x.abs() + 0.5
    return [
        *(getattr(torch, name)(x) for name in unary.split()),
        *(function(8 * x) for function in (*activations, F.softplus, F.mish, F.hardtanh)),
        *(positive.log(), positive.rsqrt(), positive.sqrt(), positive.reciprocal(), positive**x),
        *(F.gelu(x, approximate="tanh"), x / positive, x % 0.3, x.maximum(-x), x.clamp(min=0.1)),
        torch.where(torch.logical_or((x > 0) & ~(x >= 0.5), x == 0), x, 1 - x),
    ]


def reductions(x):
    return [
        *(x.sum(1), x.mean((2, 3), keepdim=True), x.amax(2), x.amin(0), x.argmax(1), x.var(3)),
        *(x.softmax(1), x.log_softmax(-1), x.cumsum(2), F.normalize(x), *x.topk(3), x @ x.mT),
        F.scaled_dot_product_attention(x, x.flip(2), x.flip(3)),
    ]


def movement(x):
    index = torch.tensor([3, 0, 2])
    changed = x.clone()
    changed[:, 1:3] = x[:, :2] * 2
    return [
        *(x[:, 1::2, -3:], x[1], x[:, index], x[:, :, index, index], x.index_select(3, index)),
        *(x.permute(0, 3, 1, 2), x.flatten(1), x.repeat(1, 2, 1, 1), x.roll(2, 3), x.tril(1)),
        *(*x.split([1, 3], 1), torch.stack([x, -x], 2), x.gather(1, x.argsort(1)), changed),
        *(F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), x.scatter(1, x.argsort(1), -x)),
    ]


def windows(x):
    return [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x, 3, 2, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool3d(x[None], 2),
        F.adaptive_avg_pool2d(x, 2),
        F.interpolate(x, scale_factor=2.0),
        F.interpolate(x, (13, 15), mode="bilinear"),
        F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=True),
        F.grid_sample(x, x[..., :2], align_corners=False),
    ]


def layers():
    batch_norm = nn.BatchNorm2d(4)
    batch_norm(torch.randn(IMAGE) * 3 + 1)
    modules = [
        nn.Conv2d(4, 6, 3, 2, 2, dilation=2, groups=2),
        nn.Conv2d(4, 4, 4, padding="same"),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1),
        *(batch_norm, nn.InstanceNorm2d(4, affine=True), nn.GroupNorm(2, 4), nn.LayerNorm([8, 10])),
        *(nn.LocalResponseNorm(3), nn.PReLU(4), nn.Linear(10, 3)),
    ]
    for parameter in nn.ModuleList(modules).parameters():
        nn.init.normal_(parameter)
    return Model(lambda x, *modules: [module(x) for module in modules], *modules)


@pytest.mark.parametrize(
    "make",
    [*(lambda f=f: Model(f) for f in (arithmetic, reductions, movement, windows)), layers],
    ids=["arithmetic", "reductions", "movement", "windows", "layers"],
)
def test_fp32_programs_match_eager(make):
    model, x = make().eval(), torch.rand(IMAGE) * 1.8 - 0.9
    lowered = lower_on_stock(export(model, x), **FP32, **IOS18)
    assert (lowered.delegates, lowered.on_cpu) == (1, [])
    torch.testing.assert_close(lowered.run(x), model(x), rtol=1e-3, atol=1e-4)


def test_an_overhanging_window_gives_the_numbers_that_a_mac_gave():
    """The expected values are those of coremltools PR 2844."""
    x = torch.arange(49.0).view(1, 1, 7, 7)
    (result,) = evaluate(nn.AvgPool2d(2, 3, ceil_mode=True), x).run([x])
    assert result[0, 0].tolist() == [[4, 7, 4.75], [25, 28, 15.25], [21.25, 22.75, 12]]


def test_mod_has_the_sign_of_the_dividend():
    assert KERNELS["mod"](torch.tensor([-7, 7]), torch.tensor([2, -2])).tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (lambda x: x[0, :, 0] @ x, (3, 4, 2), r"MIL declares .* \[1, 2\].* gives \[3, 2\]"),
        (nn.MaxPool1d(1, 2, ceil_mode=True), (1, 1, 4), r"\.pte declares .* \[1, 1, 2\]"),
    ],
)
def test_a_result_of_another_shape_than_declared_is_an_error(model, shape, message):
    x = torch.randn(shape)
    with pytest.raises(ValueError, match=message):
        evaluate(model, x).run([x])


def test_every_result_is_rounded_to_its_declared_type():
    x = torch.tensor([50257, 7])
    assert evaluate(nn.ZeroPad1d((0, 1)), x).run([x])[0].tolist() == [50272, 7, 0]
    x = torch.tensor([0.25, 2.75])
    assert evaluate(lambda x: (x + 2048).relu(), x).run([x])[0].tolist() == [2048, 2050]
    assert evaluate(lambda x: (-x).int(), x).run([x])[0].tolist() == [0, -2]


def test_quantized_activations_are_rounded_and_clamped():
    def model(x):
        parameters = (0.1, 100, 0, 255, torch.uint8)
        steps = torch.ops.quantized_decomposed.quantize_per_tensor(x, *parameters)
        return torch.ops.quantized_decomposed.dequantize_per_tensor(steps, *parameters)

    x = torch.tensor([-20.0, 0.13, 0.17, 20.0])
    (result,) = evaluate(model, x, **FP32, **IOS18).run([x])
    torch.testing.assert_close(result, torch.tensor([-10.0, 0.1, 0.2, 15.5]))


@pytest.mark.parametrize(
    ("dtype", "target", "error"), [("int8", ct.target.iOS16, 0.02), ("int4", ct.target.iOS18, 0.2)]
)
def test_compressed_weights_are_expanded(dtype, target, error):
    model, x = nn.Linear(64, 64).requires_grad_(False), torch.randn(4, 64)
    config = {"mode": "linear_symmetric", "dtype": dtype, "granularity": "per_channel"}
    program = evaluate(
        model, x, op_linear_quantizer_config=config, minimum_deployment_target=target
    )
    assert error / 20 < (program.run([x])[0] - model(x)).abs().max() < error


def test_the_cost_leaves_out_constants_and_the_casts_at_the_boundary():
    program = evaluate(lambda x: F.pad(x, (1, 1)).relu(), torch.randn(3, 8))
    assert (program.operators, program.bytes_written) == (2, 2 * 3 * 10 * 2)


def test_a_dynamic_program_is_costed_at_its_least_shape():
    assert evaluate(nn.ReLU(), torch.randn(5, 8), {0: (3, 9)}).bytes_written == 3 * 8 * 2


def test_an_unknown_operator_is_named():
    x = torch.zeros(4)
    with pytest.raises(NotImplementedError, match="random_normal"):
        evaluate(lambda x: x + torch.randn(4), x).run([x])


def test_wrong_inputs_and_methods_are_clear_errors():
    pte = lower_on_stock(export(nn.ReLU(), torch.randn(4))).pte
    with pytest.raises(ValueError, match="no method 'encode'"):
        mil.delegates(pte, "encode")
    (program,) = mil.delegates(pte)
    with pytest.raises(ValueError, match="takes 1 inputs"):
        program.run([])
    with pytest.raises(ValueError, match=r"must have shape \[4\]"):
        program.run([torch.randn(5)])
