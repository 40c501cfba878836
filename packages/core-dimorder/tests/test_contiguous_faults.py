"""Layout faults in programs whose inputs and weights are contiguous."""

import warnings

import pytest
import torch
from dimorder_harness import (
    NCDHW,
    NCHW,
    NDHWC,
    NHWC,
    PARTITIONERS,
    Calls,
    Pte,
    export,
    image,
    last,
    lower,
    lower_on_stock,
    note_if_stock_works,
)
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch import nn
from torch.export import Dim
from torch.nn import functional

from core_dimorder import to_edge_transform_and_lower

SHAPE = (1, 4, 6, 10)


def conv():
    layer = nn.Conv2d(4, 4, 3, padding=1)
    layer.line = nn.Conv1d(4, 4, 3)
    return layer


SOFTMAXES = {
    "over W": lambda c, x: c(x).softmax(-1),
    "after a pool and a permute": lambda c, x: (
        functional.max_pool2d(x, 2).permute(0, 1, 3, 2).softmax(3).flatten(1)
    ),
}
XNNPACK_FAULTS = {
    "a weight that is also transposed": lambda c, x: functional.conv_transpose2d(c(x), c.weight),
    "a 1-D layer that is called twice": lambda c, x: c.line(c.line(x.flatten(2)).relu()),
    "a weight that is also an operand": lambda c, x: (c(x), c.weight * x[:, :, :3, :3]),
}


@pytest.mark.parametrize("fault", XNNPACK_FAULTS)
def test_a_silent_fault_of_xnnpack_is_mended_inside_the_delegate(fault):
    model, x = Calls(XNNPACK_FAULTS[fault], conv()), torch.randn(SHAPE)
    pte = lower(model, x, target="xnnpack")
    assert (pte.delegates, pte.kernels) == (1, [])
    assert [finding.kind for finding in pte.edge.findings] == ["rewritten"]
    pte.assert_matches(model, (x,))
    note_if_stock_works(model, x, target="xnnpack")


@pytest.mark.parametrize("fault", SOFTMAXES)
def test_a_softmax_that_xnnpack_would_get_wrong_stays_on_the_cpu(fault):
    model, x = Calls(SOFTMAXES[fault], conv()), torch.randn(SHAPE)
    with pytest.warns(UserWarning, match="core_dimorder.xnnpack.XnnpackPartitioner"):
        pte = lower(model, x, target="xnnpack")
    assert pte.kernels == ["_softmax"]
    pte.assert_matches(model, (x,))
    note_if_stock_works(model, x, target="xnnpack")


class TakesNothing(Partitioner):
    def partition(self, exported_program):
        return PartitionResult(exported_program, {})


ROUTES = {
    "second": lambda p: to_edge_transform_and_lower(
        p, None, [TakesNothing(), XnnpackPartitioner()]
    ),
    "to_backend": lambda p: to_edge_transform_and_lower(p).to_backend(XnnpackPartitioner()),
    "skip_dim_order": lambda p: to_edge_transform_and_lower(
        p, None, [XnnpackPartitioner()], compile_config=EdgeCompileConfig(_skip_dim_order=True)
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_those_faults_are_kept_out_on_every_route_and_with_dynamic_sizes(route):
    def forward(c, x):
        return functional.max_pool2d(functional.conv_transpose2d(c(x), c.weight), 2).softmax(-1)

    model = Calls(forward, conv())
    x, sizes = torch.randn(SHAPE), {2: Dim("h", min=2, max=12), 3: Dim("w", min=2, max=12)}
    pte = Pte(ROUTES[route](export(model, x, dynamic_shapes=((sizes,),))))
    assert pte.delegates
    pte.assert_matches(model, (x,), (torch.randn(1, 4, 9, 3),))


@pytest.mark.parametrize(
    "function",
    [lambda c, x: c(c(x).relu()), lambda c, x: c(x).cumsum(1).softmax(-1) + x.softmax(-1)],
    ids=["a layer that is called twice", "softmaxes that XNNPACK gets contiguous"],
)
def test_what_xnnpack_gets_right_comes_out_as_stock_makes_it(function):
    model, x = Calls(function, conv()), torch.randn(SHAPE)
    ours, stock = lower(model, x, target="xnnpack"), lower_on_stock(model, x, target="xnnpack")
    assert ours.program.buffer == stock.program.buffer
    ours.assert_matches(model, (x,))


@pytest.mark.parametrize("skips", [False, True], ids=["dim order", "skip_dim_order"])
@pytest.mark.sample(1)
def test_core_ml_sees_no_layout_that_a_permute_makes(skips):
    pytest.importorskip("coremltools")
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    def resize(x):
        return functional.interpolate(x.permute(0, 3, 1, 2), (4, 4), mode="bicubic").mean((2, 3))

    program = export(Calls(resize), torch.randn(1, 6, 10, 4))
    config = EdgeCompileConfig(_skip_dim_order=skips)
    pte = Pte(to_edge_transform_and_lower(program, None, [CoreMLPartitioner()], None, config))
    assert (pte.delegates, pte.kernels) == (1, [])


@pytest.mark.parametrize("target", PARTITIONERS)
def test_nonzero_is_declared_as_its_kernel_writes_it(target):
    def positions(x):
        found = torch.nonzero(x > 0.5)
        return found, (found.float() * 2).flip(1), torch.argwhere(x < 0), *torch.where(x > 0)

    model, x = Calls(positions), torch.randn(4, 6)
    pte = lower(model, x, target=target)
    assert pte.dim_orders("outputs") == [(0, 1)] * 3 + [(0,)] * 2
    pte.assert_matches(model, (x,), (-x,))
    note_if_stock_works(Calls(lambda x: torch.nonzero(x > 0.5)), x, target=target)


WITH_FFT = EdgeCompileConfig(_check_ir_validity=False)  # FFTs are not in Core ATen.


def round_trips(*axes):
    fft = torch.fft
    return Calls(lambda x: [fft.irfft(fft.rfft(x, dim=d), dim=d).relu() for d in axes])


@pytest.mark.parametrize(("target", "axes"), [("portable", range(4)), ("xnnpack", (0, 2, 3))])
def test_an_fft_is_declared_as_its_kernel_writes_it(target, axes):
    model, x = round_trips(*axes), torch.randn(2, 4, 6, 8)
    for given in (x, last(x)):
        with warnings.catch_warnings(action="ignore"):  # Over axis 1, eager gives channels_last.
            pte = lower(model, given, target=target, compile_config=WITH_FFT)
        pte.assert_matches(model, (given,))
    note_if_stock_works(model, x, target=target, compile_config=WITH_FFT)


def test_a_delegate_does_not_get_an_fft_that_is_traced_as_channels_last():
    with pytest.raises(ValueError, match=r"(?s)_fft_c2r.*XnnpackBackend may misread"):
        lower(round_trips(1), torch.randn(2, 4, 6, 8), target="xnnpack", compile_config=WITH_FFT)


@pytest.mark.parametrize("target", PARTITIONERS)
@pytest.mark.parametrize("batch", [1, 2])
def test_an_output_has_eagers_layout_where_export_records_another(batch, target):
    """Tokens as a feature map: eager's convolution keeps the layout only above a batch of one."""
    model = Calls(lambda c, x: c(x.permute(0, 2, 1).reshape(batch, 4, 6, 5)), conv())
    x = torch.randn(batch, 30, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pte = lower(model, x, target=target)
    (order,) = pte.dim_orders("outputs")
    assert model(x).permute(order).is_contiguous()
    assert order == (NCHW if batch == 1 else NHWC)
    warned = ["where stock declares it contiguous" in str(each.message) for each in caught]
    assert sum(warned) == (order == NHWC)
    pte.assert_matches(model, (x,))


def test_a_3d_convolution_gives_eagers_layout():
    model, x = last(nn.Conv3d(3, 4, 2)), image(2, 3, 4, 5, 6)
    expected = NCDHW if model(x).is_contiguous() else NDHWC
    assert lower(model, x).dim_orders("outputs") == [expected]


def test_looking_at_eagers_layouts_changes_no_state_and_no_input():
    def forward(state, x):
        state.add_(1)
        return (x.mul_(2) + state + torch.rand(1)).permute(0, 3, 1, 2)

    model, x = Calls(forward, torch.zeros(1)), torch.ones(SHAPE)
    program = torch.export.export(model, (x,))
    before = [x.clone(), model.part0.clone(), torch.get_rng_state()]
    with pytest.warns(UserWarning, match="declared channels_last, where stock declares"):
        to_edge_transform_and_lower(program)
    torch.testing.assert_close([x, model.part0, torch.get_rng_state()], before)
