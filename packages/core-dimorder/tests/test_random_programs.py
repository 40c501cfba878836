"""Random programs in random layouts, on the runtime against eager."""

import random

import pytest
import torch
from dimorder_harness import BEFORE_1_6, PARTITIONERS, Calls, Pte, last
from torch import nn
from torch.nn import functional

from core_dimorder import to_edge_transform_and_lower


def swap_and_back(x, y):
    return x.movedim(1, -1).tanh().movedim(-1, 1)


def assign(x, y):
    result = x.clone()
    result[:, :1] = y[:, -1:]
    return result


# Each step keeps the shape, so that any two values can be its operands.
STEPS = [
    lambda x, y: x.relu(),
    lambda x, y: x.sigmoid() - y,
    lambda x, y: x * y,
    lambda x, y: torch.where(x > y, x, y.neg()),
    lambda x, y: x * 0.5 + 1,
    lambda x, y: x - y.mean(1, keepdim=True),
    lambda x, y: x * y.amax((-2, -1), keepdim=True).sigmoid(),
    lambda x, y: x.flip(1, -1),
    lambda x, y: x.log_softmax(1),
    lambda x, y: x.cumsum(2),
    lambda x, y: x.clone(),
    lambda x, y: x.contiguous(),
    lambda x, y: last(x),
    lambda x, y: (x > y).float(),
    lambda x, y: torch.cat([x, y], 1)[:, 1 : x.shape[1] + 1],
    lambda x, y: x.flatten(1).roll(1, 1).reshape(x.shape),
    lambda x, y: functional.pad(x, (1, 0))[..., :-1],
    lambda x, y: functional.group_norm(x, 1),
    swap_and_back,
    assign,
]
IMAGE_STEPS = [
    lambda x, y: functional.max_pool2d(x, 3, 1, 1),
    lambda x, y: functional.avg_pool2d(functional.interpolate(x, scale_factor=2), 2),
]


def in_any_layout(rng, shape):
    order = rng.sample(range(len(shape)), len(shape))
    permuted = torch.randn([shape[axis] for axis in order])
    return rng.choice(
        [
            torch.randn(shape),
            *[last(torch.randn(shape))] * 3,
            permuted.permute([order.index(axis) for axis in range(len(shape))]),
            last(torch.randn(*shape[:-1], shape[-1] + 2))[..., 1:-1],
        ]
    )


def random_model(rng):
    shape = [rng.choice([1, 2, 3, 4]) for _ in range(rng.choice([4, 4, 4, 5]))]
    conv = (nn.Conv2d if len(shape) == 4 else nn.Conv3d)(shape[1], shape[1], 3, padding=1)
    # None stands for the convolution. ExecuTorch 1.5 has no kernel for a 3-D one.
    convolutions = [] if len(shape) == 5 and BEFORE_1_6 else [None] * 4
    pool = STEPS + (IMAGE_STEPS if len(shape) == 4 else []) + convolutions
    steps = [
        (rng.choice(pool), rng.randrange(count - 2, count), rng.randrange(count))
        for count in range(3, 3 + rng.randint(2, 7))
    ]
    extra_output = rng.randrange(3, 3 + len(steps))

    def forward(conv, *values):
        values = list(values)
        for step, first, second in steps:
            values.append(step(values[first], values[second]) if step else conv(values[first]))
        return values[-1], values[extra_output] + values[-1]

    model = Calls(forward, rng.choice([last(conv), conv]), in_any_layout(rng, shape))
    return model.eval(), (in_any_layout(rng, shape), in_any_layout(rng, shape))


@pytest.mark.parametrize("target", PARTITIONERS)
@pytest.mark.parametrize("seed", range(100))
@pytest.mark.sample(6, per="target")
def test_a_random_program_matches_eager_in_its_layouts(seed, target):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    model, inputs = random_model(rng)
    program = torch.export.export(model, inputs)
    pte = Pte(to_edge_transform_and_lower(program, partitioner=PARTITIONERS[target]()))
    pte.assert_matches(model, inputs, atol=1e-3, rtol=1e-3)

    # torch 2.14 traces a group norm as contiguous, so export drops a `contiguous()` after one.
    norms = program.graph.find_nodes(op="call_function", target=torch.ops.aten.group_norm.default)
    reference = program.module() if BEFORE_1_6 and norms else model
    with torch.no_grad():
        results = reference(*inputs)
    declared = pte.dim_orders("inputs") + pte.dim_orders("outputs")
    for value, order in zip([*inputs, *results], declared, strict=True):
        memory_format = torch.channels_last if value.dim() == 4 else torch.channels_last_3d
        if value.is_contiguous() or value.is_contiguous(memory_format=memory_format):
            assert value.permute(order).is_contiguous()
