"""A buffer that the model writes is a state of Core ML's only where that is right."""

import copy

import coremltools as ct
import pytest
import torch
from coreml_lowering import FP32, IOS18, export, lower, lower_on_stock
from torch import nn


class Stream(nn.Module):
    """A causal convolution that keeps the end of each chunk for the next."""

    def __init__(self, history):
        super().__init__()
        self.history, self.conv = nn.Buffer(history), nn.Conv1d(2, 2, 3)

    def forward(self, x):
        both = torch.cat([self.history, x], 2)
        self.history.copy_(both[..., -2:])
        return self.conv(both)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = nn.Buffer(torch.zeros(1, dtype=torch.int32))

    def forward(self, x):
        return self.count.add_(x) * 1


def assert_follows_eager(lowered, model, chunks):
    eager = copy.deepcopy(model)
    for chunk in chunks:
        lowered.assert_matches(eager, chunk)


def chunks():
    return torch.randn(3, 1, 2, 5).unbind()


def test_a_buffer_of_zeros_is_a_state_from_ios_18():
    model = Stream(torch.zeros(1, 2, 2))
    lowered = lower(export(model, chunks()[0]), **IOS18)
    assert ("read_state" in lowered.mil_operators, lowered.findings) == (True, [])
    assert_follows_eager(lowered, model, chunks())


@pytest.mark.parametrize(
    ("start", "options", "reason"),
    [
        (0, {}, "only from iOS 18"),
        (0, {"minimum_deployment_target": ct.target.iOS17}, "only from iOS 18"),
        (1, IOS18, "start at zero"),
        (0, IOS18 | FP32, "would round this torch.float32"),
    ],
)
def test_another_buffer_stays_with_executorch_and_its_operators_in_the_delegate(
    start, options, reason
):
    model = Stream(torch.full((1, 2, 2), float(start)))
    lowered = lower(export(model, chunks()[0]), **options)
    (notice,) = lowered.findings
    assert (notice.kind, reason in notice.reason) == ("notice", True)
    assert (lowered.delegates, lowered.on_cpu) == (1, [])
    assert "read_state" not in lowered.mil_operators
    assert_follows_eager(lowered, model, chunks())


def test_stock_fails_before_ios_18_and_loses_an_initial_value():
    model = Stream(torch.ones(1, 2, 2))
    with pytest.raises(ValueError, match=r"(?i)state"):
        lower_on_stock(export(model, chunks()[0]))
    with pytest.raises(AssertionError, match="not close"):
        assert_follows_eager(lower_on_stock(export(model, chunks()[0]), **IOS18), model, chunks())


def test_a_count_is_not_rounded():
    step = torch.tensor([2049], dtype=torch.int32)
    assert_follows_eager(lower(export(Counter(), step), **IOS18), Counter(), [step, step])
