"""PyTorch's own operator samples, in channels_last. A long sweep.

The promise is conditional, so an operator is skipped if stock cannot run it contiguous either.
"""

import itertools

import pytest
import torch
from dimorder_harness import Calls, fails, image, last, lower, lower_on_stock
from torch.utils._pytree import tree_flatten, tree_unflatten

pytestmark = pytest.mark.sweep

# Each sample has run in eager, so a failure to export it is not the test's.
TOOLS = ("executorch", "core_dimorder", "torch.export")


def pytest_generate_tests(metafunc):
    # The table takes seconds to import, so only a run that asks for the sweep builds it.
    operators = []
    if metafunc.config.getoption("markexpr").startswith("sweep"):
        from torch.testing._internal.common_methods_invocations import op_db

        # The result of an empty* operator is whatever the memory held.
        operators = [op for op in op_db if "empty" not in op.name]
        operators = [op for op in operators if torch.float32 in op.supported_dtypes("cpu")]
    metafunc.parametrize("op", operators, ids=lambda op: op.full_name)


@pytest.fixture(scope="module", autouse=True)
def warm():
    """Pay for lazy imports once, and not in every fork. If this fails, so would all."""
    model, x = torch.nn.ReLU(), image()
    lower(model, x).assert_matches(model, (x,))
    lower_on_stock(model, x.contiguous()).assert_matches(model, (x,))


def as_image(tensor):
    """A sample of lower rank, repeated along new leading axes."""
    return tensor.expand(*(2, 3, 4, 5)[: max(4 - tensor.dim(), 0)], *tensor.shape).contiguous()


def image_sample(op):
    """The model and inputs of the last small sample that has, or can be given, a real layout."""
    samples = itertools.islice(op.sample_inputs("cpu", torch.float32), 40)
    candidates = []
    for sample in samples:
        leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        if slots and all(leaves[slot].layout == torch.strided for slot in slots):
            candidates.append((leaves[slots[0]].dim() in (4, 5), leaves, spec, slots))
    for _, leaves, spec, slots in sorted(candidates, key=lambda c: c[0])[::-1]:

        def call(*tensors, leaves=leaves, spec=spec, slots=slots):
            given = dict(zip(slots, tensors, strict=True))
            first, args, kwargs = tree_unflatten([given.get(*p) for p in enumerate(leaves)], spec)
            return op(first, *args, **kwargs)

        shape = leaves[slots[0]].shape
        tensors = [leaves[slot] for slot in slots]
        inputs = [as_image(t) if t.shape == shape else t.contiguous() for t in tensors]
        if inputs[0].dim() > 5 or last(inputs[0]).is_contiguous():
            continue
        try:
            call(*(t.clone() for t in in_channels_last(inputs)))
        except Exception:
            continue
        return Calls(call), inputs
    pytest.skip("no sample that channels_last applies to")


def in_channels_last(tensors):
    return [last(tensor) if tensor.dim() in (4, 5) else tensor for tensor in tensors]


def test_an_operator_that_runs_contiguous_runs_in_channels_last(op):
    model, plain = image_sample(op)
    inputs = in_channels_last(plain)
    tolerance = {"atol": 1e-3, "rtol": 1e-3}
    if not fails(lambda: lower(model, *inputs).assert_matches(model, inputs, **tolerance), TOOLS):
        return
    assert fails(
        lambda: lower_on_stock(model, *plain).assert_matches(model, plain, **tolerance), TOOLS
    ), "right on stock when contiguous, and not in channels_last"
    pytest.skip("stock cannot run it contiguous")
