"""Which values a rule may take for finite."""

import math

import torch
import torch.nn.functional as F
from dimorder_harness import Calls, export
from torch import nn

from core_dimorder import Context
from core_dimorder.graph import graph_outputs
from core_dimorder.rewrites.finite import is_finite


def masked_in_place(y, x):
    y = y.tanh()
    y[:, 0] = -math.inf
    return y * 2


# Each takes a convolution's result, and an input that has a NaN.
FINITE = {
    "activations": lambda y, x: F.gelu(y).relu_() + y.sigmoid() * y / 3,
    "moves": lambda y, x: F.pad(torch.cat(y.chunk(2, 1)[::-1], 1), (1, 1)).mT.reshape(-1),
    "a constant": lambda y, x: y - torch.arange(4.0),
    "integers": lambda y, x: (x > 0).to(torch.uint8).half(),
    "a narrow constant": lambda y, x: y * torch.tensor([True, False, True, True]),
}
OTHERS = {
    "an input": lambda y, x: y + x,
    "a clamped input": lambda y, x: x.clamp(0, 1),
    "a quotient": lambda y, x: y / y.relu(),
    "a quotient by zero": lambda y, x: y / 0,
    "a logarithm": lambda y, x: y.relu().log(),
    "an exponential": lambda y, x: (y * 1e4).exp(),
    "a mask": lambda y, x: y + torch.zeros(4).log(),
    "two finite masks": lambda y, x: y + (least := torch.finfo().min) + least,
    "a fill": lambda y, x: y.masked_fill(y < 0, -math.inf),
    "a pad": lambda y, x: F.pad(y, (1, 1), value=-math.inf),
    "a narrowing cast": lambda y, x: (y * 1e6).half(),
    "wide integers in float16": lambda y, x: (y * 1e6).int().half(),
    "a product in float16": lambda y, x: (y > 0).half() * 250 * 250 * 250,
    "a write to a view": masked_in_place,
}


def test_a_value_is_taken_for_finite_only_if_it_is():
    cases = FINITE | OTHERS
    torch.manual_seed(0)
    model = Calls(lambda conv, x: [f(conv(x[:1]), x) for f in cases.values()], nn.Conv2d(4, 4, 1))
    x = torch.randn(2, 4, 4, 4).index_fill(0, torch.tensor(1), math.nan)
    program = export(model, x)
    context, expected = Context.of(program), {name: name in FINITE for name in cases}
    verdicts = [is_finite(node, context) for node in graph_outputs(program.graph)]
    assert dict(zip(cases, verdicts, strict=True)) == expected
    assert [bool(value.isfinite().all()) for value in model(x)] == list(expected.values())
