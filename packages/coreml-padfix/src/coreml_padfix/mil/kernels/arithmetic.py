"""Elementwise operators, reductions, norms and matrix products."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(x, y)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, keep_dims: Tensor, axes: Tensor | None = None) -> Tensor:
        dims = list(range(x.dim())) if axes is None else axes.reshape(-1).tolist()
        return function(x, dim=dims, keepdim=bool(keep_dims))

    return reduce


def _arg_reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis, keep_dims, output_dtype=None: function(x, int(axis), bool(keep_dims))


def _product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    return torch.as_tensor(x.numpy().prod(tuple(dim), keepdims=keepdim))


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


def layer_norm(
    x: Tensor,
    axes: Tensor,
    epsilon: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
) -> Tensor:
    dims = (axes % x.dim()).tolist()
    shape = [size if axis in dims else 1 for axis, size in enumerate(x.shape)]
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    x = (x - mean) * torch.rsqrt(variance + epsilon)
    x = x if gamma is None else x * gamma.reshape(shape)
    return x if beta is None else x + beta.reshape(shape)


def instance_norm(
    x: Tensor, epsilon: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None
) -> Tensor:
    x = layer_norm(x, torch.arange(2, x.dim()), epsilon)
    x = x if gamma is None else x * _per_channel(gamma, x)
    return x if beta is None else x + _per_channel(beta, x)


def gelu(x: Tensor, mode: str = "EXACT") -> Tensor:
    if mode == "SIGMOID_APPROXIMATION":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate="none" if mode == "EXACT" else "tanh")


def matmul(x: Tensor, y: Tensor, transpose_x: Tensor, transpose_y: Tensor) -> Tensor:
    x = x.mT if transpose_x and x.dim() > 1 else x
    y = y.mT if transpose_y and y.dim() > 1 else y
    return x @ y


def cumsum(x: Tensor, axis: Tensor, exclusive: Tensor, reverse: Tensor) -> Tensor:
    dim = int(axis)
    total = x.flip(dim).cumsum(dim).flip(dim) if reverse else x.cumsum(dim)
    return total - x if exclusive else total


def topk(
    x: Tensor, k: Tensor, axis: Tensor, ascending: Tensor, return_indices: Tensor | bool = True
) -> list[Tensor]:
    best, indices = x.topk(int(k), int(axis), largest=not ascending)
    return [best, indices] if return_indices else [best]


_SAME_NAME_UNARY = (
    *("abs", "acos", "asin", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "exp2", "floor"),
    *("logical_not", "relu", "sigmoid", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh"),
)
_SAME_NAME_BINARY = (
    *("add", "greater", "greater_equal", "less", "less_equal", "logical_and", "logical_or"),
    *("logical_xor", "maximum", "minimum", "mul", "not_equal", "pow", "sub"),
)

KERNELS: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(torch, name)) for name in _SAME_NAME_UNARY},
    **{name: _unary(getattr(F, name)) for name in ("relu6", "silu", "softplus", "softsign")},
    **{name: _binary(getattr(torch, name)) for name in _SAME_NAME_BINARY},
    "equal": _binary(torch.eq),
    "floor_div": _binary(torch.floor_divide),
    # On a Mac the result has the sign of `x`, though coremltools folds constants as Python does.
    "mod": _binary(torch.fmod),
    "real_div": _binary(torch.true_divide),
    "round": _unary(torch.round),
    "cast": lambda x, dtype: x,
    "clip": lambda x, alpha, beta: x.clamp(alpha, beta),
    "elu": lambda x, alpha: F.elu(x, float(alpha)),
    "gelu": gelu,
    "inverse": lambda x, epsilon: 1 / (x + epsilon),
    "leaky_relu": lambda x, alpha: F.leaky_relu(x, float(alpha)),
    "linear_activation": lambda x, alpha, beta: alpha * x + beta,
    "log": lambda x, epsilon: torch.log(x + epsilon),
    "prelu": lambda x, alpha: F.prelu(x, alpha),
    "rsqrt": lambda x, epsilon: torch.rsqrt(x + epsilon),
    "select": lambda cond, a, b: torch.where(cond.bool(), a, b),
    "sigmoid_hard": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "softmax": lambda x, axis: x.softmax(int(axis)),
    "softplus_parametric": lambda x, alpha, beta: (
        _per_channel(alpha, x) * F.softplus(_per_channel(beta, x) * x)
    ),
    "threshold": lambda x, alpha: x.maximum(alpha),
    "thresholded_relu": lambda x, alpha: x * (x >= alpha),
    "argsort": lambda x, axis, ascending: x.argsort(dim=int(axis), descending=not ascending),
    "cumsum": cumsum,
    "reduce_argmax": _arg_reduction(torch.argmax),
    "reduce_argmin": _arg_reduction(torch.argmin),
    "reduce_l2_norm": _reduction(torch.linalg.vector_norm),
    "reduce_log_sum_exp": _reduction(torch.logsumexp),
    "reduce_max": _reduction(torch.amax),
    "reduce_mean": _reduction(lambda x, **axes: x.float().mean(**axes)),
    "reduce_min": _reduction(torch.amin),
    "reduce_prod": _reduction(_product),
    "reduce_sum": _reduction(torch.sum),
    "topk": topk,
    "batch_norm": lambda x, mean, variance, epsilon, gamma=None, beta=None: F.batch_norm(
        x, mean, variance, gamma, beta, eps=float(epsilon)
    ),
    "instance_norm": instance_norm,
    "layer_norm": layer_norm,
    # MIL has one contraction, whatever letters `equation` spells it with.
    "einsum": lambda values, equation: torch.einsum("...chw,...whu->...chu", *values),
    "linear": lambda x, weight, bias=None: F.linear(x, weight, bias),
    "matmul": matmul,
    "scaled_dot_product_attention": lambda query, key, value, attn_mask=None: (
        F.scaled_dot_product_attention(query, key, value, attn_mask)
    ),
}
