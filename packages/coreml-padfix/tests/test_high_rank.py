"""Pads above rank 5."""

import random

import torch
import torch.nn.functional as F
from coreml_lowering import assert_delegated, export, lower, lower_on_stock, stock_fails
from torch.fx.experimental.proxy_tensor import make_fx

from coreml_padfix.rules.high_rank import on_merged_axes


def upsample_with_zeros(x):
    batch, channels, height, width = x.shape
    spread = F.pad(x.view(batch, channels, height, 1, width, 1), (0, 2, 0, 0, 0, 1))
    return spread.view(batch, channels, 2 * height, 3 * width)


def test_merged_axes_equal_the_pad_at_any_rank():
    rng = random.Random(0)
    for _ in range(200):
        x = torch.randn([rng.randint(2, 3) for _ in range(rng.randint(6, 7))])
        amounts = [n for _ in x.shape for n in rng.choice([(0, 0), (0, 0), (1, 2), (-1, 1)])]
        assert torch.equal(on_merged_axes(x, amounts, "constant", 2), F.pad(x, amounts, value=2))


def test_no_step_pads_above_rank_5():
    graph = make_fx(lambda x: on_merged_axes(x, (1, 1) * 7, "constant"))(torch.rand([2] * 7)).graph
    pads = graph.find_nodes(op="call_function", target=torch.ops.aten.constant_pad_nd.default)
    assert [pad.meta["val"].dim() for pad in pads] == [5, 4]


def test_upsampling_with_zeros_is_one_pad_in_the_delegate():
    x = torch.randn(2, 3, 4, 5)
    # Stock leaves the pad on the CPU, and before ExecuTorch 1.6 fails on it.
    assert stock_fails(upsample_with_zeros, x) or (
        lower_on_stock(export(upsample_with_zeros, x)).on_cpu
    )
    assert assert_delegated(upsample_with_zeros, x).mil_operators == ["reshape", "pad", "reshape"]


def test_the_merged_axes_may_be_dynamic():
    samples = torch.randn(2, 3, 4, 5), torch.randn(3, 3, 7, 5)
    assert_delegated(upsample_with_zeros, *samples, dynamic={0: (2, 9), 2: (2, 9)})


def test_other_spellings_and_a_permute_stay_in_the_delegate():
    def model(x):
        padded = F.pad(x.unflatten(3, (2, 3))[:, :, :, None], (1, -1, 0, 0, 0, 1))
        return padded.permute(0, 1, 4, 3, 2, 5).flatten(2)

    assert_delegated(model, torch.randint(2**30, (1, 2, 4, 6)))


def test_a_pad_joins_the_delegate_on_one_side_of_it():
    def model(x):
        return F.pad(x.relu().view(1, 2, 2, 2, 2, 2), (1, 1)).sin()

    x = torch.randn(2, 16)
    lowered = lower(export(model, x))
    assert lowered.on_cpu == ["aten.view_copy.default", "aten.sin.default"]
    lowered.assert_matches(model, x)


def test_a_write_still_reaches_the_source_of_a_deep_view():
    def model(x):
        y = x + 1
        y.view(2, 1, 1, 2, 1, 2).view(4, 2).mul_(2)
        return y

    assert_delegated(model, torch.randn(2, 4))
