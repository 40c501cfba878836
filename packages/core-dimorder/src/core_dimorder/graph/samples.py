"""Seeded inputs for a graph, made from the values that its placeholders record."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node

from core_dimorder._upstream import pytree
from core_dimorder.graph.fake_tensors import example, tensor_of

Sizes = Mapping[Any, int]
Sample = dict[str, Any]

# How floats are drawn, and the bound on integers. The later ones suit a logarithm or an index.
_DRAWS = ((torch.randn, 256), (torch.rand, 2), (torch.rand, 1))
_STEPS = (1, -1, 2, -2, 8, -8, 32, -32)


def sizes_to_try(inputs: Sequence[Node]) -> list[Sizes]:
    """Values for the symbols in the sizes of `inputs`: the example's, then other legal ones."""
    values = [node.meta.get("val") for node in inputs]
    numbers = pytree.tree_leaves([list(v.shape) if isinstance(v, Tensor) else v for v in values])
    dynamic = [number.node for number in numbers if isinstance(number, SymInt)]
    if not dynamic:
        return [{}]
    env: Any = dynamic[0].shape_env
    symbols = sorted({symbol for each in dynamic for symbol in each.expr.free_symbols}, key=str)
    first = {symbol: example(env.create_symintnode(symbol, hint=None)) for symbol in symbols}
    second = dict(first)
    # Each moves by another step, so that a height and a width that were equal part.
    for place, symbol in enumerate(symbols, start=1):
        for size in (first[symbol] + place * step for step in _STEPS):
            guards = (guard.expr.subs(second | {symbol: size}) for guard in env.guards)
            is_legal = size > 1 and size in env.var_to_range[symbol]
            if is_legal and all(guard.free_symbols or guard for guard in guards):
                second[symbol] = size
                break
    return [first, second]


def samples(inputs: Sequence[Node], sizes: Sizes) -> Iterator[Sample]:
    """Values for `inputs` by name. Each sample is tamer than the last."""
    generator = torch.Generator().manual_seed(0)

    def settled(number: Any) -> Any:
        return int(number.node.expr.subs(sizes)) if isinstance(number, SymInt) else number

    def drawn(node: Node, floats: Any, bound: int) -> Any:
        if (like := tensor_of(node)) is None:
            return settled(node.meta.get("val"))
        shape, strides = (list(map(settled, each)) for each in (like.shape, like.stride()))
        span = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        if like.is_floating_point() or like.is_complex():
            memory = floats(span, generator=generator)
        else:
            bound = 2 if like.dtype == torch.bool else bound
            memory = torch.randint(bound, (span,), generator=generator, dtype=torch.uint8)
        return memory.to(like.dtype).as_strided(shape, strides)

    for floats, bound in _DRAWS:
        yield {node.name: drawn(node, floats, bound) for node in inputs}
