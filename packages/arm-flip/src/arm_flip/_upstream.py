"""Every import of a private name of ExecuTorch or torch, so that a release breaks one file."""

from typing import Any

from executorch.backends.arm import _passes as arm_passes
from executorch.backends.arm._passes import arm_pass_manager
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir.dialects._ops import ops as exir_ops

from core_dimorder import require_hooks

__all__ = ["SupportHook", "arm_pass_manager", "arm_passes", "exir_ops", "passes_before"]


class SupportHook(TOSAPartitioner):  # type: ignore[misc]
    """Arm's partitioner, with a public name for the check that decides what it delegates."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_hooks(TOSAPartitioner, "_create_operator_support")
        super().__init__(*args, **kwargs)

    def operator_support(self, program: Any, reporter: Any) -> Any:
        return super()._create_operator_support(program, reporter)

    def _create_operator_support(self, containing_program: Any, reporter: Any) -> Any:
        return self.operator_support(containing_program, reporter)


def passes_before(pass_type: type) -> list[object]:
    """The passes that are registered to run before `pass_type` in every Arm lowering."""
    insertions = arm_pass_manager._registered_pass_insertions.get(pass_type)
    return list(insertions.before_passes) if insertions else []
