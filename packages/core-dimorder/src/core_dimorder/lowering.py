"""The drop-in for ExecuTorch's `to_edge_transform_and_lower`."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from executorch import exir
from executorch.exir import EdgeCompileConfig
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch.export import ExportedProgram

from core_dimorder.graph.state import shared_buffers, without_gradients, written_buffers
from core_dimorder.layout.boundary import Boundary, as_recorded
from core_dimorder.layout.contiguous import make_contiguous
from core_dimorder.layout.eager import eager_outputs
from core_dimorder.layout.handover import Handover
from core_dimorder.layout.notices import changes_from_eager, changes_from_stock
from core_dimorder.manager import LayoutProgramManager, Method
from core_dimorder.rules.bases import introduce_methods
from core_dimorder.rules.functional import with_declared_views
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
    the inputs and outputs have in eager. With `free_outputs`, each output instead takes whichever
    layout saves a copy.

    Returns:
        An `EdgeProgramManager` whose `findings` list each layout copy, and each input or output
        whose layout differs from eager's.

    Raises:
        ValueError: an operator addresses memory in a way that a `.pte` cannot reproduce.

    Warns:
        UserWarning: a model with contiguous inputs and weights gets another layout than on stock.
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

    # 1. Record each method's layouts.
    written = set[str]().union(*map(written_buffers, exported.values()))
    shared = shared_buffers(exported.values())
    outputs, steps, contiguous, everyone = {}, {}, {}, []
    for name, program in exported.items():
        outputs[name] = eager_outputs(program)
        boundary = Boundary.of(program, outputs[name])
        if free_outputs:
            boundary = replace(boundary, outputs=(None,) * len(boundary.outputs))
        given = partitioner.get(name, []) if isinstance(partitioner, dict) else partitioner or []
        steps[name] = _EdgeSteps(boundary, handover := Handover(given, shared))
        everyone += [each.partitioner for each in handover.partitioners]
        plain = without_gradients(make_contiguous(with_declared_views(program)))
        contiguous[name] = handover.before_edge(plain, written)

    # 2. Stock lowers the contiguous model. On the way, each method is handed to its backends.
    introduce_methods(everyone, contiguous.values())
    lowered = exir.to_edge_transform_and_lower(
        contiguous,
        transform_passes={
            name: [_Pass(step.record), *_passes_for(name, transform_passes), _Pass(step.hand_over)]
            for name, step in steps.items()
        },
        partitioner={name: step.handover.partitioners for name, step in steps.items()},
        constant_methods=constant_methods,
        compile_config=copy.copy(compile_config),
        generate_etrecord=generate_etrecord,
    )

    # 3. Give the layouts back, with a copy on the CPU wherever a kernel needs one.
    methods = {name: Method(step.boundary, step.handover.findings) for name, step in steps.items()}
    manager = LayoutProgramManager(lowered, methods)

    # 4. Say what is not as eager has it, or not as stock would declare it.
    for name, program in exported.items():
        result = manager.exported_program(name)
        changes = changes_from_stock(name, program, steps[name].in_edge, result)
        for change in changes:
            warnings.warn(str(change), stacklevel=2)
        manager._report(name, changes_from_eager(name, program, outputs[name], result) + changes)
    return manager


class _EdgeSteps:
    """Our two steps on one Edge method: before the user's passes, and after them.

    Stock makes the Edge program and partitions it in one call, and a partitioner may not change
    the graph. Passes are the only hook in between, and they return nothing but the program. So
    what these two learn is kept in attributes.
    """

    def __init__(self, boundary: Boundary, handover: Handover) -> None:
        self.boundary = self.in_edge = boundary
        self.handover = handover

    def record(self, program: ExportedProgram) -> ExportedProgram:
        self.in_edge = as_recorded(program)
        return program

    def hand_over(self, program: ExportedProgram) -> ExportedProgram:
        self.boundary = self.boundary.after_passes(self.in_edge, as_recorded(program))
        return self.handover.prepare(program, self.boundary)


def _passes_for(method: str, passes: Any) -> list[Any]:
    """One method's share of `transform_passes`, in any of the forms that stock accepts."""
    if passes is None:
        return []
    if isinstance(passes, Mapping):
        return list(passes.get(method, []))
    if isinstance(passes, ExportedProgramPassManager):
        return [_Pass(lambda program: passes(program).exported_program)]
    return list(passes) if isinstance(passes, Sequence) else [passes]


class _Pass(ExportedProgramPassBase):  # type: ignore[misc]
    def __init__(self, function: Callable[[ExportedProgram], ExportedProgram]) -> None:
        self._function = function

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        result = self._function(exported_program)
        return ExportedProgramPassResult(result, result is not exported_program)
