"""What each of XNNPACK's rules for speed gains on a whole model, measured by leaving it out.

A rule stays if it keeps a model delegated, or saves 3% of its instructions. So the models are tried
in turn until one shows that, and only those on which the rule fires are lowered.
"""

from functools import cache
from typing import NamedTuple

import pytest
import torch
from xnnpack_lowering import lower, rewrites
from xnnpack_models import GROUPS, build, dynamic_shapes

import core_dimorder
from core_dimorder.xnnpack import XnnpackPartitioner
from core_dimorder.xnnpack.rules import FOR_SPEED
from lowerbench.execution.arm64.emulation import run

KIND = "instructions counted under QEMU"
MODELS = [name for group in ("twelve", "published", "unseen", "dynamic") for name in GROUPS[group]]
MODELS += GROUPS["small"]


class Cost(NamedTuple):
    instructions: int
    kernels: int
    delegates: int


def cost(model, *inputs, without=None, **options):
    """One call on a Cortex-A76, with every rule or `without` the one of that name."""

    class Partitioner(XnnpackPartitioner):
        RULES = tuple(rule for rule in XnnpackPartitioner.RULES if rule.name != without)

    entry = core_dimorder.to_edge_transform_and_lower
    pte = lower(model, *inputs, partitioner=Partitioner(), entry=entry, **options)
    count = run(pte.program.buffer, [inputs, inputs]).instructions
    return Cost(count, len(pte.kernels), pte.delegates)


@cache
def cost_of(name, without=None):
    return cost(*build(name), without=without, dynamic_shapes=dynamic_shapes(name))


@cache
def fired(name):
    model, x = build(name)
    program = torch.export.export(model, (x,), dynamic_shapes=dynamic_shapes(name))
    return rewrites(XnnpackPartitioner().rewrite(program)[1])


@pytest.mark.parametrize("rule", dict.fromkeys(rule.name for rule in FOR_SPEED))
def test_a_rule_pays(rule, figure):
    names = (name for name in MODELS if rule in fired(name))
    name = None
    for name in names:
        whole, less = cost_of(name), cost_of(name, rule)
        saved = 1 - whole.instructions / less.instructions
        figure(f"{rule} on {name}: share saved", saved, kind=KIND)
        figure(f"{rule} on {name}: CPU kernels saved", less.kernels - whole.kernels, kind="counted")
        if saved >= 0.03 or less.kernels > whole.kernels:
            return
    if name is None:
        pytest.skip("it fires on none of these models: see test_camera.py")
    pytest.fail(f"{rule} pays on no model")
