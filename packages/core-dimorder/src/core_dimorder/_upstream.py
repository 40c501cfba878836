"""Every import of a private name of ExecuTorch or torch, so that a release breaks one file."""

import torch.utils._pytree as pytree
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

__all__ = ["fake_mode_of", "pytree"]


def fake_mode_of(module: GraphModule) -> FakeTensorMode:
    """The mode that the graph's fake values belong to."""
    # From the end: a constant's value can come from a mode of its own, with no symbolic shapes.
    for node in reversed(module.graph.nodes):
        if isinstance(value := node.meta.get("val"), FakeTensor):
            return value.fake_mode
    return FakeTensorMode(shape_env=ShapeEnv())
