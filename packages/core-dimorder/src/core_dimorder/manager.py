"""An `EdgeProgramManager` that keeps its methods' layouts right through every later step."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from core_dimorder import _upstream
from core_dimorder.backends.absorption import AbsorbingPartitioner, can_absorb
from core_dimorder.findings import Finding
from core_dimorder.layout.boundary import Boundary, user_outputs
from core_dimorder.layout.lifetimes import extend_in_place_lifetimes
from core_dimorder.layout.placement import place_in_graph, place_in_program, without_layouts
from core_dimorder.layout.rewrite import declare_channels_last_3d


@dataclass
class Method:
    """What one method must declare, and what has been reported of it so far."""

    boundary: Boundary
    #: A method that was exported contiguous throughout is left as stock makes it.
    has_layouts: bool
    notices: list[Finding] = field(default_factory=list)
    delegated_copies: list[Finding] = field(default_factory=list)
    copies: list[Finding] = field(default_factory=list)
    #: The fingerprint of the graph in which `copies` were placed.
    placed_in: int | None = None

    def stand_in_for(self, partitioner: Partitioner, *, is_last: bool) -> Partitioner:
        absorbs = self.has_layouts and can_absorb(partitioner)
        return AbsorbingPartitioner(partitioner, is_last=is_last) if absorbs else partitioner

    def prepare(self, program: ExportedProgram, partitioner: Partitioner) -> ExportedProgram:
        """The form of `program` that `partitioner` may see."""
        program = without_layouts(program)
        if isinstance(partitioner, AbsorbingPartitioner):
            program = partitioner.absorb(program, self.boundary)
            self.delegated_copies = [*self.delegated_copies, *partitioner.findings]
        return program


class LayoutProgramManager(EdgeProgramManager):  # type: ignore[misc]
    """Stock's manager, with the layout copies placed, and placed again after each change."""

    def __init__(self, manager: EdgeProgramManager, methods: dict[str, Method]) -> None:
        self.__dict__.update(vars(manager))
        self._methods = methods
        programs = {}
        for name in _upstream.method_names(manager):
            program, method = manager.exported_program(name), methods[name]
            if method.boundary.has_channels_last and _upstream.rejects_copies(program):
                program = _upstream.allow_any_operator(program)
                self.compile_config = _upstream.unverified(manager.compile_config)
            programs[name], method.copies = place_in_program(program, method.boundary)
            method.placed_in = _fingerprint(programs[name].graph_module)
        _upstream.set_programs(self, programs)

    @property
    def findings(self) -> list[Finding]:
        """Each layout copy, and each input or output that is not declared as it was exported."""
        return [
            finding
            for method in self._methods.values()
            for finding in (*method.notices, *method.delegated_copies, *method.copies)
        ]

    def transform(
        self, passes: Any, compile_config: EdgeCompileConfig | None = None
    ) -> "LayoutProgramManager":
        return LayoutProgramManager(super().transform(passes, compile_config), self._fork())

    def to_backend(
        self, partitioner: Partitioner | dict[str, Partitioner]
    ) -> "LayoutProgramManager":
        methods = self._fork()
        given = (
            partitioner if isinstance(partitioner, dict) else dict.fromkeys(methods, partitioner)
        )
        partitioners = dict(given)
        programs = {name: self.exported_program(name) for name in methods}
        for name in methods.keys() & given.keys():
            partitioners[name] = methods[name].stand_in_for(given[name], is_last=True)
            programs[name] = methods[name].prepare(programs[name], partitioners[name])
        contiguous = copy.copy(self)
        _upstream.set_programs(contiguous, programs)
        return LayoutProgramManager(
            EdgeProgramManager.to_backend(contiguous, partitioners), methods
        )

    def to_executorch(
        self, config: ExecutorchBackendConfig | None = None
    ) -> ExecutorchProgramManager:
        config = config or ExecutorchBackendConfig()
        to_out_variants = config.to_out_var_pass
        # A pass in the config is not told its method. They come one by one, in this order.
        names, converted = (iter(_upstream.method_names(self)) for _ in range(2))

        def place_layout_copies(module: GraphModule) -> PassResult:
            name = next(names)
            program, method = self.exported_program(name), self._methods[name]
            if not config.passes and _fingerprint(module) == method.placed_in:
                return PassResult(module, False)
            write_backs = len(program.graph_signature.output_specs) - len(user_outputs(program))
            copies = place_in_graph(module, method.boundary, write_backs)
            if copies is not None:
                method.copies = copies
            return PassResult(module, copies is not None)

        def declare_and_convert(module: GraphModule) -> Any:
            declare_channels_last_3d(module)
            result = to_out_variants(module)
            if self._methods[next(converted)].has_layouts:
                extend_in_place_lifetimes(result.graph_module)
            return result

        passes = [*config.passes, place_layout_copies]
        ours = replace(config, passes=passes, to_out_var_pass=declare_and_convert)
        return super().to_executorch(ours)

    def _fork(self) -> dict[str, Method]:
        return {name: replace(method) for name, method in self._methods.items()}


def _fingerprint(module: GraphModule) -> int:
    """Changes with the graph's operators or wiring, as when a caller edits it in place."""
    nodes = module.graph.nodes
    return hash(tuple((n.target, str(n.all_input_nodes), str(n.kwargs)) for n in nodes))
