"""The drop-in against stock, on random contiguous programs with integers, views and writes."""

import random

import pytest
import torch
from against_stock import assert_costs_no_more
from dimorder_harness import PARTITIONERS, fails, lower, lower_on_stock
from torch import nn

PERMUTES = [
    lambda x, y: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    lambda x, y: x.flatten(2).mT.contiguous().mT.reshape(x.shape),
    lambda x, y: x.flip(1),
]
# A step takes two values of one shape and type, and gives a third.
COMPUTES = [
    lambda x, y: x + y,
    lambda x, y: x * y,
    lambda x, y: x - 1,
    lambda x, y: x.clamp(-2, 3),
    lambda x, y: torch.maximum(x, y),
    lambda x, y: torch.where(x > y, x, y),
    lambda x, y: x.clone(),
    lambda x, y: torch.cat([x, y], 1)[:, 1 : x.shape[1] + 1],
]
VIEWS = [
    lambda x, y: x.type_as(y),
    lambda x, y: x.contiguous(),
    lambda x, y: x.flatten(1).reshape(x.shape),
    lambda x, y: x.transpose(2, 3).transpose(3, 2),
    lambda x, y: torch.einsum("nchw->nchw", x),
    lambda x, y: x[None][0],
]


def assign(x, y):
    x[:, :1] = y[:, -1:].clone()
    return x


WRITES = [lambda x, y: x.relu_(), lambda x, y: x.add_(y.clone()), lambda x, y: x.mul_(2), assign]
FLOAT_STEPS = [lambda x, y: x.sigmoid(), lambda x, y: x.softmax(-1), lambda x, y: x.tanh() * y]
DTYPES = (torch.float32,) * 4 + (torch.int32, torch.int64)


class Program(nn.Module):
    """Two inputs, a buffer, and a convolution that several steps may share."""

    def __init__(self, steps, outputs, constant):
        super().__init__()
        self.steps, self.outputs = steps, outputs
        self.constant = nn.Buffer(constant)
        self.conv = nn.Conv2d(constant.shape[1], constant.shape[1], 3, padding=1)

    def forward(self, x, y):
        values = [x + y, y + self.constant]  # Only values of the program's own are written to.
        for step, first, second in self.steps:
            operands = values[first], values[second]
            values.append(step(*operands) if step else self.conv(operands[0]))
        return tuple(values[index] + 1 for index in self.outputs)


def random_program(seed):
    """A model in evaluation mode and its two inputs: small, contiguous and of rank 4."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice(DTYPES)
    shape = [rng.choice([1, 1, 2]), rng.choice([2, 4]), rng.randint(3, 6), rng.randint(3, 6)]
    families = [COMPUTES, VIEWS, WRITES]
    families += [FLOAT_STEPS, [None]] if dtype.is_floating_point else []  # None is the convolution.
    families += [PERMUTES] * 3 if rng.random() < 0.6 else []
    chosen = [
        (rng.choice(rng.choice(families)), rng.randrange(count - 2, count), rng.randrange(count))
        for count in range(2, 2 + rng.randint(3, 8))
    ]

    def tensor():
        return (torch.randn(shape) * (1 if dtype.is_floating_point else 3)).to(dtype)

    outputs = (len(chosen) + 1, rng.randrange(len(chosen) + 1))
    return Program(chosen, outputs, tensor()).eval(), (tensor(), tensor())


@pytest.mark.filterwarnings("ignore:(?s).*where stock declares")
@pytest.mark.parametrize("target", PARTITIONERS)
@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sample(2, per="target")
def test_it_matches_eager_wherever_stock_does_and_delegates_as_much(seed, target):
    model, inputs = random_program(seed)
    ours, stock = (each(model, *inputs, target=target) for each in (lower, lower_on_stock))
    ours.assert_matches(model, inputs)
    if fails(lambda: stock.assert_matches(model, inputs)):
        return
    with torch.no_grad():
        expected = model(*inputs)
    orders = ours.dim_orders("outputs")
    for value, order, stocks in zip(expected, orders, stock.dim_orders("outputs"), strict=True):
        assert order == stocks or value.permute(order).is_contiguous()
    if ours.edge.findings:
        assert_costs_no_more(ours.program, stock.program)
        assert ours.delegates <= stock.delegates
        assert len(ours.kernels) - ours.copies <= len(stock.kernels) - stock.copies
    else:
        assert ours.program.buffer == stock.program.buffer
