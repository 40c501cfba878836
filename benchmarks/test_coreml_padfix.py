"""coreml-padfix beside stock: bytes written, `.pte` size, and its share of lowering time."""

import time

import pytest
import torch
from executorch.backends.apple.coreml import partition as stock
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn

from coreml_padfix import CoreMLPartitioner, check, mil

PADS = {
    "reflect": (nn.ReflectionPad3d(1), 10.1),
    "replicate": (nn.ReplicationPad3d(1), 10.1),
    "circular": (nn.CircularPad3d(1), 15.5),
}
# As many padded convolutions as r3d_18 has.
USUAL_LAYERS = 17


def lower(program, partitioner):
    return to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer


def lower_decomposed(program):
    """Stock's only legal form of these pads: ATen's decomposition, which `to_edge` applies."""
    return to_edge(program).to_backend(stock.CoreMLPartitioner()).to_executorch().buffer


@pytest.mark.parametrize("variant", ["stock", "fixed"])
@pytest.mark.parametrize("mode", PADS)
def test_cost_of_a_video_pad(benchmark, figure, mode, variant):
    model, most_megabytes = PADS[mode]
    program = torch.export.export(model, (torch.randn(1, 32, 16, 64, 64),))
    fixed = variant == "fixed"
    benchmark.group = f"Core ML: lower a {mode} pad"
    pte = benchmark.pedantic(
        lambda: lower(program, CoreMLPartitioner()) if fixed else lower_decomposed(program),
        rounds=1,
    )
    assert check(pte) == []
    (delegate,) = mil.delegates(pte)
    name, kind = f"Core ML {mode} pad, {variant}", "counted in the serialized MIL"
    figure(f"{name}: operators", delegate.operators, kind=kind)
    figure(
        f"{name}: MB written",
        delegate.bytes_written / 1e6,
        kind=kind,
        target=f"at most {most_megabytes}" if fixed else "",
    )
    figure(f"{name}: .pte kB", len(pte) / 1e3, kind="measured", target="under 50" if fixed else "")


def timed(hook):
    def call(self, program):
        start = time.process_time()
        result = hook(self, program)
        self.seconds += time.process_time() - start
        return result

    return call


class TimedPartitioner(CoreMLPartitioner):
    """Adds up the CPU time of every hook, with the work that stock's would do too."""

    seconds = 0.0
    transform_for_pre_decomposition = timed(CoreMLPartitioner.transform_for_pre_decomposition)
    ops_to_not_decompose = timed(CoreMLPartitioner.ops_to_not_decompose)
    partition = timed(CoreMLPartitioner.partition)


def video_network(layers):
    """The hardest case for the share: a pad to rewrite before every convolution."""
    blocks = (
        (nn.Conv3d(4, 4, 3, padding=1, padding_mode="replicate"), nn.BatchNorm3d(4), nn.ReLU())
        for _ in range(layers)
    )
    model = nn.Sequential(*(layer for block in blocks for layer in block)).eval()
    return torch.export.export(model, (torch.randn(1, 4, 4, 8, 8),))


@pytest.mark.parametrize("variant", ["stock", "fixed"])
@pytest.mark.parametrize("layers", [USUAL_LAYERS, 10 * USUAL_LAYERS])
def test_share_of_lowering_time(benchmark, figure, layers, variant):
    program = video_network(layers)
    partitioner = TimedPartitioner() if variant == "fixed" else stock.CoreMLPartitioner()
    benchmark.group = f"Core ML: lower {layers} padded convolutions"
    start = time.process_time()
    pte = benchmark.pedantic(lower, (program, partitioner), rounds=1)
    seconds = time.process_time() - start
    assert len(check(pte)) == (0 if variant == "fixed" else layers)
    name = f"Core ML, {layers} padded convolutions, {variant}"
    figure(f"{name}: CPU seconds to lower", seconds, kind="measured")
    if variant == "fixed":
        share = 100 * partitioner.seconds / seconds
        figure(f"{name}: % in coreml-padfix", share, kind="measured", target="at most 10")
