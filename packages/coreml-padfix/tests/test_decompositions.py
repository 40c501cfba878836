"""The decompositions against `F.pad`: thousands in eager, and a sample through the converter."""

import pytest
import torch
import torch.nn.functional as F
from coreml_lowering import IOS18, assert_delegated
from coreml_pad_cases import cases
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from core_dimorder.movement.pads import by_axis
from coreml_padfix.decompositions import decompose, gather, with_portable_kernels


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


@pytest.mark.parametrize("form", [decompose, with_portable_kernels])
@seeded(800)
@given(cases())
def test_a_decomposition_equals_the_pad(form, case):
    x = case.input()
    assert torch.equal(form(x, case.amounts, case.mode, case.value or 0), case.pad(x))


@seeded(800)
@given(cases().filter(lambda case: case.mode != "constant"))
def test_a_gather_for_each_axis_equals_the_pad(case):
    result = x = case.input()
    for axis, widths in by_axis(case.amounts).items():
        result = gather(result, axis, *widths, case.mode)
    assert torch.equal(result, case.pad(x))


@pytest.mark.parametrize(
    ("mode", "amounts"),
    [("constant", [-4, 2]), ("reflect", [-5, 3]), ("replicate", [-5, 6]), ("replicate", [6, -5])],
)
def test_a_crop_may_reach_into_the_padding(mode, amounts):
    x = torch.randn(2, 4)
    assert torch.equal(decompose(x, amounts, mode), F.pad(x, amounts, mode))


def test_a_circular_pad_wider_than_what_a_crop_leaves_keeps_wrapping():
    assert decompose(torch.tensor([[0, 1, 2, 3]]), [-2, 3], "circular").tolist() == [
        [2, 3, 2, 3, 2]
    ]


def _assert_converts(case, options):
    assert_delegated(case.pad, case.input(), tolerance=1e-3, **options)


@seeded(10)
@given(cases(), st.sampled_from([{}, IOS18]))
def test_random_pads_are_legal_delegated_and_right(case, options):
    _assert_converts(case, options)


@pytest.mark.sweep
@seeded(120)
@given(cases(), st.sampled_from([{}, IOS18]))
def test_many_random_pads_are_legal_delegated_and_right(case, options):
    _assert_converts(case, options)
