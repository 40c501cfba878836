"""The drop-in for ExecuTorch's `to_edge_transform_and_lower`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from executorch import exir
from executorch.exir import EdgeCompileConfig
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch.export import ExportedProgram

from core_dimorder._upstream import skips_dim_order
from core_dimorder.layout.boundary import Boundary, notices
from core_dimorder.layout.contiguous import has_a_layout, make_contiguous
from core_dimorder.manager import LayoutProgramManager, Method
from core_dimorder.versions import require_hooks


def to_edge_transform_and_lower(
    programs: ExportedProgram | dict[str, ExportedProgram],
    transform_passes: Any = None,
    partitioner: list[Partitioner] | dict[str, list[Partitioner]] | None = None,
    constant_methods: dict[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
    *,
    free_outputs: bool = False,
) -> LayoutProgramManager:
    """Lower as `executorch.exir.to_edge_transform_and_lower` does, in any memory layout.

    The arguments are stock's, and none of them is changed. The `.pte` declares the layouts that
    the exported inputs and outputs have. With `free_outputs`, each output instead takes whichever
    layout saves a copy.

    Returns:
        An `EdgeProgramManager` whose `findings` list each layout copy, and each input or output
        whose layout differs from the exported one.

    Raises:
        ValueError: an operator addresses memory in a way that a `.pte` cannot reproduce.
    """
    require_hooks(Partitioner, "transform_for_pre_decomposition", "ops_to_not_decompose")
    require_hooks(exir.ExecutorchBackendConfig(), "passes", "to_out_var_pass")
    exported = programs if isinstance(programs, dict) else {"forward": programs}
    for name, program in exported.items():
        if not isinstance(program, ExportedProgram):
            raise TypeError(
                f"Method {name!r} is a {type(program).__name__}, not an ExportedProgram. "
                "Call torch.export.export first."
            )
    if isinstance(partitioner, Partitioner):
        raise TypeError("partitioner takes a list of partitioners: put this one in a list.")

    methods = {}
    passes: dict[str, list[Any]] = {}
    partitioners: dict[str, list[Partitioner]] = {}
    for name, program in exported.items():
        boundary = Boundary.of(program, free_outputs=free_outputs)
        has_layouts = boundary.has_channels_last or has_a_layout(program)
        method = methods[name] = Method(boundary, has_layouts)
        passes[name] = _passes_for(name, transform_passes)
        partitioners[name] = list(
            partitioner.get(name, []) if isinstance(partitioner, dict) else partitioner or []
        )
        if partitioners[name] and not skips_dim_order(compile_config):
            first, *others = partitioners[name]
            partitioners[name][0] = method.stand_in_for(first, is_last=not others)
        if partitioners[name] and (passes[name] or has_layouts):
            passes[name].append(_PrepareForPartitioning(method, partitioners[name][0]))

    lowered = exir.to_edge_transform_and_lower(
        {name: make_contiguous(program) for name, program in exported.items()},
        transform_passes=passes if any(passes.values()) else None,
        partitioner=partitioners,
        constant_methods=constant_methods,
        compile_config=copy.copy(compile_config),
        generate_etrecord=generate_etrecord,
    )
    for name, method in methods.items():
        method.boundary = method.boundary.after_user_passes(lowered.exported_program(name))
    manager = LayoutProgramManager(lowered, methods)
    for name, method in methods.items():
        method.notices = notices(name, exported[name], manager.exported_program(name))
    return manager


def _passes_for(method: str, passes: Any) -> list[Any]:
    """One method's share of `transform_passes`, in any of the forms that stock accepts."""
    if passes is None:
        return []
    if isinstance(passes, Mapping):
        return list(passes.get(method, []))
    if isinstance(passes, Sequence):
        return list(passes)
    return [_RunManager(passes) if isinstance(passes, ExportedProgramPassManager) else passes]


class _RunManager(ExportedProgramPassBase):  # type: ignore[misc]
    def __init__(self, manager: ExportedProgramPassManager) -> None:
        self._manager = manager

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        return self._manager(exported_program)


class _PrepareForPartitioning(ExportedProgramPassBase):  # type: ignore[misc]
    def __init__(self, method: Method, partitioner: Partitioner) -> None:
        self._method = method
        self._partitioner = partitioner

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        self._method.boundary = self._method.boundary.after_user_passes(exported_program)
        prepared = self._method.prepare(exported_program, self._partitioner)
        return ExportedProgramPassResult(prepared, prepared is not exported_program)
