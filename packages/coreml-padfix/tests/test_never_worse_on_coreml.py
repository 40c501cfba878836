"""Core ML's rules on random programs: alone against eager, and lowered against stock."""

import pytest
from against_stock import Outcome, assert_no_worse, attempt, seeds
from coreml_lowering import FP32, IOS18, Lowered, specs
from executorch.backends.apple.coreml import partition as stock
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from random_programs import random_program, tour
from special_values import assert_keeps_the_numbers, excesses, special_inputs

from coreml_padfix import RULES, CoreMLPartitioner, check


def rules_alone(mode, seed):
    """The names of the rules that fire."""
    model = random_program(seed, mode)
    program, findings = CoreMLPartitioner().rewrite(model.export())
    assert_keeps_the_numbers(program.module(), model)
    return {finding.rule for finding in findings if finding.kind == "rewritten"}


def test_every_rule_fires_and_keeps_the_numbers():
    fired = [rules_alone(mode, seed) for mode in ("fp32", "dynamic") for seed in tour(mode)]
    assert {rule.name for rule in RULES} <= set().union(*fired)


@pytest.mark.parametrize(("mode", "seed"), seeds(fp32=400, dynamic=100))
def test_the_rules_alone_keep_the_numbers(mode, seed):
    rules_alone(mode, seed)


@pytest.mark.parametrize(("mode", "seed"), seeds(fp32=500, dynamic=100, quick=["fp32"]))
def test_a_random_program_is_no_worse_than_on_stock(mode, seed):
    """One in four is computed in fp16, and one in three is for the default target."""
    model, lowerings = random_program(seed, mode), []
    precision = mode if seed % 4 != 3 else "fp16"
    options = (FP32 if precision == mode else {}) | (IOS18 if seed % 3 else {})
    before = str(program := model.export())

    def outcome(library):
        partitioner = library(compile_specs=specs(**options))
        # The verifier takes the length of a split's first result, which fixes a dynamic batch.
        config = EdgeCompileConfig(_check_ir_validity=mode != "dynamic")
        edge = to_edge_transform_and_lower(program, None, [partitioner], compile_config=config)
        lowered = Lowered(edge, getattr(partitioner, "findings", []))
        if violations := [str(f) for f in check(lowered.pte) if f.kind == "violation"]:
            return Outcome("\n".join(violations))
        lowerings.append(lowered)
        found = excesses(lambda *x: lowered.run(x), model, special_inputs(model, mode), precision)
        # Where a finding says so, a node stays off Core ML because it would be wrong there.
        on_cpu = 0 if lowered.of_kind("refused") else len(lowered.on_cpu)
        return Outcome.of(lowered.program, found, on_cpu)

    ours = attempt(outcome, CoreMLPartitioner)
    assert str(program) == before
    assert_no_worse(model, ours, attempt(outcome, stock.CoreMLPartitioner))
    if len(lowerings) == 2 and not lowerings[0].findings:
        assert len({(*each.on_cpu, *each.mil_operators) for each in lowerings}) == 1
