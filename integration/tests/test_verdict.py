"""The verdict on whole calls: parts, written inputs, state, sizes, integers and references."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from lowerbench import targets
from lowerbench.accuracy import verdict
from lowerbench.accuracy.kinds import output_kinds
from lowerbench.accuracy.outputs import compare
from lowerbench.models import subject
from lowerbench.models.model import Call, Model, observe
from lowerbench.report.format import Accuracy, Difference, Result
from lowerbench.settings import Settings, Tolerance
from lowerbench.targets import quantizing

RANDOM = torch.Generator().manual_seed(0)
BOXES, SCORES = torch.rand(1, 4, 60, generator=RANDOM) * 900, torch.rand(1, 6, 60, generator=RANDOM)
MAPS = torch.randn(1, 12, 10, 10, generator=RANDOM)


def fault(actual, expected, precision, **options):
    return compare([[actual]], [[expected]], precision, **options).fault


def in_int8(y):
    step = (y.max() - y.min()) / 255
    return (y / step).round() * step


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "quantized"])
@pytest.mark.parametrize("axis", [1, 2])
def test_scores_beside_boxes_are_judged_alone_and_named(axis, precision):
    right, wrong = (torch.cat([BOXES, s], 1).movedim(1, axis) for s in (SCORES, SCORES * 0.2))
    assert fault(wrong, right, precision).startswith(f"output 0 at 4..9 of axis {axis} is off")


def test_scores_that_one_scale_rounds_away_are_lost():
    y = torch.cat([BOXES, SCORES], 1)
    assert "at 4..9 of axis 1" in fault(in_int8(y), y, "quantized")
    assert not fault(y.half().float(), y, "fp16")


def test_values_beside_a_mask_of_any_shape_are_judged_alone():
    mask = torch.ones(10, 10, dtype=torch.bool).triu(1)
    right, wrong = (y.masked_fill(mask, -1e9) for y in (MAPS, MAPS * 1.01))
    assert "where it is not about -1e+09" in fault(wrong, right, "fp32")


@pytest.mark.parametrize("gain", [0, 1e-6, 1e-3, 1e-2])
@pytest.mark.parametrize("offset", [0, 0.3])
@pytest.mark.parametrize("size", [0.01, 1, 3])
def test_a_dead_or_nearly_constant_channel_is_no_alarm(gain, offset, size):
    y = MAPS.clone()
    y[:, 2:4] = y[:, 2:4] * gain + offset
    y[:, 7] = (y[:, 7] - 2.2).relu() / 10
    y *= size
    assert not fault(in_int8(y), y, "quantized")
    assert not fault((y + size).half().float() - size, y, "fp16")


def test_quantities_may_be_off_by_a_rounding_and_labels_may_not():
    pixels = (MAPS.sigmoid() * 255).round().to(torch.uint8)
    rounded = pixels + (MAPS > 3)
    assert not fault(rounded, pixels, "fp32", kinds=["quantities"])
    assert fault(rounded, pixels, "fp32", kinds=["values"])
    assert fault(pixels + 2 * (MAPS > 3).byte(), pixels, "fp32", kinds=["quantities"])
    assert fault(pixels + 1, pixels, "fp32", kinds=["quantities"])


class Net(nn.Module):
    def __init__(self, formula, **parts):
        super().__init__()
        self.formula, self.parts = formula, nn.ModuleDict(parts)
        self.register_buffer("state", torch.zeros(()))

    def forward(self, x):
        return self.formula(self, x)


def test_the_graph_tells_what_an_output_means():
    def outputs(net, x):
        labels, heads = x.argmax(1), [part(x) for part in net.parts.values()]
        return labels, labels.float().int(), (x * 9).int().flip(0), x > 0, x.softmax(1), x, *heads

    parts = {"fc": nn.Linear(8, 10), "box": nn.Linear(8, 10), "classifier": nn.Linear(8, 2)}
    found = output_kinds(torch.export.export(Net(outputs, **parts), (torch.rand(2, 8),)))
    assert [n for n, meaning in enumerate(found) if meaning == "quantities"] == [2]
    assert [n for n, meaning in enumerate(found) if meaning == "class scores"] == [4, 6, 8]


def prepared(module, example, shapes=None, **settings):
    torch.manual_seed(0)
    return subject.prepare(Model(module.eval(), Call((example,), {}), shapes), Settings(**settings))


def test_an_output_that_only_a_shuffle_leaves_alone_still_depends_on_the_inputs():
    assert not prepared(Net(lambda net, x: x.max()), torch.rand(4, 6)).is_constant
    assert prepared(Net(lambda net, x: x * 0 + 1), torch.rand(4, 6)).is_constant


def test_parts_of_one_scale_are_told_apart_by_the_graph():
    def joined(noise):
        return Net(lambda net, x: torch.cat([x.sin(), x[:, :1].cos() + noise], 1).transpose(0, 1))

    accuracy, _ = judged(prepared(joined(0), torch.rand(9, 6)), joined(1e-5))
    exact, noisy = accuracy.eager.parts
    assert (exact.name, exact.max_error) == ("output 0 at 0..5 of axis 0", 0)
    assert noisy.max_error == pytest.approx(1e-5, rel=0.05)


def test_with_no_quantized_module_one_dead_channel_is_still_named():
    y = torch.randn(1, 40, 6, 6)
    assert not fault(in_int8(y), y, "quantized alone")
    dead = in_int8(y) * (torch.arange(40) != 3).view(40, 1, 1)
    assert "at 3 of axis 1" in fault(dead, y, "quantized alone")


def judged(model, program, quantized=None, precision="fp32"):
    """`program` is a module that does what a lowered program did."""
    actual = observe(program, model.compared)
    return verdict.judge(
        model, actual, precision, Tolerance(), quantized, checked_on="", is_emulated=True
    )


def counts(step):
    return lambda net, tokens: tokens + net.state.add_(step) - step


@pytest.mark.parametrize(
    ("formula", "example", "words"),
    [
        (lambda k: lambda net, x: (x + 1, x.mul_(k))[0], torch.rand(4, 6), "written input 0"),
        (lambda k: lambda net, x: (x + 1, x.mul_(k - 1))[0], torch.rand(4, 6), "written input 0"),
        (counts, torch.arange(9), "output 0"),
        (counts, torch.zeros(1, dtype=torch.long), "output 0"),
    ],
    ids=["written wrongly", "written though it should not be", "state", "state with one input"],
)
def test_written_inputs_and_state_are_compared(formula, example, words):
    model = prepared(Net(formula(2)), example)
    assert judged(model, Net(formula(2)))[1] is None
    assert judged(model, Net(formula(3)))[1].cause.startswith(words)


@pytest.mark.parametrize(("limit", "shape"), [(lambda n: max(n, 8), 4), (lambda n: min(n, 8), 32)])
def test_a_dynamic_model_is_compared_at_both_ends_of_its_range(limit, shape):
    sizes = ({0: 2 * torch.export.Dim("half", min=2, max=16)},)
    right = Net(lambda net, x: x / x.shape[0])
    model = prepared(right, torch.rand(8, 3), sizes)
    accuracy, failure = judged(model, right)
    assert (accuracy.other_sizes, failure) == ((((4, 3),), ((32, 3),)), None)
    _, failure = judged(model, Net(lambda net, x: x / limit(x.shape[0])))
    assert failure.cause.startswith(f"at input shape [{shape}, 3], output 0")


def test_a_range_is_tried_only_as_far_as_the_model_and_the_machine_go():
    sizes = ({2: torch.export.Dim.DYNAMIC(max=10**9)},)
    model = prepared(nn.Conv1d(2, 2, 5), torch.rand(1, 2, 16), sizes)
    small, large = (call.args[0].shape[2] for call in model.compared[-2:])
    assert 5 <= small < 16 < large <= 2**21


def test_an_export_that_differs_is_not_hidden_by_a_coarse_precision():
    module = Net(lambda net, x: x * (1.002 if torch.compiler.is_exporting() else 1))
    model = prepared(module, MAPS)
    assert judged(model, model.program.module(), precision="fp16")[1].origin == "export"


def deep():
    torch.manual_seed(0)
    layers = [nn.Conv2d(8 if n else 3, 8, 3, padding=1, bias=False) for n in range(8)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))


@pytest.fixture(scope="module")
def int8():
    model = prepared(deep(), torch.rand(1, 3, 24, 24))
    target = targets.BY_NAME["xnnpack-int8"].open(Settings())
    return model, quantizing.quantize(model, target, target.quantizer(fixed=False))


def test_int8_is_compared_on_inputs_that_did_not_calibrate(int8):
    model, made = int8
    accuracy, failure = judged(model, made.program.module(), made.quantized)
    assert (failure, accuracy.samples, accuracy.held_out) == (None, 3, 2)
    for call in model.compared[1:]:
        assert not any(torch.equal(call.args[0], other.args[0]) for other in model.calibrating)


@pytest.mark.parametrize(("times", "is_caught"), [(0.5, False), (1.5, True)])
def test_the_result_says_how_large_a_fault_could_go_unseen(int8, times, is_caught):
    model, made = int8
    program = made.program.module()
    unseen = judged(model, program, made.quantized)[0].unseen_share
    deviation = torch.cat([seen.outputs[0] for seen in made.quantized.observed]).std()
    wrong = Net(lambda net, x: program(x) + times * unseen * deviation * torch.randn(1, 8, 24, 24))
    assert unseen < 0.1
    assert (judged(model, wrong, made.quantized)[1] is not None) == is_caught


def test_one_wrong_channel_is_named(int8):
    model, made = int8
    keep = (torch.arange(8) != 5).view(8, 1, 1)
    wrong = Net(lambda net, x: made.program.module()(x) * keep)
    assert "output 0 at 5 of axis 1" in judged(model, wrong, made.quantized)[1].cause


def test_a_model_that_came_quantized_has_no_float_reference(int8):
    module = int8[1].program.module()
    model = subject.prepare(Model(module, int8[0].example), Settings())
    accuracy, failure = judged(model, module)
    assert (failure, accuracy.float_reference, accuracy.eager) == (None, False, Difference())
    assert accuracy.quantized.max_error == 0


@pytest.mark.parametrize(
    ("precision", "stock", "fixed", "status"),
    [
        ("int8", 0.004, 0.2, "mismatch"),
        ("int8", 0.04, 0.08, "ok"),
        ("int8", 0, 0.01, "ok"),
        ("fp16", 0, 0.002, "ok"),
        ("fp16", 0.001, 0.03, "mismatch"),
        ("fp32", 1e-7, 5e-4, "mismatch"),
    ],
)
def test_fixed_must_not_be_clearly_less_exact_than_stock(precision, stock, fixed, status):
    def result(variant, share):
        difference = Difference(max_share=share)
        accuracy = Accuracy(checked_on="", samples=3, eager=difference, precision=precision)
        return Result(
            model="", target="", variant=variant, status="ok", pte=None, accuracy=accuracy
        )

    assert verdict.against_stock(result("stock", stock), result("fixed", fixed)).status == status
    failed = replace(result("stock", stock), status="mismatch")
    assert verdict.against_stock(failed, result("fixed", fixed)).status == "ok"
