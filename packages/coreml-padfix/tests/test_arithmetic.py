"""Floor divisions by one, matrix products, expansions and 5-D norms."""

import pytest
import torch
import torch.nn.functional as F
from coreml_lowering import (
    Model,
    assert_as_on_stock,
    assert_delegated,
    breaches_on_stock,
    export,
    lower,
    rules_of,
    stock_fails,
)
from torch import nn

from core_dimorder import apply_rules
from coreml_padfix import RULES

VIDEO = (1, 2, 3, 4, 5)


def eighths():
    """Numbers that fp16 holds exactly, so that rounding moves none across an integer."""
    return torch.randint(-40, 40, (2, 6)) / 8


def test_a_floor_division_by_one_still_rounds():
    one = torch.ones(6)

    def model(x):
        quotients = x // 1, x.div(1.0, rounding_mode="floor"), x // torch.ones_like(x)
        return [result + 1 for result in (*quotients, x % 1, x % one, x % torch.full_like(x, 1))]

    x = eighths()
    assert stock_fails(model, x)
    assert rules_of(assert_delegated(model, x, tolerance=0)) == ["keep-floor"] * 6


def test_it_keeps_what_is_not_finite():
    x = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0, -0.5])
    (result,) = lower(export(lambda x: 1 / (x // 1), x)).run(x)
    torch.testing.assert_close(result, 1 / (x // 1), equal_nan=True)


def test_a_reciprocal_of_a_small_number_is_exact():
    def model(x):
        return 2 / x, x.reciprocal(), (x * 1).reciprocal_(), 1 / (x > -9).int()

    x = torch.tensor([2**-10, -(2**-12), 3.0])
    assert stock_fails(model, x)
    assert rules_of(assert_delegated(model, x)) == ["exact-reciprocal"] * 4


def test_it_rounds_in_place_too():
    def model(x):
        y = x * 2
        y[0] %= 1
        return y

    assert_delegated(model, eighths(), tolerance=0)


def test_other_divisions_are_left_alone():
    divisors = torch.tensor([1.0, 2.0] * 3)
    assert_as_on_stock(lambda x: [x % 2, x % divisors, x.div(1, rounding_mode="trunc")], eighths())


def test_a_product_of_integers_with_a_constant_is_exact_and_no_linear():
    weight = torch.randint(3000, (4, 3), dtype=torch.int32)

    def model(x):
        return (
            *(x @ weight, x[0, 0] @ weight, weight.T @ x[0].T + 1),
            *(F.linear(x, weight.T, weight[0]), torch.addmm(weight[0], x[0], weight, beta=2)),
        )

    x = torch.randint(3000, (2, 5, 4), dtype=torch.int32)
    assert breaches_on_stock(lambda x: x @ weight, x) == {("integer-linear", "violation")}
    assert rules_of(assert_delegated(model, x)) == ["widen-product"] * 5


def test_a_product_with_a_vector_has_eagers_shape():
    def model(x):
        row, column = x[0, :, 0], x[0, 0]
        return row @ x, x @ column, row @ row, F.linear(x, column)

    x = torch.randn(3, 5, 2)
    assert ("vector-matmul", "violation") in breaches_on_stock(lambda x: x[0, :, 0] @ x, x)
    assert rules_of(assert_delegated(model, x, tolerance=5e-3)) == ["widen-product"] * 4


def test_other_products_are_left_alone():
    def model(x, linear):
        return linear(x), x[0] @ x, x.mv(x[0]), x.int() @ x.int()

    assert_as_on_stock(Model(model, nn.Linear(4, 3)), torch.randint(9, (4, 4)).float())


def test_a_masked_mean_over_a_dynamic_length_has_fixed_repetitions():
    def model(x):
        mask = (x[..., 0] > -1).unsqueeze(-1).expand(x.shape).float()
        return (x * mask).sum(1) / mask.sum(1), x[:1].expand(3, 2, -1, -1) + x.expand_as(x)

    x, dynamic = torch.randn(2, 9, 4), {1: (4, 64)}
    assert breaches_on_stock(model, x, dynamic) == {("run-time-tile", "notice")}
    lowered = assert_delegated(model, x, torch.randn(2, 30, 4), dynamic=dynamic)
    assert "shape" not in lowered.mil_operators


def write_after_expanding(x):
    row = x[:1] + 1
    rows = row.expand(3, -1)
    row.mul_(2)
    return rows + 1


@pytest.mark.parametrize(
    ("model", "dynamic"),
    [
        pytest.param(lambda x: x[:1].expand_as(x), None, id="static"),
        pytest.param(lambda x: x[:, :1].expand_as(x), {1: (4, 64)}, id="dynamic count"),
        pytest.param(write_after_expanding, {1: (4, 64)}, id="written"),
    ],
)
def test_other_expansions_are_left_alone(model, dynamic):
    findings = apply_rules(export(model, torch.randn(2, 9), dynamic), RULES)[1]
    assert "rewritten" not in {finding.kind for finding in findings}


def test_a_norm_of_video_runs_at_rank_4():
    batch_norm = nn.BatchNorm3d(2, momentum=1)
    batch_norm(torch.randn(VIDEO) * 3 + 1)
    model = Model(lambda x, a, b: (a(x), b(x)), batch_norm, nn.InstanceNorm3d(2, affine=True))
    x = torch.randn(VIDEO)
    assert breaches_on_stock(model, x) == {("norm-rank", "notice")}
    assert rules_of(assert_delegated(model, x)) == ["flatten-norm"] * 2


def test_an_instance_norm_uses_its_running_statistics():
    norm, x = nn.InstanceNorm2d(2, momentum=1, track_running_stats=True), torch.randn(1, 2, 4, 5)
    norm(x * 3 + 1)
    assert stock_fails(norm, x)
    assert rules_of(assert_delegated(norm, x)) == ["use-running-statistics"]


def test_a_batch_norm_still_folds_into_its_convolution():
    assert_as_on_stock(nn.Sequential(nn.Conv3d(2, 2, 1), nn.BatchNorm3d(2)), torch.randn(VIDEO))
