"""VGF programs on the ExecuTorch runtime."""

import os

import pytest
import torch
from arm_lowering import VGF_FP, VGF_INT, Calls, between_convolutions, lower
from executorch.runtime import Runtime

pytestmark = [
    pytest.mark.vgf,
    pytest.mark.skipif(
        not os.environ.get("VK_DRIVER_FILES"),
        reason="no Vulkan driver: VK_DRIVER_FILES is not set. `nox -s vgf` sets it up.",
    ),
]

MODELS = {
    "several axes": lambda: Calls(lambda m, x: x.flip(1, -1)),
    "folded and laid out": lambda: between_convolutions(lambda x: x.flip(1, 2) + x.flip(1)),
    "rot90": lambda: between_convolutions(lambda x: x.rot90(1, (2, 3))),
}


@pytest.mark.parametrize("target", [VGF_FP, VGF_INT])
@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_the_runtime_agrees_with_the_reference_model_and_with_eager(build, target):
    torch.manual_seed(0)
    x = torch.randn(1, 8, 6, 10)
    lowered = lower(build(), (x,), target)
    assert lowered.delegates == 1
    assert not lowered.cpu_operators
    lowered.assert_matches(x, steps=1)
    expected = lowered(x)
    program = Runtime.get().load_program(lowered.edge.to_executorch().buffer)
    (actual,) = program.load_method("forward").execute([x])
    torch.testing.assert_close(actual, expected)
