"""Find out what the steps on a frame do, by running them once on noise.

The gradient of a few pixels of the result shows which elements they read, and where the next pixel
reads. Least squares then gives each element's weight, and the whole result has to agree.
"""

import math
from collections.abc import Container
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from core_dimorder._upstream import ASSERT_METADATA, pytree
from core_dimorder.camera.steps import CLAMPS, SUMMED, Steps, is_marked
from core_dimorder.graph import (
    DEQUANTIZE,
    aliasing,
    dtype,
    is_cast,
    is_tensor,
    name_of,
    operand,
    shape,
)
from core_dimorder.graph.fake_tensors import example
from core_dimorder.rules.context import Context

# More bytes than this are probed in float32, which holds them well and halves the memory.
_MANY = 2**21
_TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-10}
# Each place gets a gradient of its own order of magnitude, so one backward pass serves all four.
_BITS_APART, _LEAST_BITS = 60, -90
_PIXELS_AT_A_TIME = 2**14


def expect(condition: object) -> None:
    if not condition:
        raise ValueError("these steps do something else")


class Probe:
    """`steps`, run on sources that lie one after the other in `memory`, from their `starts`."""

    def __init__(self, steps: Steps, context: Context) -> None:
        self._steps, self._context = steps, context
        self._shapes = [list(map(example, shape(source))) for source in steps.sources]
        self.starts = torch.tensor([0, *accumulate(map(math.prod, self._shapes))])
        is_bytes = all(dtype(n) == torch.uint8 or is_marked(n, SUMMED) for n in steps.sources)
        kind = torch.float32 if is_bytes and self.starts[-1] > _MANY else torch.float64
        self._memory = torch.empty(int(self.starts[-1]), dtype=kind)
        self._memory.uniform_(0, 255, generator=torch.Generator().manual_seed(0)).requires_grad_()
        #: The result as NHWC, with any clamps left out.
        self.image = self._run(self._memory, skips=CLAMPS)

    def _run(self, memory: Tensor, skips: Container[str] = ()) -> Tensor:
        steps, values = self._steps, dict[Node, Any]()
        parts = memory.split(self.starts.diff().tolist()) if steps.sources[1:] else [memory]
        for source, part, sizes in zip(steps.sources, parts, self._shapes, strict=True):
            is_written = self._context.is_written(source)
            values[source] = (part.clone() if is_written else part).view(sizes)
        for node in steps.nodes:
            values[node] = self._call(node, values, is_skipped=name_of(node) in skips)
            for each in values.keys() & node.all_input_nodes:
                if max(each.users) is node and each is not steps.result:
                    del values[each]
        return torch.permute(values[steps.result], (0, 2, 3, 1))

    def bounds(self) -> tuple[Tensor, Tensor] | None:
        """The least and the greatest value of each channel, if the steps clamp their result."""
        if not any(name_of(node) in CLAMPS for node in self._steps.nodes):
            return None
        memory, image = self._memory.detach(), self.image.detach()
        saturated = self._run((memory - 128) * 2**20)
        low, high = saturated.amin((0, 1, 2)), saturated.amax((0, 1, 2))
        reach = image.abs().max()
        expect((low < high).all() and (high - low).max() < 16 * reach)
        error = self._run(memory).sub_(image.clamp(low, high)).abs_().max()
        expect(error <= _TOLERANCES[memory.dtype] * reach)
        return low.double(), high.double()

    def _call(self, node: Node, values: dict[Node, Any], *, is_skipped: bool) -> Any:
        """`node` in the probe's own floats, whatever type it names."""

        def value_of(each: Node) -> Any:
            if each in values:
                return values[each]
            value: Any = self._context.constant(each)
            return value.detach().to(kind if value.is_floating_point() else value.dtype, copy=True)

        kind = self._memory.dtype
        if is_skipped or is_cast(node) or node.target is ASSERT_METADATA:
            x = value_of(operand(node))
            is_copy = is_tensor(node) and not aliasing.viewed_by(node)
            return x.clone() if is_copy and self._context.is_written(node) else x
        call: Any = map_arg((node.args, node.kwargs), value_of)
        args, kwargs = call
        if node.target is DEQUANTIZE:
            return (args[0] - args[2]) * args[1]
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        return pytree.tree_map_only(Tensor, lambda x: x.to(kind), result)

    def reads(self, *places: tuple[int, int], pixels: int = 1) -> list[Tensor]:
        """The indices in `memory` that so many `pixels` read, from each row and column on."""
        rows, columns = torch.tensor(places).T[..., None]
        picked = self.image[rows * 0, rows, columns + torch.arange(pixels)]
        orders = 2.0 ** (_LEAST_BITS + _BITS_APART * torch.arange(len(places))).view(-1, 1, 1)
        # Unlike factors, so that the weights in two channels do not cancel.
        factors = torch.empty_like(picked[0]).uniform_(1, 2, generator=torch.Generator())
        (gradient,) = torch.autograd.grad(picked, self._memory, orders * factors, retain_graph=True)
        (indices,) = gradient.nonzero().T
        labels = ((gradient[indices].abs().log2() - _LEAST_BITS) / _BITS_APART).round()
        found = [indices[labels == place] for place in range(len(places))]
        expect(len(set(map(len, found))) == 1 and len(indices))
        return found

    def fit(
        self, first: Tensor, down: Tensor, across: Tensor, repeats: Any = 1, pixels: int = 1
    ) -> tuple[Tensor, Tensor]:
        """The weight and the bias that make each run of `pixels` of the elements that it reads.

        Those lie at `first`, move `across` for the next run, and `down` after `repeats` rows.
        """
        memory, image = self._memory.detach(), self.image.detach()
        batch, height, width, channels = image.shape
        per_image = self.starts.diff()[torch.bucketize(first, self.starts, right=True) - 1] // batch
        along = first + torch.arange(width // pixels)[:, None] * across
        fitted, tolerance = None, 0.0
        for rows in torch.arange(batch * height).split(_PIXELS_AT_A_TIME // len(along) + 1):
            items, rows = rows[:, None] // height, rows[:, None] % height
            x = memory.take((items * per_image + rows // repeats * down)[:, None] + along)
            x, y = x.flatten(0, 1), image[items, rows].reshape(-1, pixels * channels)
            if fitted is None:
                expect(len(x) > 2 * len(first) + 2 and y.isfinite().all())
                with_ones = torch.cat([x, torch.full_like(x[:, :1], 255)], 1).double()
                fitted = torch.linalg.lstsq(with_ones, y.double()).solution
                tolerance = _TOLERANCES[memory.dtype] * float(y.abs().max())
                fitted[fitted.abs() * 255 < tolerance] = 0
            expected = torch.addmm(fitted[-1].to(x) * 255, x, fitted[:-1].to(x))
            expect((y - expected).abs().max() <= tolerance)
        assert fitted is not None
        return fitted[:-1].T, fitted[-1] * 255
