"""Constant folding and instance norm, as any backend's table of rules gets them."""

import pytest
import torch
import torch.nn.functional as F
from dimorder_harness import Calls, export
from torch import nn

from core_dimorder import apply_rules
from core_dimorder.graph import operator_of
from core_dimorder.rewrites import norms
from core_dimorder.rewrites.constants import constant_folding

FOLD = constant_folding(trainable=True)
FOLD_FROZEN = constant_folding(trainable=False)


def rewritten(model, x, rule, *, as_module=False):
    """The operators that are left and the findings, once the numbers are known to match."""
    program = export(model, x)
    result, findings = apply_rules(program.module() if as_module else program, [rule])
    torch.testing.assert_close((result if as_module else result.module())(x), model(x))
    assert all(finding.kind == "refused" for finding in apply_rules(result, [rule])[1])
    called = filter(None, map(operator_of, result.graph.nodes))
    return [operator.overloadpacket.__name__ for operator in called], findings


def blur(x):
    bell = torch.exp(-((torch.arange(5).to(x.dtype) - 2) ** 2))
    kernel = bell.outer(bell / bell.sum()).to(x)
    return F.conv2d(x, kernel.expand(3, 1, 5, 5), groups=3)


def resized_embedding(embedding, x):
    return x + F.interpolate(embedding, size=x.shape[2:], mode="bicubic")


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize(
    ("model", "left"),
    [
        (Calls(blur), ["conv2d"]),
        (Calls(resized_embedding, torch.randn(1, 3, 4, 4)), ["add"]),
        (Calls(lambda x: x + x.new_ones(8, 8).tril().log().clamp(min=-9)), ["add"]),
        (Calls(lambda b, x: x * b.chunk(2)[1].type_as(x), torch.randn(16)), ["mul"]),
    ],
    ids=["kernel", "embedding", "mask", "chunk"],
)
def test_only_what_reads_the_input_is_left(model, left, as_module):
    operators, findings = rewritten(model, torch.randn(1, 3, 8, 8), FOLD, as_module=as_module)
    assert operators == left
    assert {(finding.rule, finding.kind) for finding in findings} == {
        ("fold-constants", "rewritten")
    }


def test_trainable_parameters_stay_when_asked():
    model = Calls(lambda m, x: x * m.bias.exp() + torch.ones(4).cumsum(0), nn.Linear(4, 4))
    assert rewritten(model, torch.randn(4), FOLD_FROZEN)[0] == ["exp", "mul", "add"]
    assert rewritten(model.requires_grad_(False), torch.randn(4), FOLD_FROZEN)[0] == ["mul", "add"]


def test_a_quantized_weight_stays_quantized():
    weight = torch.randint(-9, 9, (4, 4), dtype=torch.int8)
    model = Calls(lambda w, x: x @ (w.t() * 0.1), weight)
    assert rewritten(model, torch.randn(4), FOLD)[0] == ["mul", "matmul"]


def test_the_part_within_the_limit_is_folded_and_the_rest_is_refused():
    model = Calls(lambda x: x + torch.arange(1024.0).sin().repeat(512, 1))
    operators, findings = rewritten(model, torch.randn(1024), FOLD)
    assert operators == ["repeat", "add"]
    assert "it would add 2,093,056 bytes" in findings[-1].reason


def test_a_large_weight_is_folded_only_if_that_frees_it():
    weight, x = torch.randn(1024, 512), torch.eye(512)[0]
    assert rewritten(Calls(lambda w, x: x @ w.t(), weight), x, FOLD)[0] == ["matmul"]
    assert "t" in rewritten(Calls(lambda w, x: (w @ x, x @ w.t()), weight), x, FOLD)[0]


def test_state_and_random_numbers_are_not_constants():
    def step(count, x):
        return x + count.add_(1).exp() + torch.rand(2).exp()

    assert not apply_rules(export(Calls(step, torch.zeros(2)), torch.ones(2)), [FOLD])[1]


@pytest.mark.parametrize("affine", [False, True])
def test_instance_norm_holds_far_from_zero(affine):
    x = torch.randn(2, 3, 9, 7) + 100
    weight, bias = torch.randn(2, 3) if affine else (None, None)
    expected = F.instance_norm(x, weight=weight, bias=bias)
    torch.testing.assert_close(norms.by_means(x, weight, bias, 1e-5), expected, atol=1e-4, rtol=0)


def test_instance_norm_becomes_means_and_products():
    model = nn.InstanceNorm2d(3, affine=True)
    operators, _ = rewritten(model, torch.randn(2, 3, 5, 4), norms.INSTANCE_NORM)
    assert set(operators) == {"mean", "sub", "mul", "add", "abs", "rsqrt", "view"}


@pytest.mark.parametrize(
    ("model", "x", "reason"),
    [
        (nn.InstanceNorm2d(3), torch.randn(1, 3, 4, 4).half(), "overflow"),
        (nn.InstanceNorm1d(3), torch.randn(1, 3, 4), "rank 3"),
    ],
)
def test_instance_norm_is_refused_with_a_reason(model, x, reason):
    operators, (finding,) = rewritten(model, x, norms.INSTANCE_NORM)
    assert operators == ["instance_norm"]
    assert reason in finding.reason
