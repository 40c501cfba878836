"""Constant permutations of channels fold into weights, and the numbers stay those of eager."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from dimorder_harness import Calls
from torch import nn

from core_dimorder import Rule, apply_rules
from core_dimorder.graph import operator_of
from core_dimorder.reorder.shuffle_folding import FOLD_PERMUTATION, PERMUTING, find_folding

ORDER = [5, 2, 7, 0, 3, 6, 1, 4]
SPELLED = {"transpose", "permute", "index", "index_select", "flip", "channel_shuffle", "stack"}


class Layers(nn.Module):
    """Layers of 8 channels, and `half`s of 4."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.halves = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(4))
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.doubling = nn.Conv2d(8, 16, 3, stride=2, groups=8)
        self.grouped = nn.Conv2d(8, 8, 1, groups=2)
        self.wide, self.fc, self.head = nn.Conv2d(16, 8, 1), nn.Linear(8, 8), nn.Linear(8 * 12, 3)
        self.norm, self.group_norm = nn.BatchNorm2d(8), nn.GroupNorm(2, 8)
        self.layer_norm, self.prelu = nn.LayerNorm(8), nn.PReLU(8)
        for tensor in self.state_dict().values():
            if tensor.dim() == 1:
                tensor.uniform_(0.5, 1.5)


def shuffle(x, groups=2):
    n, c, h, w = x.shape
    return x.view(n, groups, c // groups, h, w).transpose(1, 2).contiguous().view(n, -1, h, w)


def hand_channels_on(node, context):
    folding = find_folding(node, context, hand_on=True)
    return folding and folding.rewrite()


HANDING_ON = Rule("hand-on", PERMUTING, hand_channels_on)


def fold(function, batch=1, seed=0, *, dynamic_shapes=None, as_module=False, hand_on=False):
    """Apply the rule, check the numbers and the caller's model, and count the operators left."""
    torch.manual_seed(seed)
    model, x = Calls(function, Layers()).eval(), torch.randn(batch, 8, 3, 4)
    program = torch.export.export(model, (x,), dynamic_shapes=dynamic_shapes)
    expected, rules = model(x.clone()), [HANDING_ON if hand_on else FOLD_PERMUTATION]
    result, findings = apply_rules(program.module() if as_module else program, rules)
    run = result if as_module else result.module()
    torch.testing.assert_close(run(x.clone()), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(program.module()(x.clone()), expected)
    if dynamic_shapes:
        larger = torch.randn(batch + 1, 8, 5, 4)
        torch.testing.assert_close(run(larger), model(larger), atol=1e-4, rtol=1e-4)
    assert apply_rules(result, rules)[1] == []
    operators = filter(None, map(operator_of, result.graph.nodes))
    return Counter(operator.overloadpacket.__name__ for operator in operators), findings


SPELLINGS = {
    "transpose": shuffle,
    "permute": lambda x: x.reshape(-1, 4, 2, 12).permute(0, 2, 1, 3).reshape(x.shape),
    "three factors": lambda x: x.unflatten(1, (2, 2, 2)).transpose(1, 2).flatten(1, 3),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 4),
    "index": lambda x: x[:, ORDER],
    "index_select": lambda x: x.index_select(-3, torch.tensor(ORDER)),
    "stack": lambda x: torch.stack(x.chunk(2, 1), 2).flatten(1, 2),
    "strided slices": lambda x: torch.cat([x[:, 0::2], x[:, 1::2]], 1),
    "single channels": lambda x: torch.stack([x[:, index] for index in ORDER], 1),
    "swapped halves": lambda x: torch.cat(x.split([3, 5], 1)[::-1], 1),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(3, 1),
}


@pytest.mark.parametrize("permute", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_folds_into_the_layer_after_it_or_before_it(permute):
    left, findings = fold(lambda m, x: (m.a(permute(x)), permute(m.b(x).relu_())), batch=2)
    assert left == {"conv2d": 2, "relu_": 1}
    assert [finding.reason for finding in findings] == 2 * [
        "removed: its permutation of channels is folded into the constants of its neighbours"
    ]


FOLDS = {
    "depthwise and norms": lambda m, x: m.b(m.prelu(m.norm(m.depthwise(x[:, ORDER])))),
    "depth multiplier": lambda m, x: m.wide(m.doubling(shuffle(x))),
    "residual": lambda m, x: m.b((y := shuffle(x)) + m.a(y)),
    "pooled": lambda m, x: m.fc(F.max_pool2d(shuffle(x), 2).mean((2, 3))),
    "flattened": lambda m, x: m.head(shuffle(x).flatten(1)),
    "within groups": lambda m, x: m.grouped(x[:, [2, 0, 3, 1, 6, 4, 7, 5]]),
    "out of groups": lambda m, x: m.grouped(x)[:, [2, 0, 3, 1, 7, 6, 5, 4]],
    "whole groups": lambda m, x: m.b(m.group_norm(x[:, [7, 4, 5, 6, 0, 2, 1, 3]])),
    "activation, then chunk": lambda m, x: m.halves[0](shuffle(x).tanh().chunk(2, 1)[1]),
    "activation, then concat": lambda m, x: m.wide(torch.cat([shuffle(x).tanh(), x], 1)),
    "between grouped layers": lambda m, x: m.grouped(m.depthwise(shuffle(x))),
    "undone": lambda m, x: shuffle(shuffle(x), 4) + 1,
    "shared weight": lambda m, x: m.a(x) + m.a(shuffle(x)),
}


@pytest.mark.parametrize("function", FOLDS.values(), ids=FOLDS)
def test_a_permutation_folds_through_what_lies_between(function):
    left, findings = fold(function)
    assert findings
    assert not SPELLED & set(left)


def test_the_channels_can_be_the_last_axis():
    left, _ = fold(lambda m, x: m.fc(m.layer_norm(x.permute(0, 2, 3, 1)[..., ORDER])))
    assert set(left) - {"clone"} == {"permute", "layer_norm", "linear"}


def stage(m, x):
    for layer in m.halves:
        passing, read = x.chunk(2, 1)
        x = shuffle(torch.cat([passing, layer(read).relu_()], 1))
    return m.b(x)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic sizes"])
def test_a_shufflenet_stage_is_left_with_one_concat_for_each_reader(dynamic):
    sizes = (({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},),) if dynamic else None
    left, findings = fold(stage, batch=2, dynamic_shapes=sizes)
    assert len(findings) == 1
    assert set(left) - {"sym_size"} == {"chunk", "conv2d", "relu_", "slice", "cat"}
    assert left["cat"] == 4


def test_channels_that_pass_by_can_be_copied_to_free_their_sources():
    left, _ = fold(stage, hand_on=True)
    assert (left["transpose"], left["cat"]) == (0, 4 + 3)


def test_sources_are_reordered_where_readers_take_every_other_channel():
    def forward(m, x):
        pairs = torch.cat([m.a(x), m.b(x)], 1).reshape(8, 2, 12).permute(1, 0, 2)
        even, odd = pairs.reshape(2, 1, 8, 3, 4)
        return m.depthwise(even), m.depthwise(odd)

    left, _ = fold(forward)
    assert (left["permute"], left["slice"], left["cat"]) == (0, 4, 2)


def source_is_overwritten(m, x):
    y = m.a(x)
    z = y[:, ORDER]
    y.mul_(2)
    return m.b(z), y


def result_is_overwritten(m, x):
    y = x[:, ORDER]
    y[:, :2] += 1
    return m.b(y)


STAYS = {
    "from input to output": lambda m, x: shuffle(x).relu(),
    "also an output": lambda m, x: (y := shuffle(x), m.a(y)),
    "added to its source": lambda m, x: m.b(shuffle(y := m.a(x)) + y),
    "into a scan": lambda m, x: m.b(shuffle(x).cumsum(1)),
    "rows before a window": lambda m, x: m.a(m.a(x)[:, :, [1, 2, 0]]),
    "rows before a pool": lambda m, x: F.max_pool2d(x[:, :, [1, 0, 2]], 3, 1, 1)[:, :, :1].sum(),
    "index of each run": lambda m, x: m.a(x[:, x[0, :, 0, 0].argsort()]),
    "no permutation": lambda m, x: m.a(x[:, [0, 0, 1, 2, 3, 4, 5, 6]]),
    "plain concat": lambda m, x: m.wide(torch.cat([m.a(x), x], 1)),
    "heads": lambda m, x: m.fc(x.flatten(2).transpose(1, 2)),
    "source is overwritten": source_is_overwritten,
    "result is overwritten": result_is_overwritten,
}


@pytest.mark.parametrize("function", STAYS.values(), ids=STAYS)
def test_what_cannot_fold_is_left_alone(function):
    assert fold(function)[1] == []


def random_function(seed):
    rng = random.Random(seed)
    steps = [
        *(lambda m, x, y, f=f: f(x) for f in rng.choices(list(SPELLINGS.values()), k=7)),
        *(lambda m, x, y, name=name: getattr(m, name)(x) for name in ("a", "b", "b", "grouped")),
        *(lambda m, x, y, name=name: getattr(m, name)(x) for name in ("depthwise", "group_norm")),
        lambda m, x, y: m.norm(x).relu_(),
        lambda m, x, y: x + y,
        lambda m, x, y: x.clone().add_(y),
        lambda m, x, y: torch.cat([x[:, :4], m.halves[0](y[:, 4:])], 1),
        lambda m, x, y: m.wide(torch.cat([x, y], 1)),
        lambda m, x, y: x[..., [2, 0, 3, 1]],
        lambda m, x, y: x * y.mean(1, keepdim=True),
    ]
    chosen = [(rng.choice(steps), rng.randrange(n)) for n in range(1, rng.randint(4, 9))]
    end = rng.choice([lambda m, x: x, lambda m, x: m.b(x), lambda m, x: m.head(x.flatten(1))])

    def forward(m, x):
        values = [x]
        for step, other in chosen:
            values.append(step(m, values[-1], values[other]).contiguous())
        return end(m, values[-1])

    return forward


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.sweep)], ids=["few", "many"]
)
def test_random_graphs_match_eager(seeds):
    results = [
        fold(random_function(s), 1 + s % 2, s, as_module=s % 3 == 0, hand_on=s % 5 < 2)
        for s in seeds
    ]
    assert sum(bool(findings) for _, findings in results) > len(seeds) / 3, "too few were folded"
