"""Decompose the pads that Core ML would refuse, and pass by those that it takes.

pad(x, [1, 1, 1, 1, 1, 1], "reflect")  ->  y = pad(x, [1, 1, 1, 1, 0, 0], "reflect")
                                           cat([y[:, :, 1:2], y, y[:, :, -2:-1]], 2)
pad(x, [-1, 2])                        ->  pad(x[..., 1:], [0, 2])
pad(x, [0, n], "replicate")            ->  x[..., arange(size + n).clamp(0, size - 1)]
"""

from torch.fx import Node

from core_dimorder import Context, Refusal, Rewrite, rule
from core_dimorder.movement import MODES, Pad
from coreml_padfix.decompositions import decompose
from coreml_padfix.rules.obstacles import why_not_native, why_unholdable
from coreml_padfix.rules.repair import kept_out, repair
from coreml_padfix.rules.sizes import why_not_computable


def why_refused(pad: Pad) -> str | None:
    """Why no rule can bring `pad` to Core ML, or None."""
    return why_unholdable(pad) or why_not_computable(pad)


@rule("decompose-pad", *MODES)
def decompose_pad(node: Node, context: Context) -> Rewrite | Refusal | None:
    pad = Pad.of(node)
    assert pad is not None
    if obstacle := why_refused(pad):
        return Refusal(kept_out(node, obstacle))
    if (cause := why_not_native(pad)) is None:
        return None
    form = "as a gather" if pad.is_symbolic else "with slices and concats"
    return repair(node, f"{pad} rewritten {form}", cause, pad.through(decompose))
