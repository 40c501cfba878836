"""Core ML's rules on random programs: alone against eager, and lowered against stock."""

from functools import partial

import pytest
import torch
from against_stock import Outcome, assert_no_worse, attempt, seeds
from coreml_lowering import FP32, IOS18, Lowered, specs
from executorch.backends.apple.coreml import partition as stock
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from random_programs import random_program, tour
from special_values import assert_keeps_the_numbers, excesses, special_inputs
from torch.utils._pytree import tree_map_only

from coreml_padfix import RULES, CoreMLPartitioner, check


def rules_alone(mode, seed):
    """The names of the rules that fire."""
    model = random_program(seed, mode)
    program, findings = CoreMLPartitioner().rewrite(model.export())
    assert_keeps_the_numbers(program.module(), model)
    # One rule only ever refuses.
    return {f.rule for f in findings if f.kind == "rewritten" or f.rule == "fractional-scale"}


def test_every_rule_fires_and_keeps_the_numbers():
    fired = [rules_alone(mode, seed) for mode in ("fp32", "dynamic") for seed in tour(mode)]
    assert {rule.name for rule in RULES} <= set().union(*fired)


@pytest.mark.parametrize(("mode", "seed"), seeds(fp32=400, dynamic=100))
def test_the_rules_alone_keep_the_numbers(mode, seed):
    rules_alone(mode, seed)


@pytest.mark.parametrize(("mode", "seed"), seeds(fp32=250, dynamic=50, quick=["fp32"]))
@pytest.mark.programs
def test_a_random_program_is_no_worse_than_on_stock(mode, seed):
    """One in four is computed in fp16, and one in three is for the default target."""
    model, lowerings = random_program(seed, mode), []
    precision = mode if seed % 4 != 3 else "fp16"
    options = (FP32 if precision == mode else {}) | (IOS18 if seed % 3 else {})
    before, inputs = str(program := model.export()), special_inputs(model, mode)
    if precision == "fp16":  # Core ML rounds its inputs, which the noise in eager leaves out.
        inputs = tree_map_only(torch.Tensor, lambda x: x.half().to(x.dtype), inputs)

    def outcome(library):
        partitioner = library(compile_specs=specs(**options))
        # The verifier takes the length of a split's first result, which fixes a dynamic batch.
        config = EdgeCompileConfig(_check_ir_validity=mode != "dynamic")
        edge = to_edge_transform_and_lower(program, None, [partitioner], compile_config=config)
        lowered = Lowered(edge, getattr(partitioner, "findings", []))
        if violations := [str(f) for f in check(lowered.pte) if f.kind == "violation"]:
            return Outcome("\n".join(violations))
        lowerings.append(lowered)
        found = excesses(lambda *x: lowered.run(x), model, inputs, precision)
        # Where a finding says so, a node stays off Core ML because it would be wrong there.
        on_cpu = 0 if lowered.of_kind("refused") else len(lowered.on_cpu)
        return Outcome.of(lowered.program, found, on_cpu)

    ours = attempt(outcome, CoreMLPartitioner)
    assert str(program) == before
    on_stock = partial(attempt, outcome, stock.CoreMLPartitioner)
    assert_no_worse(model, ours, on_stock, compares_costs=seed % 7 < 2)
    if len(lowerings) == 2 and not lowerings[0].findings:
        assert len({(*each.on_cpu, *each.mil_operators) for each in lowerings}) == 1
