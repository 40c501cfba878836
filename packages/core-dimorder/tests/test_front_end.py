"""The rules for a frame and for a head, on graphs. Each backend's tests lower their results."""

import functools
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from camera_models import (
    FRONTS,
    MEAN,
    RAW,
    STD,
    Camera,
    Detector,
    bayer,
    camera,
    frame,
    network,
    normal,
    resized,
    unit,
)
from torch import nn
from torch.export import Dim, export

from core_dimorder import Rule, apply_rules
from core_dimorder.camera import Abilities, carry_turn, drop_monotonic, fold_front_end, mixed_ranges
from core_dimorder.graph import DEQUANTIZE, dtype, is_tensor, name_of, shape

ARITHMETIC = {"add", "sub", "mul", "div", "sum", "mean", "matmul", "batch_norm"}
INT8 = {
    "precision": "int8",
    "widen": lambda x, s: DEQUANTIZE(x, s, 0, 0, 255, torch.uint8),
    "spare_bytes": 2**16,
}


def rewritten(model, inputs, rules, *others, dynamic=None):
    """The new module, once it matches eager and a second application has changed nothing."""
    module = export(model, inputs, dynamic_shapes=dynamic).module()
    result, findings = apply_rules(module, rules)
    for sample in (inputs, *others):
        torch.testing.assert_close(
            result(*sample), model(*sample), rtol=1e-4, atol=1e-5, equal_nan=True
        )
    assert apply_rules(result, rules)[1] == []
    result.findings = findings
    return result


def folded(model, inputs, *others, dynamic=None, **abilities):
    given = Abilities(**abilities)
    rules = (
        fold_front_end(given),
        Rule("carry-turn", None, functools.partial(carry_turn, given.takes)),
    )
    return rewritten(model, inputs, rules, *others, dynamic=dynamic)


def names(module):
    return Counter(map(name_of, module.graph.nodes))


def find(module, name):
    return [node for node in module.graph.nodes if name_of(node) == name]


@pytest.mark.parametrize("name", FRONTS)
@pytest.mark.sample(8)
def test_in_floats_at_most_a_mean_is_left(name):
    left = names(folded(*camera(name)))
    assert not ARITHMETIC & set(left) - {"sub"}
    assert left["sub"] <= 1
    assert not {"cat", "stack", "index", "pixel_unshuffle", "upsample_nearest2d"} & set(left)
    assert left["conv2d"] == 3 + (name == "pad after the mean")


@pytest.mark.parametrize("name", FRONTS)
@pytest.mark.sample(8)
def test_in_int8_only_convolutions_compute_and_their_weights_keep_their_size(name):
    result = folded(*camera(name), **INT8)
    assert not (ARITHMETIC | {"to"}) & set(names(result))
    for conv in find(result, "conv2d"):
        assert result.state_dict()[conv.args[1].target].abs().max() > 0.02


@pytest.mark.parametrize("name", RAW)
@pytest.mark.parametrize("abilities", [{}, INT8], ids=["fp32", "int8"])
@pytest.mark.sample(3)
def test_a_raw_frame_is_one_matrix_for_each_plane_and_a_clamp(name, abilities):
    left = names(folded(*camera(name), **abilities))
    assert 1 <= left["linear"] == left["add"] + 1 <= 3
    assert left["clamp"] == 1
    assert left["sub"] <= 1
    assert not {"mul", "div", "stack", "repeat_interleave", "upsample_nearest2d"} & set(left)


@pytest.mark.parametrize(
    "front",
    [
        pytest.param(lambda x: bayer(x.float().clamp(16, 235)), id="before the mix"),
        pytest.param(lambda x: bayer(x) - bayer(x).flip(1) / 2, id="mixed after it"),
        pytest.param(
            lambda x: torch.cat([(y := bayer(x))[:, :2], y[:, 2:].clamp(min=0.2)], 1), id="twice"
        ),
        pytest.param(lambda x: bayer(x[:, 3:-5, 1:-7]).flip(3), id="cropped and mirrored"),
    ],
)
@pytest.mark.sample(2)
def test_other_clamps_on_a_raw_frame_keep_their_meaning(front):
    folded(Camera(front, network()), (frame(1, 48, 64),))


def test_a_frame_too_large_to_probe_in_float64_folds_as_exactly():
    model = Camera(lambda x: normal(unit(x).flip(1))[..., 8:], nn.Conv2d(3, 2, 4, 4))
    assert not ARITHMETIC & set(names(folded(model, (frame(1, 800, 960, 3),))))


def test_one_changed_pixel_keeps_the_steps_before_it():
    def front(x):
        x = unit(x)
        x[..., 17, 29] *= 1.001
        return x

    assert "mul" in names(folded(Camera(front, network()), (frame(),)))


def test_a_pixel_that_ties_with_a_threshold_keeps_its_side():
    x = torch.arange(256, dtype=torch.uint8).view(16, 16)
    folded(Camera(lambda x: ((x[None, None].float() - 100) / 3 + 1) / 7 > 1, nn.Identity()), (x,))


def test_one_part_of_a_split_frame_folds():
    model = Camera(lambda x: x.split([3, 1], 1)[0] / 2, network())
    assert folded(model, (torch.rand(1, 4, 16, 16),)).findings


@pytest.mark.parametrize("front", [lambda x: x, resized], ids=["whole", "resized"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_large_mean_of_floats_is_subtracted_first(front, precision):
    model = Camera(lambda x: front((x - 101325.0) / 5), nn.Conv2d(1, 8, 3))
    folded(model, (torch.randn(1, 1, 20, 24) * 5 + 101325,), precision=precision)


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "front",
    [
        pytest.param(lambda x: x[:, [0, 1, 3]] / 2, id="unread channel"),
        pytest.param(lambda x: x[:, 2:3].expand(-1, 3, -1, -1) / 2, id="repeated channel"),
        pytest.param(lambda x: x[:, 1:].flip(3), id="mirror"),
        pytest.param(lambda x: x[:, 1:, ::2, ::2] / 2, id="stride"),
    ],
)
@pytest.mark.sample(3)
def test_a_hole_in_a_frame_of_floats_reaches_what_it_does_in_eager(front, special):
    x = torch.rand(1, 4, 20, 24)
    x[0, 2, 5, 5] = x[0, 2, 12, 15] = x[0, 2, 16, 20] = special
    folded(Camera(front, nn.Conv2d(3, 1, 3, 4, 1)), (x,), takes=lambda c: c.dilation == (1, 1))


@pytest.mark.parametrize(("padding", "subtractions"), [("valid", 0), ("same", 1), (2, 1)])
def test_a_mean_goes_into_the_bias_only_without_padding(padding, subtractions):
    assert names(folded(*camera("bgr", stride=1, padding=padding)))["sub"] == subtractions


def test_torchvisions_normalize_and_a_batch_norm_fold():
    transforms = pytest.importorskip("torchvision.transforms.v2.functional")
    norm = nn.BatchNorm2d(3, momentum=1)
    norm(unit(frame()))

    def front(x):
        return transforms.normalize(unit(x), MEAN.tolist(), STD.tolist())

    left = names(folded(Camera(front, nn.Sequential(norm, network(padding=0))), (frame(),)))
    assert not ARITHMETIC & set(left)


@pytest.mark.parametrize(("name", "size"), [("crop", (20, 29)), ("stride", (12, 11))])
def test_only_the_bytes_that_are_read_are_widened(name, size):
    (cast,) = find(folded(*camera(name)), "to")
    assert shape(cast) == (1, *size, 3)


@pytest.mark.parametrize(
    ("takes", "kernels"),
    [
        (lambda conv: True, [(3, 3)]),
        (lambda conv: conv.dilation == (1, 1), [(5, 7)]),
        (lambda conv: max(conv.stride) <= 3, [(1, 1), (3, 3)]),
    ],
)
def test_a_stride_takes_the_first_form_that_the_backend_runs(takes, kernels):
    convolutions = find(folded(*camera("stride"), takes=takes, **INT8), "conv2d")
    assert [shape(conv.args[1])[2:] for conv in convolutions[:-2]] == kernels


def test_space_to_depth_becomes_one_larger_kernel():
    first = find(folded(*camera("focus", stride=1)), "conv2d")[0]
    assert (shape(first.args[1]), first.args[3]) == ((8, 3, 6, 6), [2, 2])


def test_grey_keeps_a_convolution_of_its_own_before_a_large_kernel():
    model = Camera(FRONTS["grey by mean"][0], nn.Conv2d(1, 64, 7, 2, 3))
    kernels = [shape(conv.args[1]) for conv in find(folded(model, (frame(),)), "conv2d")]
    assert kernels == [(1, 3, 1, 1), (64, 1, 7, 7)]


def test_a_turn_copies_no_shared_weights():
    net = network()
    model = Camera(lambda x: net(x) + net(x.flip(3)), nn.Identity())
    model.net = net
    assert folded(model, (torch.rand(1, 3, 16, 16),)).findings == []


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, (3, 5), (2, 1), (1, 2)), nn.BatchNorm2d(8)
        self.gate, self.conv = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        x = F.max_pool2d(self.norm(self.stem(x)), 2)
        y = self.conv(x) * self.gate(F.adaptive_avg_pool2d(x, 1)).sigmoid()
        y += x
        return y.relu_().mean((2, 3))


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("axis", [2, 3])
@pytest.mark.sample(2)
def test_a_turn_ends_at_the_small_result(turns, axis):
    def front(x):
        return unit(x).rot90(turns, (2, 3)).flip(axis)

    flips = find(folded(Camera(front, network()), (frame(),)), "flip")
    assert all(shape(flip)[1] == 4 for flip in flips)
    folded(Camera(front, Residual()), (frame(),))


BETWEEN = {
    "activation": torch.tanh,
    "pad of the width": lambda y: F.pad(y, (2, 2)),
    "pool of rows": lambda y: F.max_pool2d(y, (2, 1)),
    "gate of columns": lambda y: y * y.mean(2, keepdim=True),
    "ramp": lambda y: y * torch.linspace(0, 1, y.shape[3]),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_a_turn_passes_only_what_treats_all_pixels_alike(between):
    first, rest = nn.Conv2d(3, 3, 3, padding=1), network()
    model = Camera(lambda x: BETWEEN[between](first(x.rot90(1, (2, 3)))), rest)
    model.first = first
    findings = folded(model, (torch.rand(1, 3, 20, 24),)).findings
    assert bool(findings) == (between == "activation")


def test_floats_that_are_written_into_bytes_stay_truncated():
    def front(x):
        dimmed = x.clone()
        dimmed[..., 0] = x[..., 0] * 0.3
        return unit(dimmed)

    assert names(folded(Camera(front, network()), (frame(),)))["copy"] == 1


def test_a_turn_stays_on_the_frame_where_no_later_value_is_smaller():
    (flip,) = find(folded(Camera(FRONTS["mirror"][0], nn.Conv2d(3, 8, 3)), (frame(),)), "flip")
    assert shape(flip)[1] == 3


def test_dynamic_sizes_fold_where_they_stay_as_they_are():
    model, inputs = camera("alpha")
    dynamic = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC, 2: Dim.DYNAMIC},)
    assert not names(folded(model, inputs, (frame(3, 41, 19, 4),), dynamic=dynamic))["div"]
    model.front = lambda x: unit(x[..., :3])[..., 2:-2]
    folded(model, inputs, (frame(3, 41, 19, 4),), dynamic=dynamic)


def test_an_unread_channel_of_floats_may_hold_nans():
    x = torch.rand(1, 4, 16, 16).index_fill(1, torch.tensor(3), torch.nan)
    assert folded(Camera(lambda x: normal(x[:, :3]), network()), (x,)).findings


@pytest.mark.parametrize(
    "front",
    [
        pytest.param(lambda x: x, id="nothing"),
        pytest.param(lambda x: x * x, id="square"),
        pytest.param(lambda x: x - x.mean((2, 3), keepdim=True), id="its own mean"),
        pytest.param(lambda x: x * torch.linspace(1, 2, 16), id="vignette"),
        pytest.param(lambda x: torch.cat([x, x.flip(3)]), id="a batch of both"),
        pytest.param(lambda x: x[..., 1:] - x[..., :-1], id="gradient"),
        pytest.param(lambda x: x.div(0.3, rounding_mode="floor"), id="floor"),
        pytest.param(lambda x: x.mul_(1), id="written input"),
    ],
)
def test_other_front_ends_are_left_alone(front):
    assert folded(Camera(front, network()), (torch.rand(1, 3, 16, 16),)).findings == []


STEPS = [
    *(lambda x: x.flip(1), lambda x: x.flip(2), lambda x: x.flip(3), lambda x: x.transpose(2, 3)),
    *(lambda x: x[..., 1:], lambda x: x[:, :, :-2], lambda x: x[..., ::2], lambda x: x[:, :, 1::2]),
    *(lambda x: x[:, -2:], lambda x: x.mean(1, keepdim=True), lambda x: torch.cat([x, 1 - x], 1)),
    *(lambda x: x * -0.7, lambda x: (x + 1).mul_(2), lambda x: x + x.flip(1), torch.relu),
    lambda x: x - torch.arange(x.shape[1]).view(-1, 1, 1) / 3,
    lambda x: F.interpolate(x, (17, 18), mode="bilinear", align_corners=True),
    lambda x: F.interpolate(x, (18, 17)),
    lambda x: F.avg_pool2d(x, 2, 1),
    lambda x: F.pad(x, (1, 2, 0, 1), value=0.3),
    lambda x: F.pad(x, (1, 0, 1, 1), "reflect"),
    lambda x: F.pixel_unshuffle(x[..., : x.shape[2] // 2 * 2, : x.shape[3] // 2 * 2], 2),
]


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.sample(6)
def test_random_steps_keep_their_meaning(seed):
    rng = random.Random(seed)
    steps = rng.choices(STEPS, k=rng.randint(1, 5))

    def front(x):
        return functools.reduce(lambda value, step: step(value), steps, unit(x))

    x = frame(rng.choice([1, 2]), 40, 47, 3)
    net = network(front(x).shape[1], rng.choice([1, 2, 3]), rng.choice([0, 1, 2]))
    abilities = rng.choice([{}, {"precision": "fp16"}, INT8])
    folded(Camera(front, net), (x,), **abilities)


def test_arithmetic_on_bytes_still_wraps_around():
    result = folded(Camera(lambda x: unit(x + 128), network()), (frame(),))
    assert [dtype(node) for node in find(result, "add") if is_tensor(node)] == [torch.uint8]


def test_a_value_that_is_read_twice_keeps_its_meaning():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 3, padding=1)

        def forward(self, x):
            y = unit(x)
            return self.conv(normal(y)) + y

    folded(Both(), (frame(),))


@pytest.mark.parametrize(
    ("head", "is_dropped"),
    [
        (lambda x: x.softmax(1).argmax(1), True),
        (lambda x: x.log_softmax(-3)[0].permute(1, 2, 0).argmax(-1), True),
        (lambda x: (x / 2).softmax(1).max(1, keepdim=True).indices, True),
        (lambda x: (x + 1).sigmoid_() >= 0.5, True),
        (lambda x: (x * 20).sigmoid() < 1, True),
        (lambda x: x.sigmoid()[:, 0] > 0.5, True),
        (lambda x: x.tanh().le(-0.3), True),
        (lambda x: (x * 50).sigmoid().argmax(1), False),
        (lambda x: (x * 500).softmax(1).argmin(1), False),
        (lambda x: x.half().softmax(1).argmax(1), False),
        (lambda x: (1 / x.relu()).softmax(1).argmax(1), False),
        (lambda x: x.softmax(2).argmax(1), False),
        (lambda x: x.softmax(1).transpose(1, 2).argmax(1), False),
        (lambda x: x.softmax(1).argmax(), False),
        (lambda x: x.softmax(1).max(1).values, False),
        (lambda x: x.softmax(1) > 0.5, False),
        (lambda x: x.sigmoid() > 1, False),
        (lambda x: (x.sigmoid() * -1).argmax(1), False),
        (lambda x: (y := x.sigmoid()) * (y > 0.5), False),
    ],
)
def test_a_monotonic_function_goes_only_where_the_answer_stays(head, is_dropped):
    model = Camera(nn.Identity(), nn.Conv2d(4, 4, 1), head)
    left = names(rewritten(model, (torch.randn(2, 4, 4, 5),), [drop_monotonic]))
    assert is_dropped != bool({"softmax", "log_softmax", "sigmoid", "tanh"} & set(left))


@pytest.mark.parametrize("compare", [torch.gt, torch.ge, torch.lt, torch.le])
@pytest.mark.parametrize(("function", "threshold"), [(torch.sigmoid, 0.999), (torch.tanh, 0)])
@pytest.mark.sample(2)
def test_a_moved_threshold_is_right_for_every_float16(compare, function, threshold):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    model = Camera(lambda x: compare(function(x), threshold), nn.Identity())
    assert rewritten(model, (every,), [drop_monotonic]).findings


def test_scores_beside_boxes_are_found_unless_a_layer_reads_them():
    def found(model):
        return list(map(name_of, mixed_ranges(export(model, (torch.ones(1, 8, 4, 4),)).graph)))

    assert found(Detector()) == ["cat", "permute"]
    assert found(nn.Sequential(Detector(), nn.Linear(12, 2))) == []
    assert found(Camera(lambda x: torch.cat([x.sigmoid(), x.softmax(1)]), nn.Identity())) == []
