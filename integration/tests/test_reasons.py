"""Why an operator stays on the CPU, in words that do not mislead."""

import inspect
from collections import OrderedDict

import pytest
import torch
from torch import nn

from lowerbench import targets
from lowerbench.inspection import delegation
from lowerbench.inspection.places import locate
from lowerbench.models import subject
from lowerbench.models.model import Call, Model
from lowerbench.settings import Settings


class Leftovers(nn.Module):
    def __init__(self):
        super().__init__()
        self.ramp = nn.Buffer(torch.rand(6) + 1)
        self.total = nn.Buffer(torch.ones(6))

    def forward(self, x):
        self.total.add_(1)
        scaled = torch.ops.aten.mul.Scalar(x, 2.0)
        constant = self.ramp.acosh()
        return scaled + constant, x.argmax(1) + 1, self.total.asinh(), torch.rand(3)


class Noisy(nn.Module):
    def forward(self, x):
        return x + 1, torch.rand(3)


def reasons(model, target):
    program = torch.export.export(model, (torch.randn(4, 6),))
    lowered, _ = targets.BY_NAME[target].open(Settings()).lower(program, fixed=False)
    described = delegation.describe(lowered.exported_program(), [], backend=True)
    return {fallback.operator: fallback.reason for fallback in described.fallbacks}


@pytest.mark.targets("xnnpack")
def test_xnnpack_names_the_overload_and_the_type(target):
    found = reasons(Leftovers(), target)
    assert "takes aten.mul.Tensor, but not aten.mul.Scalar" in found["aten.mul"]
    assert "int64" in found["aten.add"]
    for operator in ("aten.acosh", "aten.asinh", "aten.rand", "aten.argmax"):
        assert found[operator] == "the XNNPACK delegate does not implement this operator"


@pytest.mark.targets("coreml")
def test_no_reason_holds_a_schema(target):
    assert reasons(Noisy(), target)["aten.rand"] == "aten.rand.default is not supported by CoreML"


def helper(x):
    y = x.cumsum(1)
    return y.acosh()


class Fused(nn.Module):
    """As in YOLO: one activation for all layers, and a bound method in place of `forward`."""

    activation = nn.SiLU()

    def __init__(self):
        super().__init__()
        self.layer, self.act = nn.Sequential(nn.Linear(6, 6)), self.activation
        self.forward = self.fused

    def fused(self, x):
        return helper(self.act(self.layer(x)))


def test_an_operator_has_its_own_line_and_its_whole_module_path():
    module = nn.Sequential(OrderedDict(body=nn.Sequential(Fused(), Fused())))
    program = subject.prepare(Model(module, Call((torch.rand(4, 6),), {})), Settings()).program
    places = [locate(node) for node in program.graph.nodes if node.op == "call_function"]
    modules = [f"body.{n}{name}" for n in (0, 1) for name in (".layer.0", ".act", "", "")]
    assert [place.module for place in places] == modules
    first = inspect.getsourcelines(helper)[1]
    assert [place.line for place in places[2:4]] == [first + 1, first + 2]
