"""Instance norm as means and products, which delegates have.

instance_norm(x)  ->  c * (rsqrt(mean(c * c) + eps) * weight) + bias,  with c = x centred
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import arguments, dtype, rank
from core_dimorder.rewrites.finite import FROM_A_NORM
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Refusal, Rewrite, Rule


def mean_of_pixels(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


def by_means(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mean: Callable[[Tensor], Tensor] = mean_of_pixels,
) -> Tensor:
    """A norm of an image or a matrix on its own statistics, with a weight and a bias along axis 1.

    A mean is rounded, and on a flat image that error is all that is left to normalize. So it is
    measured and taken off too. The variance is that of the centred values, since E[x^2] - E[x]^2
    cancels badly. The weight joins the small factor, so that it costs no pass over an image.
    """
    if x.dim() == 4:
        weight, bias = (t if t is None else t.view(1, -1, 1, 1) for t in (weight, bias))
    rough = x - mean(x)
    error = mean(rough)
    if error.dim() == 4 and error.shape[2:] == (1, 1):  # It can join the bias, which saves a pass.
        factor = torch.rsqrt((mean(rough * rough) - error * error).abs() + eps)
        factor = factor if weight is None else factor * weight
        return rough * factor - (error * factor if bias is None else error * factor - bias)
    centred = rough - error
    factor = torch.rsqrt(mean(centred * centred) + eps)
    result = centred * (factor if weight is None else factor * weight)
    return result if bias is None else result + bias


def check(
    node: Node, context: Context, mean: Callable[[Tensor], Tensor] = mean_of_pixels
) -> Rewrite | Refusal | None:
    given = arguments(node)
    x, weight, bias = given["input"], given["weight"], given["bias"]
    if not given["use_input_stats"] or context.is_constant(node):
        return None
    if given["running_mean"] is not None or given["running_var"] is not None:
        return Refusal("left as it is: it updates its running statistics")
    if any(dtype(each) != torch.float32 for each in node.all_input_nodes):
        return Refusal("left as it is: its squares could overflow in any type but float32")
    if rank(x) != 4:
        return Refusal(f"left as it is: delegates average images, and this has rank {rank(x)}")
    replacement = partial(by_means, x, weight, bias, given["eps"], mean)
    return Rewrite("rewritten as means and products", {node: replacement}, custom=FROM_A_NORM)


INSTANCE_NORM = Rule("instance-norm", {torch.ops.aten.instance_norm.default}, check)
