"""Feed a random program special values, and say how far another form of it is from eager.

A right form may round otherwise, and a norm, a threshold or a label can amplify that. So an error
is held against what rounding does to eager itself, which runs again with noise in its arithmetic.
"""

import contextlib
import copy
import math
import re

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

# For each mode, the noise in one operator's result, and an error that passes unexamined.
_PRECISIONS = {"fp32": (2e-6, 1e-4), "fp16": (1e-3, 5e-3), "int8": (0.02, 0.04)}
_MARGIN = 4
_LAYERS = re.compile("conv|linear|(batch|instance|group|layer)_norm")
_ROUNDS = re.compile(
    "conv|linear|norm|matmul|mean|sum$|avg_pool|interpolate|upsample_bi|softmax|attention"
    "|add|sub|mul|div|sigmoid|tanh|swish|silu|gelu|dequantize"
)


def _sprinkled(x, *values):
    """Each of `values` at a few places, and the first along a whole row as well."""
    x = x.clone()
    for value in values:
        x.view(-1)[torch.randint(x.numel(), (3,))] = value
    x.view(-1, x.shape[-1])[2] = values[0]
    return x


# Each takes an ordinary input. Bytes get the second function.
_KINDS = {
    "ordinary": (lambda x: x, lambda x: x),
    "ties": (lambda x: x.round().clamp(-1, 1), lambda x: x // 128 * 255),
    "saturation": (lambda x: x * 30, lambda x: (x > 20).byte() * 255),
    "signed zeros": (lambda x: x * 0, torch.zeros_like),
    "flat": (lambda x: torch.full_like(x, 255), lambda x: torch.full_like(x, 255)),
    "large mean": (lambda x: x + 1000, lambda x: x // 64 + 250),
    "infinities": (lambda x: _sprinkled(x, -math.inf, math.inf), lambda x: x),
    "NaN": (lambda x: _sprinkled(x, math.nan), lambda x: x),
    "flushed denormals": (lambda x: x.relu(), lambda x: x // 128),
}


def special_inputs(program, mode):
    """Each kind of special value, as arguments of `program`. int8 gets only what it has seen."""
    torch.manual_seed(0)
    inputs = {
        kind: tuple(functions[x.dtype == torch.uint8](x.contiguous()) for x in program.inputs)
        for kind, functions in _KINDS.items()
        if mode != "int8" or kind == "ordinary"
    }
    if mode == "dynamic":
        inputs["another batch"] = tuple(x[1:] for x in inputs["ordinary"])
    return inputs


def assert_keeps_the_numbers(rewritten, program, quantized=None):
    """`rewritten` computes what `program` does, or its `quantized` form, on all special values."""
    is_float = program.mode == "int8" and quantized is None
    mode = "fp32" if is_float else program.mode
    found = excesses(rewritten, quantized or program, special_inputs(program, mode), mode)
    assert {place: excess for place, excess in found.items() if excess > 1} == {}, program


def excesses(run, model, inputs, mode):
    """For each kind of input and each output, the error of `run` over what rounding explains.

    Above 1 is wrong. A rule may take a layer's result for finite, so what is computed from one
    that is not finite is left out.
    """
    noise, tolerance = _PRECISIONS.get(mode, _PRECISIONS["fp32"])
    found = {}
    for kind, given in inputs.items():
        with torch.no_grad(), _flushing(kind == "flushed denormals"):
            with _Overflows() as overflows:
                expected = tree_leaves(model(*copy.deepcopy(given)))
            actual = tree_leaves(run(*copy.deepcopy(given)))[-len(expected) :]
        errors = [_error(*pair) for pair in zip(actual, expected, strict=True)]
        allowed = [torch.full((2,), tolerance)] * len(errors)
        for seed in range(4) if any(error[0] > tolerance for error in errors) else ():
            with torch.no_grad(), _Noise(seed // 2, noise * (-1) ** seed):
                noisy = tree_leaves(model(*copy.deepcopy(given)))
            spreads = (_MARGIN * _error(*pair) for pair in zip(noisy, expected, strict=True))
            allowed = list(map(torch.maximum, allowed, spreads))
        for index, value in enumerate(expected):
            if not overflows.follows(value):
                found[kind, index] = float((errors[index] / allowed[index]).max())
    return found


def _error(actual, expected):
    """The largest and the mean error. It is relative for floats, and 1 for any other difference."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return torch.full((2,), math.inf)
    errors = ((actual != expected) & ~(actual.isnan() & expected.isnan())).double()
    if expected.is_floating_point():
        sizes = expected.double().abs().nan_to_num(0, 0)
        distances = (actual.double() - expected).abs() / (sizes + sizes.mean() + 0.1)
        errors *= distances.nan_to_num(1).clamp(max=1)
    return torch.stack([errors.max(), errors.mean()]).float()


@contextlib.contextmanager
def _flushing(is_on):
    torch.set_flush_denormal(is_on)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _floats(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_floating_point()]


class _Noise(TorchFunctionMode):
    """Disturbs each rounded result but whole numbers, so that saturated values stay tied.

    Layers compute in float64 too, which shows what eager's own sums lose.
    """

    def __init__(self, seed, size):
        super().__init__()
        self._generator, self._size = torch.Generator().manual_seed(seed), size

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if _LAYERS.search(name):
            wide, options = tree_map_only(torch.Tensor, torch.Tensor.double, (args, kwargs))
            result = function(*wide, **options).to(args[0].dtype)
        else:
            result = function(*args, **kwargs)
        for x in _floats(result) if _ROUNDS.search(name) else ():
            sizes = x.double().abs().nan_to_num(0, 0)
            noise = torch.rand(x.shape, generator=self._generator) * 2 - 1
            x += (noise * (sizes + sizes.mean()) * self._size).masked_fill(x == x.round(), 0)
        return result


class _Overflows(TorchFunctionMode):
    """Follows, by their memory, the values that are computed from a layer's infinity or NaN."""

    def __init__(self):
        super().__init__()
        self._sources, self._followers = {}, {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_write = re.search("[^_]_$|^__(setitem|i)", function.__name__)
        results = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        read = set(map(_memory, operands))
        if read & {*self._sources, *self._followers}:
            made = operands[:1] if is_write else [x for x in results if _memory(x) not in read]
            self._followers |= {_memory(x): x for x in made}
        elif _LAYERS.search(function.__name__) and not result.isfinite().all():
            self._sources[_memory(result)] = result
        return result

    def follows(self, value):
        return _memory(value) in self._followers


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()
