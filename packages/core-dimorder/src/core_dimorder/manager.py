"""An `EdgeProgramManager` that keeps its methods' layouts right through every later step."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from executorch.exir.backend.partitioner import Partitioner
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from core_dimorder import _upstream
from core_dimorder.findings import Finding
from core_dimorder.graph.state import initialized_buffers, shared_buffers, store_initial_values
from core_dimorder.layout.boundary import Boundary, user_outputs
from core_dimorder.layout.declarations import declare_true_layouts
from core_dimorder.layout.handover import Handover
from core_dimorder.layout.lifetimes import extend_in_place_lifetimes
from core_dimorder.layout.placement import place_in_graph, place_in_program

# A pass in a backend config is not told its method, so each graph carries its name there.
_METHOD = "core_dimorder.method"


@dataclass(frozen=True)
class Method:
    """What one method must declare, and the findings that no later step can change."""

    boundary: Boundary
    findings: tuple[Finding, ...]


class LayoutProgramManager(EdgeProgramManager):  # type: ignore[misc]
    """Stock's manager, with the layout copies placed, and placed again after each change."""

    def __init__(self, manager: EdgeProgramManager, methods: Mapping[str, Method]) -> None:
        self._methods = dict(methods)
        self._copies: dict[str, list[Finding]] = {}
        programs, config = {}, manager.compile_config
        for name, method in methods.items():
            program = manager.exported_program(name)
            if method.boundary.has_channels_last and _upstream.rejects_copies(program):
                program, config = (
                    _upstream.allow_any_operator(program),
                    _upstream.unverified(config),
                )
            programs[name], self._copies[name] = place_in_program(program, method.boundary)
        _upstream.init_like(self, manager, programs, config)

    @property
    def findings(self) -> list[Finding]:
        """Each layout copy and mend, and each input or output whose layout may surprise."""
        return [f for name, m in self._methods.items() for f in (*m.findings, *self._copies[name])]

    def _report(self, name: str, notices: Iterable[Finding]) -> None:
        method = self._methods[name]
        self._methods[name] = replace(method, findings=(*notices, *method.findings))

    def transform(
        self, passes: Any, compile_config: EdgeCompileConfig | None = None
    ) -> "LayoutProgramManager":
        return LayoutProgramManager(super().transform(passes, compile_config), self._methods)

    def to_backend(
        self, partitioner: Partitioner | dict[str, Partitioner]
    ) -> "LayoutProgramManager":
        methods = dict(self._methods)
        given = (
            partitioner if isinstance(partitioner, dict) else dict.fromkeys(methods, partitioner)
        )
        programs = {name: self.exported_program(name) for name in methods}
        shared = shared_buffers(programs.values())
        handovers = {name: Handover([given[name]], shared) for name in methods if name in given}
        for name, handover in handovers.items():
            programs[name] = handover.prepare(programs[name], methods[name].boundary)
        prepared = copy.copy(self)
        _upstream.set_programs(prepared, programs)
        steered = {name: handover.partitioners[0] for name, handover in handovers.items()}
        lowered = EdgeProgramManager.to_backend(prepared, given | steered)
        for name, handover in handovers.items():
            findings = (*methods[name].findings, *handover.findings)
            methods[name] = replace(methods[name], findings=findings)
        return LayoutProgramManager(lowered, methods)

    def to_executorch(
        self, config: ExecutorchBackendConfig | None = None
    ) -> ExecutorchProgramManager:
        given = config or ExecutorchBackendConfig()
        initialized: dict[str, set[str]] = {}
        shares = getattr(given.memory_planning_pass, "share_mutable_buffers", False)
        for name in self._methods:
            self.exported_program(name).graph_module.meta[_METHOD] = name
            # Loading a method sets its buffers, so a shared one is left to its first writer.
            taken = set[str]().union(*initialized.values() if shares else ())
            initialized[name] = initialized_buffers(self.exported_program(name)) - taken

        def run_passes_and_place_copies(module: GraphModule) -> PassResult:
            # By now stock has added write-backs, and the caller may have edited the graph in place.
            name = module.meta[_METHOD]
            for user_pass in given.passes:
                module = user_pass(module).graph_module
            program = self.exported_program(name)
            store_initial_values(program, module.graph, initialized[name])
            write_backs = len(program.graph_signature.output_specs) - len(user_outputs(program))
            copies = place_in_graph(module, self._methods[name].boundary, write_backs)
            self._copies[name] = self._copies[name] if copies is None else copies
            return PassResult(module, True)

        def declare_and_convert(module: GraphModule) -> Any:
            declare_true_layouts(module)
            result = given.to_out_var_pass(module)
            extend_in_place_lifetimes(result.graph_module)
            return result

        passes = [run_passes_and_place_copies]
        return super().to_executorch(
            replace(given, passes=passes, to_out_var_pass=declare_and_convert)
        )
