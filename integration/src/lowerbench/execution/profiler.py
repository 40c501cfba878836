"""Time each operator with ExecuTorch's own profiler."""

import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
from executorch.exir.delegate import executorch_call_delegate
from executorch.runtime import Runtime
from msgspec.structs import replace
from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder.graph import all_nodes, operator_of
from lowerbench._upstream import schema_name
from lowerbench.inspection.costs import placed
from lowerbench.inspection.places import locate
from lowerbench.inspection.pte import Pte
from lowerbench.report.format import Timed

_RUNS = 5
_MOVING_KERNELS = {
    *("_to_dim_order_copy", "_clone_dim_order", "clone", "copy", "cat", "flip", "roll"),
    *("alias_copy", "expand_copy", "permute_copy", "select_copy", "slice_copy", "squeeze_copy"),
    *("split_with_sizes_copy", "transpose_copy", "unsqueeze_copy", "view_copy", "repeat"),
    *("index", "index_select", "gather", "pixel_shuffle", "pixel_unshuffle", "constant_pad_nd"),
    *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
}
# XNNPACK's events have only its own names for operators, here by their first words.
_MOVING_IN_XNNPACK = (
    *("Transpose", "Copy", "Constant Pad", "Slice", "Static Reshape"),
    *("Depth To Space", "Space To Depth"),
)
_WEIGHTED = {"convolution", "linear", "addmm", "mm"}
_OPERATORS_OF = {
    ("Convolution", "Deconvolution", "Fully Connected", "Dynamic Fully"): _WEIGHTED,
    ("Batch Matrix",): {"bmm"},
    ("Max Pooling",): {"max_pool2d", "max_pool2d_with_indices"},
    ("Average Pooling",): {"avg_pool2d"},
    ("Resize Bilinear",): {"upsample_bilinear2d"},
    ("Constant Pad",): {"constant_pad_nd"},
    ("Slice",): {"slice_copy"},
    ("Softmax",): {"_softmax"},
    ("Sigmoid",): {"sigmoid"},
    ("GELU", "ApproxGELU"): {"gelu"},
    ("Mean",): {"mean"},
    ("Add",): {"add"},
    ("Subtract",): {"sub"},
    ("Multiply",): {"mul"},
    ("Divide",): {"div"},
}


class Site(NamedTuple):
    """An instruction, and for a delegate call the operators inside it. Their times are 0."""

    step: Timed
    inside: Sequence[Timed] = ()


def sites(program: ExportedProgram) -> dict[int, Site]:
    """By instruction. The emitter leaves each instruction's number in its node's debug handle."""
    found = {}
    for node in all_nodes(program.graph_module):
        if node.target is executorch_call_delegate:
            lowered = getattr(node.graph.owning_module, str(node.all_input_nodes[0].target))
            inside = filter(operator_of, lowered.original_module.graph.nodes)
            step = _kernel(lowered.backend_id, True)
            found[node.meta["debug_handle"]] = Site(step, [_step(n, True) for n in inside])
        elif operator_of(node) and "debug_handle" in node.meta:
            found[node.meta["debug_handle"]] = Site(_step(node, False))
    return found


def file_sites(pte: Pte) -> dict[int, Site]:
    """A file has names, and no places."""
    found = {position: Site(_kernel(call.name)) for position, call in pte.kernel_calls.items()}
    for position, call in pte.delegate_calls.items():
        found[position] = Site(_kernel(call.backend, True))
    return found


def profile(
    pte: bytes, name: str, arguments: Sequence[Any], places: Mapping[int, Site]
) -> list[Timed]:
    """The median time of each step, in the order of execution; none if the runtime cannot tell."""
    program = Runtime.get().load_program(pte, enable_etdump=True, debug_buffer_size=0)
    method = program.load_method(name)
    for _ in range(_RUNS):
        method.execute(arguments)
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder, "etdump")
        program.write_etdump_result_to_file(str(dump), str(Path(folder, "tensors")))
        if not dump.exists():
            return []
        runs = deserialize_from_etdump_flatcc(dump.read_bytes()).run_data[-_RUNS:]
    steps = [list(_steps(run.events or (), places)) for run in runs]
    return [
        replace(same[0], ms=statistics.median(step.ms for step in same))
        for same in zip(*steps, strict=False)
    ]


def _step(node: Node, delegated: bool) -> Timed:
    return placed(_kernel(schema_name(node), delegated), locate(node))


def _kernel(name: str, delegated: bool = False) -> Timed:
    moves = name.partition("::")[2] in _MOVING_KERNELS
    return Timed(operator=name.replace("::", "."), ms=0.0, delegated=delegated, moves_data=moves)


def _steps(events: Sequence[Any], places: Mapping[int, Site]) -> Iterator[Timed]:
    """A delegate's own events come before that of its call."""
    inner: list[tuple[str, float]] = []
    for event in filter(None, (event.profile_event for event in events)):
        ms = (event.end_time - event.start_time) / 1e6
        if event.delegate_debug_id_str:
            inner.append((event.delegate_debug_id_str.rpartition(" #")[0], ms))
        elif event.name in ("OPERATOR_CALL", "DELEGATE_CALL"):
            site = places.get(event.instruction_id)
            if site and inner:
                yield from _placed(inner, site.inside)
            elif site:
                yield replace(site.step, ms=ms)
            inner = []


def _placed(events: Sequence[tuple[str, float]], inside: Sequence[Timed]) -> list[Timed]:
    """Pair events with operators of their kind, in order, if there are equally many of both."""
    steps = [
        Timed(operator=name, ms=ms, delegated=True, moves_data=name.startswith(_MOVING_IN_XNNPACK))
        for name, ms in events
    ]
    for words, names in _OPERATORS_OF.items():
        positions = [n for n, step in enumerate(steps) if step.operator.startswith(words)]
        origins = [one for one in inside if one.operator.rpartition(".")[2] in names]
        if len(positions) == len(origins):
            for n, origin in zip(positions, origins, strict=True):
                steps[n] = placed(steps[n], origin)
    return steps
