"""XNNPACK's rules on random programs: alone against eager, and on the runtime against stock."""

from functools import partial
from importlib import import_module
from typing import get_args

import pytest
import torch
from against_stock import Outcome, assert_no_worse, attempt, seeds
from dimorder_harness import Pte, last
from executorch import exir
from random_programs import TOURS, random_program, tour
from random_steps import STEPS
from special_values import assert_keeps_the_numbers, excesses, special_inputs
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from xnnpack_lowering import StockPartitioner, StockQuantizer, int8_config, lower, rewrites

import core_dimorder
from core_dimorder.xnnpack import XnnpackPartitioner, XNNPACKQuantizer

# It registers quantize's out variants. Before the runtime, it would bind XNNPACK to torch's copy.
import_module("executorch.kernels.quantized")

ALL_RULES = (*XnnpackPartitioner.RULES, *XNNPACKQuantizer.RULES)
CPUS = get_args(XnnpackPartitioner.__init__.__annotations__["cpu"])


def configured(quantizer):
    # Stock exports its patterns for batch norms on each call. They are folded before that.
    quantizer.SUPPORTED_PATTERNS = [p for p in quantizer.SUPPORTED_PATTERNS if "bn" not in p.name]
    return quantizer.set_global(int8_config(is_per_channel=True))


def rules_alone(mode, seed, steps=STEPS):
    """The names of the rules that fire."""
    model, fired = random_program(seed, mode, steps), set()
    reference = model
    if mode == "int8":
        quantizer = configured(XNNPACKQuantizer())
        assert_keeps_the_numbers(quantizer.rewrite(model.export().module())[0], model)
        reference = model.quantized(quantizer, core_dimorder.prepare_pt2e)
        fired = rewrites(quantizer.findings)
    partitioner = XnnpackPartitioner(cpu=CPUS[seed % len(CPUS)])
    program, findings = partitioner.rewrite(model.export(reference))
    assert_keeps_the_numbers(program.module(), model, reference)
    return fired | rewrites(findings)


def pool_a_crop(s, x):
    return s.conv(torch.max_pool2d(s.conv(x)[:, :, :7].contiguous(), 2, 1))


def test_every_rule_fires_and_keeps_the_numbers():
    fired = set().union(*(rules_alone(mode, seed) for mode in TOURS for seed in tour(mode)))
    fired |= rules_alone("int8", 2, {"two scales": pool_a_crop})
    assert {rule.name for rule in ALL_RULES} <= fired


@pytest.mark.parametrize(("mode", "seed"), seeds(fp32=600, fp16=100, dynamic=100, int8=100))
def test_the_rules_alone_keep_the_numbers(mode, seed):
    rules_alone(mode, seed)


@pytest.fixture(scope="module")
def _warm_backend():
    """XNNPACK traces its patterns on first use. Done here, that is not repeated in each fork."""
    lower(torch.nn.ReLU(), torch.ones(1))


@pytest.mark.usefixtures("_warm_backend")
@pytest.mark.parametrize(
    ("mode", "seed"), seeds(fp32=1200, fp16=150, dynamic=100, int8=150, quick=["fp32"])
)
@pytest.mark.programs
def test_a_random_program_is_no_worse_than_on_stock(mode, seed):
    model = random_program(seed, mode)
    has_stocks_entry, is_channels_last = seed % 2 == 1, seed % 5 == 0
    entry = (exir if has_stocks_entry else core_dimorder).to_edge_transform_and_lower
    if is_channels_last:
        model.inputs = (model.inputs[0], last(model.inputs[1]))

    def outcome(entry, partitioner, quantizer, prepare):
        ready = model.quantized(configured(quantizer), prepare) if mode == "int8" else model
        pte = Pte(entry(model.export(ready), partitioner=[partitioner]))
        found = excesses(pte.load(), model, special_inputs(model, mode), mode)
        return Outcome.of(pte.program, found, len(pte.kernels) - pte.copies)

    partitioner = XnnpackPartitioner(cpu=CPUS[seed % len(CPUS)])
    ours = entry, partitioner, XNNPACKQuantizer(), core_dimorder.prepare_pt2e
    stock = exir.to_edge_transform_and_lower, StockPartitioner(), StockQuantizer(), prepare_pt2e
    run = partial(attempt, outcome, forks=True)
    assert_no_worse(
        model,
        run(*ours),
        partial(run, *stock),
        compares_costs=seed % 7 < 2,
        has_stocks_layouts=has_stocks_entry and is_channels_last,
    )
