"""One model for each way in which stock fails on a layout."""

import pytest
import torch
from dimorder_harness import (
    BEFORE_1_6,
    PARTITIONERS,
    Calls,
    Pte,
    export,
    image,
    last,
    lower,
    note_if_stock_works,
)
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.nn import functional

from core_dimorder import to_edge_transform_and_lower


def conv(channels=3, out=3):
    return last(nn.Conv2d(channels, out, 3, padding=1))


def accumulate(state, x):
    state.mul_(0.5).add_(x)
    return state.flip(1)


def overwrite(x):
    x[:, 1:] += 1
    return x.flip(3)


def copy_then_write(x):
    return x.contiguous().add_(1) * x


FAULTS = {
    "a scalar operand": lambda: (Calls(lambda x: 1 - x / 3), image()),
    "a kernel that ignores the layout": lambda: (Calls(lambda x: x.flip(1, 2)), image()),
    "mixed operands": lambda: (
        Calls(torch.maximum),
        image(),
        torch.randn(2, 3, 5, 7),
    ),
    "a view that only channels_last allows": lambda: (
        Calls(lambda layer, x: layer(x).permute(0, 2, 3, 1).view(-1, 3).cumsum(0), conv()),
        image(),
    ),
    "a view over channels_last memory": lambda: (
        Calls(lambda layer, x: layer(x).flatten(2).mT.tanh(), conv()),
        image(),
    ),
    "one channel": lambda: (Calls(lambda layer, x: layer(x) * 2, conv(1, 4)), image(2, 1, 5, 7)),
    "one pixel": lambda: (Calls(lambda layer, x: layer(x) * 2, conv()), image(2, 3, 1, 1)),
    "an image with a batch axis added": lambda: (
        Calls(lambda layer, x: layer(x).softmax(1), conv()),
        torch.randn(5, 7, 3).permute(2, 0, 1)[None],
    ),
    "a buffer in another layout": lambda: (Calls(torch.mul, torch.randn(2, 3, 5, 7)), image()),
    "a mutated buffer": lambda: (Calls(accumulate, last(torch.zeros(2, 3, 5, 7))), image()),
    "a mutated input": lambda: (Calls(overwrite), image()),
    "a mutated 5-D input": lambda: (Calls(overwrite), image(2, 3, 4, 5, 6)),
    "a write to a contiguous copy": lambda: (Calls(copy_then_write), image()),
    "a copy in channels_last_3d": lambda: (Calls(lambda x: x.clone() * 2), image(2, 3, 4, 5, 6)),
    "a 3-D convolution": lambda: (last(nn.Conv3d(3, 4, 2)), image(1, 3, 4, 5, 6)),
    "as_strided": lambda: (Calls(lambda x: x.relu().as_strided((4, 5), (7, 2), 3)), image()),
    "as_strided on a view": lambda: (Calls(lambda x: x[1, 1:].as_strided((9,), (5,))), image()),
    "cond": lambda: (
        Calls(lambda x: torch.cond(x.mean() > 0, lambda t: t.flip(1), lambda t: t * 2, (x,))),
        image(),
    ),
    "map": lambda: (
        Calls(lambda xs, y: map_over(lambda x, y: x.flip(0) + y[0], xs, y)),
        image(),
        image(),
    ),
    "scan": lambda: (
        Calls(lambda y, xs: scan(lambda c, x: (c + x, c.flip(1)), y, xs)),
        image(),
        torch.randn(4, 2, 3, 5, 7),
    ),
}


def keeps_buffers():
    return ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["part"])])


@pytest.mark.parametrize("target", ["portable", pytest.param("xnnpack", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_that_stock_gets_wrong_matches_eager(fault, target):
    if BEFORE_1_6 and fault == "a 3-D convolution":
        pytest.skip("ExecuTorch 1.5 has no kernel for it in any layout")
    model, *inputs = FAULTS[fault]()
    program = export(model, *inputs)
    edge = to_edge_transform_and_lower(program, partitioner=PARTITIONERS[target]())
    Pte(edge, keeps_buffers()).assert_matches(model, inputs, [-x for x in inputs])
    if target == "portable":
        note_if_stock_works(model, *inputs)


@pytest.mark.parametrize("target", PARTITIONERS)
def test_dynamic_sizes_work_down_to_one(target):
    model = Calls(lambda layer, x: layer(x).relu().flip(3), conv())
    sizes = {0: Dim("n", min=1, max=4), 2: Dim("h", min=1, max=9), 3: Dim("w", min=1, max=9)}
    pte = lower(model, image(), target=target, dynamic_shapes=((sizes,),))
    pte.assert_matches(model, (image(),), (image(4, 3, 9, 2),), (image(1, 3, 1, 1),))


def test_a_data_dependent_size_works():
    model, x = Calls(lambda x: x[x > 0].neg()), image()
    lower(model, x).assert_matches(model, (x,), (-x,))


@pytest.mark.parametrize("target", PARTITIONERS)
def test_a_program_that_is_already_decomposed_works(target):
    def head(layer, x):
        pooled = functional.adaptive_avg_pool2d(layer(x), 1)
        return pooled.flatten(1), torch.zeros_like(x) + x * pooled

    model, x = Calls(head, conv()), image()
    program = export(model, x).run_decompositions()
    pte = Pte(to_edge_transform_and_lower(program, partitioner=PARTITIONERS[target]()))
    assert "as_strided_copy" not in pte.kernels
    pte.assert_matches(model, (x,))


def test_a_saved_program_works(tmp_path):
    model, x = Calls(lambda layer, x: layer(x)[:, 1:].as_strided((6,), (4,)), conv()), image()
    torch.export.save(export(model, x), tmp_path / "model.pt2")
    edge = to_edge_transform_and_lower(torch.export.load(tmp_path / "model.pt2"))
    Pte(edge).assert_matches(model, (x,))


class ReadsMemory(nn.Module):
    def forward(self, x):
        return x.as_strided((8,), (1,))


def test_reading_the_gaps_of_a_cropped_input_is_refused():
    program = torch.export.export(ReadsMemory(), (image()[:, :, 1:4, 1:4],))
    line = ReadsMemory.forward.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"test_faults.py:{line}  aten.as_strided.*\n.*cropped"):
        to_edge_transform_and_lower(program)
