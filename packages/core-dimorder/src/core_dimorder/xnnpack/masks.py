"""Find the arithmetic on masks. No int8 scale holds minus infinity beside a score."""

import math

from torch.fx import GraphModule, Node

from core_dimorder.graph import arguments, is_cast, name_of, only_moves, reachable
from core_dimorder.graph.drafts import ModuleDraft

_STEPS = ("add", "sub", "rsub", "mul", "div", "masked_fill", "where", "triu", "tril", "log")
_FILLS = ("full", "full_like", "new_full", "fill", "scalar_tensor", "lift_fresh_copy")
# Models hide a score with this or a lower number. Swin's -100 is coarse in int8, but works.
_HIDES = -1e4


def masked_values(model: GraphModule) -> set[Node]:
    """The values that hold minus infinity, or that add a mask on the way to a softmax."""
    nodes, stored = model.graph.nodes, ModuleDraft(model, in_place=True).stored

    def least(node: Node) -> float:
        if (tensor := stored(node)) is not None:
            return tensor.min().item() if tensor.is_floating_point() and tensor.numel() else 0
        numbers = [each for each in arguments(node).values() if isinstance(each, int | float)]
        return min(numbers, default=0) if _passes_masks(node) else 0

    scores = [node.args[0] for node in nodes if name_of(node).endswith("softmax")]
    scores += filter(None, (arguments(node).get("attn_mask") for node in nodes))
    terms = reachable(scores, lambda node: node.all_input_nodes if _passes_masks(node) else ())
    # An input that is a term of the scores may be a mask, whatever it holds during calibration.
    masks = [node for node in terms if node.op == "placeholder" or least(node) <= _HIDES]
    masks += [node for node in nodes if least(node) == -math.inf]
    return set(reachable(masks, lambda node: filter(_passes_masks, node.users)))


def _passes_masks(node: Node) -> bool:
    return only_moves(node) or is_cast(node) or name_of(node) in (*_STEPS, *_FILLS)
