"""Whether rewrites have changed what a graph computes, by running it before and after.

A right rewrite may round differently. A network can amplify that, and a label or a quantized value
turns it into a whole step at a near-tie. So a difference is held against what rounding does to the
graph as it was: that graph runs again, with a little noise in each operator's result.
"""

import contextlib
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from core_dimorder._upstream import pytree
from core_dimorder.graph import aliasing
from core_dimorder.graph.drafts import Draft
from core_dimorder.graph.running import run
from core_dimorder.graph.samples import Sample, samples, sizes_to_try

# A smaller relative error passes unexamined. Right rewrites in float32 stay near 1e-6.
_TOLERANCE = 5e-5
# The noise in float32, which is well above its rounding. A narrower type gets its own epsilon.
_NOISE = 4e-6
# Each seed with both signs, so that one of the two runs crosses any near-tie.
_NOISY_RUNS = ((1, 1), (1, -1), (2, 1), (2, -1))
_MARGIN = 4
# Large results are handled in pieces of this many elements, to bound the memory.
_PIECE = 2**20

Results = Mapping[str, Any]


class Reference:
    """A graph before some rewrites, with the tensors that it stores."""

    def __init__(self, root: GraphModule, state: Mapping[str, Tensor]) -> None:
        self._root, self._state = root, dict(state)
        #: Why the graph cannot be run here, once `difference` has found that.
        self.obstacle: str | None = None

    def difference(self, draft: Draft) -> str | None:
        """How the results of `draft` differ from this graph's, if by more than rounding."""
        for sample, expected in self._runs:
            try:
                found = run(draft.root, sample | draft.state_by_name())
            except NotImplementedError as error:
                self.obstacle = _cause(error)
                return None
            except Exception as error:
                return f"the graph then fails with {_cause(error)}"
            errors = _errors(found, expected)
            unexplained = {name: e for name, e in errors.items() if e[0] > _TOLERANCE}
            noisy_runs = self._noisy_runs(sample)
            while unexplained and (noisy := next(noisy_runs, None)):
                for name, noise in _errors(noisy, expected).items():
                    if name in unexplained and (errors[name] <= _MARGIN * noise).all():
                        del unexplained[name]
            for name, (largest, _) in unexplained.items():
                return f"it changes {name}, by a relative error of {largest:.2g}"
        return None

    @cached_property
    def _runs(self) -> list[tuple[Sample, Results]]:
        """For each size, the samples that run, up to the first whose results hold no NaN."""
        inputs = self._root.graph.find_nodes(op="placeholder")
        inputs = [node for node in inputs if node.name not in self._state]
        runs, failure = list[tuple[Sample, Results]](), None
        for sizes in sizes_to_try(inputs):
            for sample in samples(inputs, sizes):
                try:
                    results = run(self._root, sample | self._state)
                    tensors = [each for each in results.values() if isinstance(each, Tensor)]
                    has_nan = any(each.isnan().any() for each in tensors)
                except Exception as error:
                    failure = failure or _cause(error)
                    continue
                runs.append((sample, results))
                if not has_nan:
                    break
        self.obstacle = None if runs else failure
        return runs

    def _noisy_runs(self, sample: Sample) -> Iterator[Results]:
        for seed, sign in _NOISY_RUNS:
            disturb = partial(_disturb, torch.Generator().manual_seed(seed), sign)
            with contextlib.suppress(IndexError, RuntimeError):
                yield run(self._root, sample | self._state, disturb)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _disturb(generator: torch.Generator, sign: int, node: Node, result: Any) -> None:
    """Add noise to the floats that `node` has computed. Whole numbers are taken to be exact."""
    for value in () if aliasing.viewed_by(node) else pytree.tree_leaves(result):
        if isinstance(value, Tensor) and value.is_floating_point():
            noise = torch.empty_like(value).uniform_(-1, 1, generator=generator)
            noise *= value.abs().add_(_typical(value))
            noise.masked_fill_(value == value.round(), 0)
            value.add_(noise, alpha=sign * max(_NOISE, torch.finfo(value.dtype).eps))


def _typical(value: Tensor) -> float:
    """The median magnitude, which a few huge values or a mask of zeros does not move."""
    step = value.numel() // 10_000 | 1
    some = value.take(torch.arange(0, value.numel(), step)).double().abs()
    some = some[some.isfinite() & (some > 0)]
    return some.median().item() if len(some) else 0.0


def _errors(found: Results, expected: Results) -> dict[str, Tensor]:
    """The largest and the mean relative error of each result. They are 1 if nothing is alike."""
    return {name: _error(found.get(name), expected.get(name)) for name in {**expected, **found}}


def _error(found: Any, expected: Any) -> Tensor:
    if found is None or expected is None or isinstance(expected, str):
        return torch.full((2,), float(found is not expected))
    found, expected = torch.as_tensor(found), torch.as_tensor(expected)
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return torch.ones(2)
    if torch.equal(found, expected):
        return torch.zeros(2)
    if expected.is_complex():
        found, expected = torch.view_as_real(found), torch.view_as_real(expected)
    typical, largest, total = _typical(expected), 0.0, 0.0
    for pair in zip(found.flatten().split(_PIECE), expected.flatten().split(_PIECE), strict=True):
        new, old = (piece.double() for piece in pair)
        errors = ((new - old).abs() / (old.abs() + typical)).nan_to_num(1).clamp(max=1)
        errors[(new == old) | (new.isnan() & old.isnan())] = 0
        largest, total = max(largest, errors.max().item()), total + errors.sum().item()
    return torch.tensor([largest, total / expected.numel()])
