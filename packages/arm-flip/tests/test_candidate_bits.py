"""Every candidate of every match gives eager's bits, whether or not Vela would choose it."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from arm_lowering import U55
from arm_twins import Twin, assert_computes, costs_for
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from arm_flip.candidates import plans
from arm_flip.candidates.conv3d import without_conv3d
from arm_flip.candidates.rearrangements import Rearrangement, routes
from arm_flip.cost import search
from arm_flip.rules import instance_norm
from arm_flip.tosa.ir import Network, in_order, substitute

LAYOUTS = functools.partial(search.layout_matches, operators=search.ANY_LAYOUT)
MODES = st.sampled_from(["reflect", "replicate", "circular", "constant"])


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def costs():
    torch.manual_seed(0)
    with costs_for(U55) as costs:
        yield costs


def check_every_candidate(twins, costs):
    """Try each candidate at each stage, and go on from the last one. Return the reasons."""
    results, reasons = [twin.value for twin in twins], set()
    assert_computes(results, twins, costs.target)
    for stage in search.ETHOS_U_STAGES:
        network = Network(results)
        for match in stage(network, costs.planner):
            for candidate in match.candidates():
                results = substitute(network.results, candidate.replacements)
                assert_computes(results, twins, costs.target)
                reasons.add(candidate.reason)
    return " ".join(reasons)


def check_one_stage(stage, twins, costs):
    network, reasons = Network([twin.value for twin in twins]), []
    for match in stage(network, costs.planner):
        for candidate in match.candidates():
            assert_computes(
                substitute(network.results, candidate.replacements), twins, costs.target
            )
            reasons.append(candidate.reason)
    return " ".join(reasons)


@st.composite
def permutes(draw, sizes=(1, 2, 3, 4, 6, 8), rank=5):
    shape = draw(st.lists(st.sampled_from(sizes), min_size=2, max_size=rank))
    return shape, draw(st.permutations(range(len(shape))))


@examples(100)
@given(permutes(), st.data())
def test_a_chain_of_permutes_and_reshapes_is_one_transposition(first, data):
    shape = data.draw(st.permutations(first[0]))
    dims = data.draw(st.permutations(range(len(shape))))
    x = torch.arange(math.prod(shape))
    expected = x.reshape(first[0]).permute(first[1]).reshape(shape).permute(dims).flatten()
    both = Rearrangement.of(*first).then(Rearrangement.of(shape, dims))
    assume(both)
    assert torch.equal(both(x).flatten(), expected)
    assert torch.equal(both.inverse(expected).flatten(), x)


@examples(40)
@given(permutes())
def test_each_route_leads_to_its_goal(permute):
    goal = Rearrangement.of(*permute)
    assume(goal.moves)
    x = torch.arange(goal.size)
    for route in routes(goal):
        moved = x
        for step in route:
            moved = step(moved)
        assert torch.equal(moved.flatten(), x.reshape(permute[0]).permute(permute[1]).flatten())


@examples(40)
@given(permute=permutes(rank=4))
def test_each_way_runs_its_step(permute, costs):
    step, x = Rearrangement.of(*permute), Twin.input(*permute[0])
    assume(step.moves)
    expected = x.permute(*permute[1])
    for way, _ in plans.ways(step, torch.int8, 1):
        assert_computes([way(x.value, step).reshape(expected.shape)], [expected], costs.target)


@examples(25)
@given(
    size=st.tuples(st.integers(1, 2), st.integers(7, 12), st.integers(7, 12)),
    widths=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=2, max_size=2),
    mode=MODES,
    kernel=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    geometry=st.tuples(st.integers(1, 3), st.integers(0, 1), st.integers(1, 2)),
    depthwise=st.booleans(),
)
def test_a_pad_before_a_convolution_keeps_its_bits_in_each_layout(
    size, widths, mode, kernel, geometry, depthwise, costs
):
    batch, height, width = size
    x = Twin.input(batch, height, width, 3).permute(0, 3, 1, 2).pad(widths, mode)
    y = x.conv(6, kernel, *geometry, depthwise=depthwise).permute(0, 2, 3, 1).clamp()
    network = Network([y.value])
    for match in LAYOUTS(network, costs.planner):
        for candidate in match.candidates():
            results = substitute(network.results, candidate.replacements)
            assert_computes(results, [y], costs.target)


@examples(16)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=3), MODES)
def test_a_pad_of_any_rank_runs_with_channels_last(costs, widths, mode):
    spatial = range(1, len(widths) + 1)
    x = Twin.input(1, *(3 + axis for axis in spatial), 3).permute(0, len(widths) + 1, *spatial)
    y = x.clamp().pad(widths, mode).permute(0, *(axis + 1 for axis in spatial), 1)
    assert "in the order" in check_one_stage(LAYOUTS, [y], costs)


def test_the_bulk_of_a_pad_is_copied_by_a_convolution(costs):
    x = Twin.input(1, 24, 24, 8).permute(0, 3, 1, 2).pad([(2, 1), (1, 2)], "reflect")
    reasons = check_every_candidate([x.conv(8, (3, 3)).permute(0, 2, 3, 1)], costs)
    assert "copies through" in reasons


@examples(5)
@given(
    size=st.tuples(*[st.integers(1, 2)] * 2, st.integers(2, 3), st.integers(2, 3)),
    r=st.integers(2, 3),
    stride=st.integers(1, 2),
    activation=st.booleans(),
)
def test_a_pixel_shuffle_is_written_and_an_unshuffle_read_in_place(
    size, r, stride, activation, costs
):
    batch, channels, height, width = size
    x = Twin.input(batch, 2 * height + 1, 2 * width + 1, 2).permute(0, 3, 1, 2)
    y = x.conv((channels + 1) * r * r, (3, 3), padding=1).pixel_shuffle(r).permute(0, 2, 3, 1)
    y = y.clamp() if activation else y
    assert "written in place" in check_one_stage(search.transpose_matches, [y], costs)
    x = Twin.input(batch, r * (2 * height + 1), r * (2 * width + 1), channels).permute(0, 3, 1, 2)
    y = x.pixel_unshuffle(r).conv(3, (3, 3), stride, padding=1).permute(0, 2, 3, 1)
    assert "read in place" in check_one_stage(search.transpose_matches, [y], costs)


@examples(4)
@given(windows=st.integers(1, 2), heads=st.integers(1, 3), width=st.sampled_from([4, 6]))
def test_windows_and_heads_keep_their_bits(windows, heads, width, costs):
    x = Twin.input(1, windows, 3, 2, 3, 5).permute(0, 1, 3, 2, 4, 5).reshape(-1, 9, 5)
    qkv = x.linear(3 * heads * width).reshape(-1, 9, 3, heads, width).permute(2, 0, 3, 1, 4)
    parts = [qkv.narrow(0, index, 1).reshape(-1, 9, width) for index in range(3)]
    parts[1] = parts[1].permute(0, 2, 1)
    assert "runs with its axes in the order" in check_every_candidate(parts, costs)


@examples(15)
@given(permute=permutes(sizes=(1, 2, 3, 5), rank=4), data=st.data())
def test_flips_run_in_any_layout(permute, data, costs):
    axes = st.lists(st.integers(0, len(permute[0]) - 1), min_size=1, unique=True)
    x = Twin.input(*permute[0]).permute(*permute[1]).flip(*data.draw(axes)).flip(*data.draw(axes))
    assert check_one_stage(LAYOUTS, [x, x.clamp().narrow(0, 0, 1)], costs)


@examples(30)
@given(
    size=st.tuples(st.integers(1, 2), st.integers(1, 3), *[st.integers(5, 7)] * 3),
    kernel=st.sampled_from([(3, 3, 3), (3, 1, 1), (1, 3, 2), (2, 1, 3)]),
    strides=st.tuples(st.integers(1, 4), *[st.integers(1, 2)] * 2),
    padding=st.tuples(st.integers(0, 3), *[st.integers(0, 1)] * 2),
    dilation=st.integers(1, 2),
)
def test_a_3d_convolution_is_2d_ones(size, kernel, strides, padding, dilation, costs):
    y = Twin.input(*size).conv(4, kernel, strides, padding, dilation)
    results = without_conv3d([y.value])
    assert "CONV3D" not in {value.op for value in in_order(results)}
    assert_computes(results, [y], costs.target)


def test_a_long_clip_keeps_to_the_limit_on_a_concats_operands(costs):
    y = Twin.input(2, 2, 42, 4, 4).conv(2, (3, 3, 3))
    results = without_conv3d([y.value])
    assert max(len(value.operands) for value in in_order(results)) == 80
    assert_computes(results, [y], costs.target)


def test_a_clip_of_any_length_takes_a_bounded_number_of_operators():
    y = Twin.input(1, 1, 400, 3, 3).conv(1, (3, 3, 3))
    assert without_conv3d([y.value]) == [y.value]


@examples(20)
@given(
    size=st.tuples(st.integers(1, 2), st.sampled_from([6, 9, 12]), st.sampled_from([7, 8, 16])),
    corner=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 2)),
)
def test_only_the_bytes_that_are_read_are_converted(size, corner, stride, costs):
    frame = Twin.input(*size, 3)
    rescale = frame.value.then("RESCALE", frame.shape, torch.int8, [1.0], 0, -128)
    signed = (frame.eager.view(torch.uint8).int() - 128).to(torch.int8)
    x = Twin(rescale.but(kwargs={"input_unsigned": True}), signed)
    for axis, start in enumerate(corner, 1):
        x = x.narrow(axis, start, size[axis] - start)
    y = x.permute(0, 3, 1, 2).conv(3, (1, 1), stride).permute(0, 2, 3, 1)
    reasons = check_one_stage(search.crop_matches, [y], costs)
    assert ("only the rows" in reasons) == (stride[0] > 1 and size[1] % stride[0] == 0)
    assert "crops the bytes" in reasons or not any(corner)
    assert ("at a time" in check_one_stage(search.packing_matches, [y], costs)) == (
        stride == (1, 1)
    )


@examples(100)
@given(
    size=st.tuples(st.integers(1, 2), st.integers(1, 4), st.integers(3, 20), st.integers(3, 20)),
    spread=st.sampled_from([0, 4, 12, 40, 200]),
    eps=st.sampled_from([1e-4, 0.1, 1000]),
)
def test_instance_norm_in_16_bits_is_within_one_level_of_the_result(size, spread, eps):
    torch.manual_seed(sum(size))
    q = torch.randn(size) * spread + 60 * torch.randn(*size[:2], 1, 1).clamp(-1, 1)
    q = q.round().clamp(-128, 127).to(torch.int8)
    weight, bias = torch.randn(2, size[1])
    expected = F.instance_norm(q.double(), None, None, weight.double(), bias.double(), eps=eps)
    (weight, largest_weight), (bias, largest_bias) = map(instance_norm.narrowed, (weight, bias))
    bounds = largest_weight, largest_bias, float(expected.abs().max())
    actual = instance_norm.in_levels(q, weight, bias, eps, bounds)
    # Where the input spans few levels, rounding it has already cost far more than this.
    share = 1 / 127 if spread != 4 else 0.05
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=share * bounds[2])
