"""Flips under each way of quantizing: ours, stock's, in training, and module by module."""

import pytest
import torch
from arm_lowering import (
    INT,
    U55,
    Calls,
    between_convolutions,
    conv,
    lower,
    make_quantizer,
    quantize,
)
from executorch.backends.arm.quantizer import get_symmetric_a16w8_quantization_config
from executorch.backends.arm.quantizer.arm_quantizer import get_uint8_io_quantization_config
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e

aten = torch.ops.aten
X = torch.randn(2, 8, 6, 10, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.sample(1)
def test_bgr_to_rgb_is_free_through_a_normalisation(bits):
    model = Calls(
        lambda m, x: m.conv((x[:, [2, 1, 0]] - m.mean) / m.std),
        conv=conv(3),
        mean=torch.tensor([0.1, 0.5, 0.9]).view(3, 1, 1),
        std=torch.tensor([0.2, 0.4, 0.3]).view(3, 1, 1),
    )
    x = torch.rand(1, 3, 8, 10)
    lowered = lower(model, (x,), U55, quantizer=make_quantizer(U55, bits=bits))
    assert lowered.is_whole
    assert lowered.tosa_operators["REVERSE"] == 0
    rules = [finding.rule for finding in lowered.findings if finding.rule != "constant"]
    assert rules == ["reversed-index", "fold-flip"]
    torch.testing.assert_close(lowered(x), model(x), atol=0.06, rtol=0)


@pytest.mark.parametrize(
    ("function", "reverses"),
    [
        (lambda m, x: m.b(m.a(x).flip(1, 3)), 1),
        (lambda m, x: m.b(m.a(x).rot90(1, (2, 3))), 1),
        (lambda m, x: m.a(x.flipud()).fliplr(), 1),
        (lambda m, x: m.a(x) + m.a(x.flip(3)).flip(3), 0),
        (lambda m, x: m.b(m.a(x).roll(3)), 0),
        (lambda m, x: m.a(x).flip(0, 3), 1),
    ],
    ids=["flip", "rot90", "at both ends", "averaging", "flat roll", "idle"],
)
def test_the_partitioner_alone_keeps_a_stock_quantized_model_bit_for_bit(function, reverses):
    model = Calls(function, a=conv(), b=conv())
    quantized = quantize(model, (X,), make_quantizer(U55, stock=True))
    stock = lower(quantized, (X,), U55, stock=True, quantizer=None)
    fixed = lower(quantized, (X,), U55, quantizer=None)
    assert stock.cpu_operators
    assert fixed.is_whole
    assert fixed.tosa_operators["REVERSE"] == reverses
    assert torch.equal(fixed(X), stock(X))


def train(prepared):
    optimizer = torch.optim.SGD(prepared.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        prepared(X).square().mean().backward()
        optimizer.step()


@pytest.mark.sweep
def test_training_updates_the_weights_that_a_flip_is_later_folded_into():
    def check_and_train(prepared):
        assert sum(node.target is aten.flip.default for node in prepared.graph.nodes) == 1
        before = {name: weight.clone() for name, weight in prepared.named_parameters()}
        train(prepared)
        weights = [(name, w) for name, w in prepared.named_parameters() if w.dim() == 4]
        assert weights
        assert not any(torch.equal(weight, before[name]) for name, weight in weights)

    model = Calls(lambda m, x: m.norm(m.a(x)).relu().flip(1, 3), a=conv(), norm=nn.BatchNorm2d(8))
    quantized = quantize(model.train(), (X,), make_quantizer(U55, qat=True), check_and_train)
    lowered = lower(quantized, (X,), U55, quantizer=None)
    assert lowered.is_whole
    lowered.assert_matches(X, steps=1)


@pytest.mark.parametrize("prepare", [prepare_pt2e, prepare_qat_pt2e])
def test_checkpoints_and_optimizers_see_the_tensors_that_they_do_on_stock(prepare):
    def forward(m, x):
        y = m.a(x.flip(1, 3)).flip(3)
        return m.head(y.flip(1).flatten(1))

    def prepared(stock):
        torch.manual_seed(0)
        model = Calls(forward, a=conv(), head=nn.Linear(X[0].numel(), 3))
        module = torch.export.export(model.train(), (X,)).module(check_guards=False)
        before = {id(weight): name for name, weight in module.named_parameters()}
        quantizer = make_quantizer(U55, stock=stock, qat=prepare is prepare_qat_pt2e)
        result = prepare(module, quantizer)
        origins = {name: before.get(id(weight)) for name, weight in result.named_parameters()}
        return result, origins

    (stock, stock_origins), (fixed, origins) = prepared(stock=True), prepared(stock=False)
    assert origins == stock_origins
    assert list(origins) == list(origins.values())
    assert all(map(torch.equal, fixed.parameters(), stock.parameters()))
    fixed.load_state_dict(stock.state_dict())


def test_a_shared_weight_stays_shared_in_training_and_is_mirrored_afterwards():
    def check_and_train(prepared):
        assert len([weight for weight in prepared.parameters() if weight.dim() == 4]) == 1
        train(prepared)

    model = Calls(lambda m, x: m.a(x) + m.a(x.flip(3)).flip(3), a=conv())
    quantized = quantize(model.train(), (X,), make_quantizer(U55, qat=True), check_and_train)
    lowered = lower(quantized, (X,), U55, quantizer=None)
    assert lowered.is_whole
    assert lowered.tosa_operators["REVERSE"] == 0
    lowered.assert_matches(X, steps=1)


def test_a_layer_keeps_its_own_config_when_a_flip_is_folded_into_it():
    quantizer = make_quantizer(U55)
    quantizer.set_module_name("second", get_symmetric_a16w8_quantization_config())
    model = between_convolutions(lambda x: x.rot90(2, (1, 3)))
    lowered = lower(model, (X,), U55, quantizer=quantizer)
    assert lowered.is_whole
    layers = lowered.reference.graph.find_nodes(op="call_function", target=aten.conv2d.default)
    assert [layer.args[0].args[-1] for layer in layers] == [torch.int8, torch.int16]
    torch.testing.assert_close(lowered(X), model(X), atol=0.03, rtol=0)


def test_a_flip_beside_a_float_module_stays_with_the_quantized_one():
    quantizer = make_quantizer(U55).set_module_name("second", None)
    lowered = lower(between_convolutions(lambda x: x.flip(3)), (X,), U55, quantizer=quantizer)
    assert (lowered.delegates, lowered.cpu_operators) == (1, ["aten.convolution.default"])
    lowered.assert_matches(X, steps=1)


def test_the_quantizer_reports_on_its_latest_model_loops_included():
    def loop(m, x):
        def body(count, value):
            return count + 1, value.fliplr() + value

        return torch.while_loop(
            lambda count, _: count.sum() < 2, body, (torch.zeros(1), x.flipud())
        )[1]

    quantizer = make_quantizer(f"{INT}+cf")
    program = torch.export.export(Calls(loop), (torch.randn(2, 3),))
    prepare_pt2e(program.module(check_guards=False), quantizer)
    assert [f.operator for f in quantizer.findings] == [
        "aten.flipud.default",
        "aten.fliplr.default",
    ]
    quantize(Calls(lambda m, x: x + x), (X,), quantizer)
    assert quantizer.findings == []


def test_a_uint8_input_is_flipped_after_it_becomes_int8():
    quantizer = make_quantizer(INT, stock=True).set_io(get_uint8_io_quantization_config())
    model, x = Calls(lambda m, x: m.conv(x.flipud()), conv=conv()), X.abs()
    lowered = lower(model, (x,), INT, quantizer=quantizer)
    assert lowered.is_whole
    assert lowered.tosa_operators["REVERSE"] == 1


def test_the_rest_of_a_model_is_quantized_around_an_int64_flip():
    model = Calls(lambda m, x, ids: (m.conv(x), ids.flip(0) + 1), conv=conv())
    ids = torch.tensor([2**40, 7])
    lowered = lower(model, (X, ids), U55)
    assert lowered.delegates == 1
    assert "aten.convolution.default" not in lowered.cpu_operators
    assert [f.rule for f in lowered.findings if f.kind == "notice"] == ["int64-input"]
    assert lowered(X, ids)[1].tolist() == [8, 2**40 + 1]
