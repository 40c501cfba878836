"""What Vela chooses, and the limits that the choice keeps, on graphs that need no lowering."""

import math
import random

import pytest
import torch
from arm_lowering import INT, U55, U65, U85
from arm_twins import Twin, assert_computes, costs_for

from arm_flip.cost.model import in_tosa
from arm_flip.cost.search import choose
from arm_flip.cost.vela import FAILS
from arm_flip.tosa.ir import in_order


def chosen(twins, target, **limits):
    with costs_for(target, **limits) as costs:
        outcome = choose([twin.value for twin in twins], costs)
        stock, cost = (costs.measure(r) for r in ([twin.value for twin in twins], outcome.results))
    assert_computes(outcome.results, twins, costs.target)
    return outcome, stock, cost


@pytest.fixture(scope="module")
def hungry():
    """A network that needs more memory than stock's on U55 at its fastest, and what both cost."""
    twins = [random_network(9)]
    _, stock, fastest = chosen(twins, U55, max_sram_growth=math.inf)
    assert fastest.sram > stock.sram
    return twins, stock, fastest


def test_sram_rises_by_no_more_than_is_allowed(hungry):
    twins, stock, fastest = hungry
    outcome, _, cost = chosen(twins, U55, max_sram_growth=0)
    assert cost.sram <= stock.sram
    assert fastest.cycles < cost.cycles < stock.cycles
    assert outcome.forgone.cost == fastest


def test_the_scratch_limit_holds_whatever_sram_is_allowed(hungry):
    twins, stock, fastest = hungry
    _, _, cost = chosen(twins, U55, max_sram_growth=math.inf, max_scratch=stock.scratch)
    assert cost.scratch <= stock.scratch < fastest.scratch


def test_a_graph_that_crashes_vela_gets_a_candidate_that_does_not():
    qkv = Twin.input(4, 49, 48).linear(144).reshape(4, 49, 3, 2, 24).permute(2, 0, 3, 1, 4)
    q, v = (qkv.narrow(0, index, 1).reshape(4, 2, 49, 24) for index in (0, 2))
    _, stock, cost = chosen([q.clamp(), v.reshape(8, 49, 24).clamp()], U55)
    assert cost != FAILS
    if stock != FAILS:
        pytest.skip("Vela has since caught up")


def test_a_network_that_moves_nothing_is_left_alone_and_vela_is_not_started(monkeypatch):
    monkeypatch.setattr("sys.executable", "")
    y = Twin.input(1, 8, 8, 4).permute(0, 3, 1, 2).conv(4, (3, 3)).permute(0, 2, 3, 1).clamp()
    with costs_for(U55) as costs:
        assert choose([y.value], costs).results == [y.value]


def test_without_vela_a_candidate_is_taken_only_if_it_moves_less():
    x = Twin.input(1, 3, 8, 8).conv(8, (3, 3)).pad([(1, 1), (1, 1)], "reflect").conv(8, (3, 3))
    y = x.pixel_shuffle(2)
    outcome, stock, cost = chosen([y], INT)
    before, after = (
        [value.op for value in in_order(in_tosa(results, costs_for(INT).target))]
        for results in ([y.value], outcome.results)
    )
    assert cost.cycles < stock.cycles
    assert (before.count("TRANSPOSE"), after.count("TRANSPOSE")) == (5, 2)
    assert all(after.count(op) == before.count(op) for op in ("CONV2D", "SLICE", "CONCAT"))


def random_network(seed):
    """Convolutions with one kind of movement between each two."""
    torch.manual_seed(seed)
    draw = random.Random(seed).choice
    x = Twin.input(draw([1, 1, 1, 2]), draw([1, 3, 8]), draw([12, 24, 48]), draw([12, 36, 60]))
    for _ in range(draw([1, 2, 3])):
        x = x.conv(draw([4, 12, 16, 36]), (3, 3), padding=1)
        batch, channels, height, width = x.shape
        kind, r = draw(["pad", "shuffle", "unshuffle", "windows", "flip"]), draw([2, 3])
        divides = height % r == width % r == 0
        if kind == "shuffle" and channels % r**2 == 0 and height < 64:
            x = x.pixel_shuffle(r)
        elif kind == "unshuffle" and divides:
            x = x.pixel_unshuffle(r)
        elif kind == "windows" and divides:
            x = x.reshape(batch, channels, r, height // r, r, width // r).permute(0, 2, 4, 3, 5, 1)
            x = x.linear(channels).permute(0, 5, 1, 3, 2, 4).reshape(batch, channels, height, width)
        elif kind == "flip":
            x = x.flip(2)
        else:
            x = x.pad([(r - 1, r - 1)] * 2, draw(["reflect", "replicate", "circular"]))
    return x.conv(draw([3, 16]), (3, 3))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(60))
def test_the_excerpts_agree_with_the_whole_delegate(seed, capfd):
    target = [U55, U85, U65][seed % 3]
    outcome, stock, cost = chosen([random_network(seed)], target)
    promised = sum(choice.saving for choice in outcome.choices)
    error = abs(stock.cycles - cost.cycles - promised) / stock.cycles
    with capfd.disabled():
        print(
            f"\n{target} network {seed}: cycles {cost.cycles / stock.cycles:.3f} of stock's, "
            f"SRAM {cost.sram / stock.sram:.3f}, promise off by {error:.3f}, "
            f"held back by SRAM: {outcome.forgone is not None}"
        )
    assert cost.cycles <= stock.cycles
    assert cost.sram <= 1.1 * stock.sram
    assert stock == FAILS or error <= 0.05
