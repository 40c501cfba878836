"""Seeded random programs, from a camera's frame to an answer, for every backend's tests.

    frame -> front end -> convolution -> steps, some with a convolution between -> two heads
    field -> two steps and a head, side by side

The field is a second input of floats. Through it a step meets special values as they are, which a
convolution would have mixed. Print a program to see its steps.
"""

import copy
import random

import torch
from random_steps import FRAMES, FRONT_END, HEADS, STEPS, WRITES
from torch import nn

#: For each mode, the steps that its first seeds go through in order, with convolutions between.
#: So a few programs make every rule fire. Later seeds draw all their steps.
TOURS = {
    "fp32": list(STEPS),
    "fp16": [],
    "dynamic": ["bilinear", "expand", "reflect", "split", "softmax of channels", "layer norm"],
    "int8": [
        *("pad with zeros", "layer twice", "concat", "peaks", "resize", "grouped transposed"),
        *("instance norm", "squeeze and excite", "dilated pooling", "upsample and convolve"),
        *("flip before a linear layer", "branches"),
    ],
}
_PER_TOUR = 6
_MAX_ELEMENTS = 40_000


def tour(mode):
    """The seeds that together take all the steps of a mode's tour."""
    return range(-(-len(TOURS[mode]) // _PER_TOUR))


class Step(nn.Module):
    """A function with the numbers and layers that it draws, which are the same on every call."""

    def __init__(self, name, function, seed, dtype):
        super().__init__()
        self.name, self.function, self.seed, self.dtype = name, function, seed, dtype
        self.parts = nn.ModuleList()

    def forward(self, x, before=()):
        self.rng, self._used, self._before = random.Random(self.seed), 0, before
        try:
            return self.function(self, x)
        finally:
            del self.rng, self._used, self._before

    def pick(self, *options):
        return options[self.rng.randrange(len(options))]

    def int(self, least, most):
        return self.rng.randint(least, most)

    def earlier(self, x):
        """The first value of the program that has the shape of `x`."""
        return next(each for each in (*self._before, x) if each.shape[1:] == x.shape[1:])

    def layer(self, kind, *args, **options):
        """Its weights keep a signal at its size, so that the last layer still sees the frame."""
        if self._used == len(self.parts):
            layer = kind(*args, **options).requires_grad_(False).eval()
            for name, tensor in {} if kind is _Constant else layer.state_dict().items():
                if tensor.dim() > 1:
                    tensor.normal_(0, tensor[0].numel() ** -0.5)
                elif tensor.is_floating_point():
                    tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-1, 1)))
            self.parts.append(layer.to(self.dtype))
        self._used += 1
        return self.parts[self._used - 1]

    def constant(self, *shape):
        return self.layer(_Constant, shape).value

    def conv(self, x, channels=None, kernel=None, **options):
        channels, kernel = channels or self.pick(4, 8, 16), kernel or self.pick(1, 3)
        return self.layer(nn.Conv2d, x.shape[1], channels, kernel, padding=kernel // 2, **options)(
            x
        )

    def norm(self, kind, x, **options):
        return self.layer(kind, x.shape[1], **options)(x)


class _Constant(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.value = nn.Buffer(torch.randn(shape))


class Program(nn.Module):
    def __init__(self, trunk, heads, sides, inputs, mode):
        super().__init__()
        self.trunk, self.heads, self.sides = map(nn.ModuleList, (trunk, heads, sides))
        self.inputs, self.mode = inputs, mode
        self.eval()

    def forward(self, frame, field):
        values = [self.trunk[0](frame)]
        for step in self.trunk[1:]:
            values.append(step(values[-1], values[:-1]))
        answers = [head(values[-1]) for head in self.heads]
        return (*answers, *(s(field.clone() if s.name in WRITES else field) for s in self.sides))

    def export(self, model=None):
        """This program, or a `model` that was made of it."""
        batch = {0: torch.export.Dim.DYNAMIC(min=2, max=4)} if self.mode == "dynamic" else None
        inputs = copy.deepcopy(self.inputs)
        return torch.export.export(model or self, inputs, dynamic_shapes=(batch, batch))

    def quantized(self, quantizer, prepare):
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e  # It is slow to import.

        module = self.export(copy.deepcopy(self)).module(check_guards=False)
        prepared = prepare(module, quantizer)
        prepared(*copy.deepcopy(self.inputs))
        return convert_pt2e(prepared)

    def __repr__(self):
        trunk, heads, sides = ([step.name for step in steps] for steps in self.children())
        return f"{self.mode}: {' -> '.join(trunk)} -> {heads}, and on the field {sides}"


def random_program(seed, mode="fp32", steps=STEPS):
    """A `Program` of some of `steps`. "dynamic" has a batch of 2 to 4, and "int8" is in floats."""
    rng = random.Random(f"{mode} {seed}")
    torch.manual_seed(seed)
    dtype = torch.float16 if mode == "fp16" else torch.float32
    given = TOURS[mode][seed * _PER_TOUR :][:_PER_TOUR] if steps is STEPS else []

    def draw(table, count, first=0):
        """On a tour, the next entries of `table`."""
        names = list(table)
        if given:
            return [names[(first + seed * count + i) % len(names)] for i in range(count)]
        return rng.choices(names, k=count)

    def made(name, function):
        return Step(name, function, rng.random(), dtype)

    def then(name, function):
        """Add a step, unless its result is too small or too large for the next."""
        result = (step := made(name, function))(values[-1], values[:-1])
        if min(result.shape[2:]) >= 6 and result[0].numel() <= _MAX_ELEMENTS:
            trunk.append(step)
            values.append(result)

    def convolve(channels=None):
        """On a tour this also brings the image back to a size that suits every step."""
        stride = 2 if min(values[-1].shape[2:]) > 20 else 1
        then("conv", lambda s, x: s.conv(x, channels or (16 if given else None), stride=stride))

    (name,) = draw(FRAMES, 1, first=2 * (mode == "int8"))
    read, shape, is_bytes = FRAMES[name]
    batch = 3 if mode == "dynamic" else 1 if given else rng.choice([1, 1, 1, 2])
    frame = torch.randint(256, (batch, *shape), dtype=torch.uint8)
    frame = frame if is_bytes else (torch.randn(frame.shape) + 1000 * (name == "depth")).to(dtype)
    field = torch.randn(batch, rng.choice([4, 16, 32]), rng.randint(6, 9), rng.choice([7, 16, 18]))
    trunk = [made(name, read)]
    values = [trunk[0](frame)]
    for name in draw(FRONT_END, 2 if given else rng.randint(0, 3)):
        then(name, FRONT_END[name])
    if given:
        then("stem", lambda s, x: s.conv(x, 4, 3, stride=2))
    convolve()
    for name in given or draw(steps, rng.randint(1, 4)):
        then(name, steps[name])
        if given or rng.random() < 0.5:
            convolve()
        if given and min(values[-1].shape[2:]) < 12:
            then("enlarge", lambda s, x: s.conv(x.repeat(1, 1, 2, 2), 16))
    if values[-1].shape[1] < 3:
        convolve()

    def answer(name):
        """A head of its own gets a convolution of its own, as rules want one reader."""
        is_own = bool(given) or rng.random() < 0.7
        return made(name, lambda s, x: HEADS[name](s, s.conv(x, 4, 1) if is_own else x))

    heads = [answer(name) for name in draw(HEADS, 2, first=4 * (mode == "dynamic"))]
    sides = [made(name, steps[name]) for name in rng.choices(list(steps), k=2)]
    sides += [made(name, HEADS[name]) for name in rng.choices(list(HEADS))]
    program = Program(trunk, heads, sides, (frame, field.to(dtype)), mode)
    program(*copy.deepcopy(program.inputs))  # The first call makes the layers.
    return program
