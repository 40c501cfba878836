"""Each form against eager, over seeded shapes. They are plain torch, so nothing is exported."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from core_dimorder.movement import slices, volumes
from core_dimorder.rewrites.norms import by_means
from core_dimorder.xnnpack.rules import (
    attention,
    borders,
    convolutions,
    means,
    moves,
    reductions,
    softmax,
    upsampling,
)


@pytest.fixture(params=range(12))
def rng(request):
    torch.manual_seed(request.param)
    return random.Random(request.param)


def tensor(rng, rank=4, least=1, most=7):
    return torch.randn([rng.randint(least, most) for _ in range(rank)])


def pair(rng, least, most):
    return rng.randint(least, most), rng.randint(least, most)


def close(actual, expected):
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_roll_is_exact(rng):
    x = tensor(rng, 3)
    axes = [rng.randint(-3, 2) for _ in range(rng.randint(0, 3))]
    shifts = [rng.randint(-9, 9) for _ in axes or [None]]
    assert torch.equal(slices.roll(x, shifts, axes), x.roll(shifts, axes))


def test_a_flip_is_exact(rng):
    x = tensor(rng, 3, most=60)
    axes = rng.sample(range(3), rng.randint(1, 3))
    assert torch.equal(moves.reverse(x, axes), x.flip(axes))


def test_upsampling_by_copies_is_exact(rng):
    x, factors = tensor(rng, most=3), pair(rng, 1, 4)
    expected = F.interpolate(x, scale_factor=factors)
    assert torch.equal(upsampling.by_copies(x, factors, rng.random() < 0.5), expected)


def test_a_depthwise_kernel_splits_into_small_ones(rng):
    weight, bias = torch.randn(3, 1, *pair(rng, 1, 13)), torch.randn(3)
    x, geometry = torch.randn(2, 3, 27, 30), (pair(rng, 1, 3), pair(rng, 0, 6), pair(rng, 1, 2))
    kernels = convolutions.split_kernel(weight)
    assert max(kernel[0].numel() for kernel, _, _ in kernels) <= convolutions.MAX_TAPS
    expected = F.conv2d(x, weight, bias, *geometry, groups=3)
    close(convolutions.depthwise_sum(x, kernels, bias, *geometry), expected)


def test_a_softmax_holds_on_large_and_infinite_logits(rng):
    x, axis = 100 * tensor(rng, least=2, most=11)[: rng.randint(1, 2)], rng.randint(1, 3)
    x[0, 0, 0, 0] = -torch.inf
    close(softmax.by_halves(x, axis), x.softmax(axis))
    close(softmax.by_permutes(x, axis, from_nhwc=True), x.softmax(axis))


def test_attention_needs_no_guard(rng):
    batch = tensor(rng, rng.randint(1, 3), most=3).shape
    query, key, value = (torch.randn(*batch, *sizes) for sizes in [(3, 4), (5, 4), (5, 2)])
    bias = rng.choice([None, torch.randn(3, 5)])
    expected = F.scaled_dot_product_attention(query, key, value, bias, scale=0.3)
    close(attention.attend(query, key, value, bias, 0.3), expected)


def test_a_layer_norm_over_channels_needs_no_permute(rng):
    x = tensor(rng, least=2) + 10
    channels = x.shape[1]
    weight, bias = torch.randn(2, channels)
    expected = F.layer_norm(x.movedim(1, 3), [channels], weight, bias, 0.1).movedim(3, 1)
    averages = torch.full((1, channels, 1, 1), 1 / channels)
    close(means.by_layers(x, weight, bias, 0.1, averages), expected)


def test_a_layer_norm_and_a_group_norm_hold_far_from_zero(rng):
    x, groups = torch.randn(2, 6, *pair(rng, 2, 40)) + 10, rng.choice([1, 2, 3, 6])
    weight, bias = torch.randn(2, 6)
    mean = partial(means.group_mean, groups=groups)
    close(by_means(x, weight, bias, 0.1, mean), F.group_norm(x, groups, weight, bias, 0.1))
    x, averages = x.movedim(1, 3), torch.full((1, 6), 1 / 6)
    actual = means.by_layers(x, weight, bias, 0.1, averages)
    close(actual, F.layer_norm(x, [6], weight, bias, 0.1))


def test_a_length_is_a_linear_layer_over_any_axes(rng):
    x, keepdim = tensor(rng), rng.random() < 0.5
    axes = sorted(rng.sample(range(4), rng.randint(1, 3)))
    ones = torch.ones(1, torch.Size(x.shape[axis] for axis in axes).numel())
    actual = reductions.reduce(x, ones, axes, "linalg_vector_norm", keepdim)
    close(actual, torch.linalg.vector_norm(x, 2, axes, keepdim))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_pad_by_its_borders_is_exact(rng, mode):
    x, columns, rows = tensor(rng, least=5), pair(rng, 0, 4), pair(rng, 0, 4)
    actual = borders.by_borders(x, [(2, *rows), (3, *columns)], mode)
    assert torch.equal(actual, F.pad(x, (*columns, *rows), mode))


def test_a_resize_by_whole_factors_is_a_convolution_for_each_new_row(rng):
    x, factors = tensor(rng), pair(rng, 1, 8)
    actual = upsampling.by_tents(x, upsampling.tent_kernels(factors))
    close(actual, F.interpolate(x, scale_factor=factors, mode="bilinear"))


def test_a_3d_convolution_is_a_2d_one_of_stacked_frames(rng):
    stride, padding, dilation, window = ([rng.randint(1, n) for _ in "thw"] for n in (3, 3, 2, 3))
    padding, groups = [each - 1 for each in padding], rng.choice([1, 2, 4])
    x, weight = torch.randn(2, 4, rng.randint(5, 9), 5, 6), torch.randn(8, 4 // groups, *window)
    settings = torch.randn(8), stride, padding, dilation, groups
    actual = volumes.conv3d_in_2d(x, volumes.stacked_kernel(weight), *settings)
    close(actual, F.conv3d(x, weight, *settings))
