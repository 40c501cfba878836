"""Arm's rules on random programs: alone against eager, and lowered against stock."""

import pytest
import torch
from against_stock import Outcome, assert_no_worse, attempt, seeds
from arm_lowering import (
    FP,
    INT,
    U55,
    U85,
    InvalidTosaError,
    lower,
    make_partitioner,
    make_quantizer,
)
from random_programs import random_program, tour
from random_steps import STEPS
from special_values import assert_keeps_the_numbers, excesses, special_inputs
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

import core_dimorder
from arm_flip import RULES
from arm_flip.rules import rules_after_training

ALL_RULES = (
    *(*RULES, *make_quantizer(U55).rules),
    *rules_after_training(make_quantizer(U55).global_config),
)


def target_of(mode, seed):
    return FP if mode == "fp32" else (U55, U55, U85, INT)[seed % 4]


def rules_alone(mode, seed):
    """The names of the rules that fire."""
    model, target = random_program(seed, mode), target_of(mode, seed)
    reference, findings = model, []
    if mode == "int8":
        quantizer = make_quantizer(target)
        assert_keeps_the_numbers(quantizer.rewrite(model.export().module())[0], model)
        reference = model.quantized(quantizer, core_dimorder.prepare_pt2e)
        findings = quantizer.findings
    program, later = make_partitioner(target).rewrite(model.export(reference))
    assert_keeps_the_numbers(program.module(), model, reference)
    return {finding.rule for finding in (*findings, *later) if finding.kind != "refused"}


def after_stocks_quantizer(seed):
    """The rules that fire there, where nothing has folded the front end."""
    model = random_program(seed, "int8", {"stride": STEPS["stride"]})
    reference = model.quantized(make_quantizer(U55, stock=True), prepare_pt2e)
    program, findings = make_partitioner(U55).rewrite(model.export(reference))
    assert_keeps_the_numbers(program.module(), model, reference)
    return {finding.rule for finding in findings if finding.kind != "refused"}


def test_every_rule_fires_and_keeps_the_numbers():
    fired = [rules_alone(mode, seed) for mode in ("fp32", "int8") for seed in tour(mode)]
    fired.append(after_stocks_quantizer(2))
    assert {rule.name for rule in ALL_RULES} <= set().union(*fired)


@pytest.mark.parametrize(("mode", "seed"), seeds(fp32=300, int8=100))
def test_the_rules_alone_keep_the_numbers(mode, seed):
    rules_alone(mode, seed)


@pytest.mark.parametrize(("mode", "seed"), seeds(fp32=40, int8=60, quick=["int8"]))
@pytest.mark.programs
def test_a_random_program_is_no_worse_than_on_stock(mode, seed):
    model, target = random_program(seed, mode), target_of(mode, seed)

    def outcome(stock):
        prepare, ready = prepare_pt2e if stock else core_dimorder.prepare_pt2e, model
        if mode == "int8":
            ready = model.quantized(make_quantizer(target, stock=stock), prepare)
        lowered = lower(ready, model.inputs, target, stock=stock, quantizer=None)
        try:
            found = excesses(lowered, model, special_inputs(model, mode), mode)
        except InvalidTosaError:
            return Outcome("the reference model refuses its TOSA")
        # Where a finding says so, a node stays on the CPU because the NPU would get it wrong.
        is_kept = any(f.kind != "rewritten" and "CPU" in f.reason for f in lowered.findings)
        on_cpu = 0 if is_kept else len(lowered.cpu_operators)
        return Outcome.of(lowered.edge.to_executorch(), found, on_cpu)

    assert_no_worse(model, attempt(outcome, False), lambda: attempt(outcome, True))


def test_a_literal_index_does_not_become_state():
    class Writes(torch.nn.Module):
        def forward(self, x):
            y = x[:, [1, 0, 2, 3]]
            y[:, :1] = x[:, -1:]
            return y

    module = torch.export.export(Writes(), (torch.randn(1, 4, 3, 3),)).module(check_guards=False)
    quantizer = make_quantizer(U55)
    assert not quantizer.rewrite(module)[0].state_dict()
    quantizer.transform_for_annotation(module)  # Stock's passes refuse to fold away state.
