"""The strides that eager gives a program's outputs, which are not always the recorded ones.

Export works strides out from its own model of each kernel. That model differs from the kernels on
a batch of one whose channels are innermost, and on 3-D convolutions, among others.
"""

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from core_dimorder.graph import all_nodes, is_tensor, tensor_of
from core_dimorder.graph.drafts import ProgramDraft
from core_dimorder.graph.running import run
from core_dimorder.graph.samples import samples, sizes_to_try
from core_dimorder.layout.boundary import user_inputs, user_outputs
from core_dimorder.layout.strides import fitting_layouts, is_plain


def eager_outputs(program: ExportedProgram) -> list[Tensor | None]:
    """A tensor with the strides of each of the user's outputs, or None for any other output.

    The program runs once on seeded inputs, and only if strides are in doubt. If it cannot run
    here, as when an operator has a kernel only on the device, the recorded strides stand.
    """
    recorded = [tensor_of(node) for node in user_outputs(program)]
    values = filter(is_tensor, all_nodes(program.graph_module))
    has_images = any(value is not None and value.dim() in (4, 5) for value in recorded)
    if not has_images or all(is_plain(node.meta["val"]) for node in values):
        return recorded
    inputs, state = user_inputs(program), ProgramDraft(program, in_place=True).state_by_name()
    specs = enumerate(program.graph_signature.output_specs)
    names = [f"output {index}" for index, spec in specs if spec.kind is OutputKind.USER_OUTPUT]
    for sample in samples(inputs, sizes_to_try(inputs)[0]):
        try:
            results = map(run(program.graph_module, sample | state).__getitem__, names)
        except Exception:
            continue
        # Sizes of 1 in the example say nothing of the layout at other sizes.
        return [
            old
            if old is None or len(fitting_layouts(new)) > len(fitting_layouts(old)) == 1
            else new
            for old, new in zip(recorded, results, strict=True)
        ]
    return recorded
