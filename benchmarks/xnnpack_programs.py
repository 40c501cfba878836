"""Lower the benchmarks' models for XNNPACK, each once, and time programs against each other."""

import time
from functools import cache
from itertools import count, takewhile
from typing import NamedTuple

import torch
from against_stock import planned_bytes
from dimorder_harness import last
from executorch import exir
from executorch.runtime import Runtime
from xnnpack_lowering import StockPartitioner, StockQuantizer, quantize
from xnnpack_models import build, dynamic_shapes

import core_dimorder
from core_dimorder.xnnpack import XnnpackPartitioner, XNNPACKQuantizer

# A fast model gets more rounds, until its race has taken this many seconds.
ROUNDS, SECONDS = 6, 2
# Stock's int8 programs do not run. The causes are a pad before a float operator, a convolution that
# is called twice, and a computed kernel.
NO_INT8_BASELINE = {"swin_t", "flip_averaging", "sharpening"}


class TimedPartitioner(XnnpackPartitioner):
    def rewrite(self, program):
        start = time.process_time()
        result = super().rewrite(program)
        self.seconds = time.process_time() - start
        return result


class Program(NamedTuple):
    pte: bytes
    planned_bytes: int
    seconds: float
    seconds_in_rules: float


def lower(model, x, side, form, shapes=None):
    """`side` is "stock" or "ours", and `form` is "fp32", "int8" or "channels_last"."""
    if form == "int8":
        quantizer = XNNPACKQuantizer() if side == "ours" else StockQuantizer()
        model = quantize(model, x, quantizer=quantizer)
    if form == "channels_last":
        model, x = model.to(memory_format=torch.channels_last), last(x)
    program = torch.export.export(model, (x,), dynamic_shapes=shapes)
    entry = (core_dimorder if side == "ours" else exir).to_edge_transform_and_lower
    partitioner = TimedPartitioner() if side == "ours" else StockPartitioner()
    start = time.process_time()
    pte = entry(program, partitioner=[partitioner]).to_executorch()
    seconds = time.process_time() - start
    return Program(pte.buffer, planned_bytes(pte), seconds, getattr(partitioner, "seconds", 0))


@cache
def lowered(name, side, form):
    return lower(*build(name), side, form, dynamic_shapes(name))


def load(pte):
    program = Runtime.get().load_program(pte)
    method = program.load_method("forward")
    return lambda x, alive=program: method.execute(x if isinstance(x, list) else [x])


def race(sides, clock):
    """The shortest time of each side, over rounds that run them all.

    Each runs twice in a row, as an app's model does, so that each finds its own data in the caches.
    """
    times = {side: [] for side in sides}
    end = clock() + SECONDS
    for _ in takewhile(lambda index: index < ROUNDS or clock() < end, count()):
        for side, (run, x) in sides.items():
            run(x)
            start = clock()
            run(x)
            times[side].append(clock() - start)
    return {side: min(each) for side, each in times.items()}
