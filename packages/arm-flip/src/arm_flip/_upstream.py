"""Every import of a private name of ExecuTorch or torch, so that a release breaks one file."""

from executorch.backends.arm import _passes as arm_passes
from executorch.backends.arm._passes import arm_pass_manager
from executorch.exir.dialects._ops import ops as exir_ops
from torch._ops import OpOverload

__all__ = ["OpOverload", "arm_pass_manager", "arm_passes", "exir_ops", "passes_before"]


def passes_before(pass_type: type) -> list[object]:
    """The passes that are registered to run before `pass_type` in every Arm lowering."""
    insertions = arm_pass_manager._registered_pass_insertions.get(pass_type)
    return list(insertions.before_passes) if insertions else []
