"""core_dimorder.xnnpack: latency beside stock and ONNX Runtime, and its share of lowering time."""

import io
import statistics
import time
from functools import cache
from itertools import count, takewhile

import onnxruntime
import pytest
import torch
from dimorder_harness import Calls, export, last
from executorch import exir
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime
from xnnpack_lowering import StockPartitioner, StockQuantizer, error, quantize
from xnnpack_models import MODELS, SMALL_MODELS, build

from core_dimorder import to_edge_transform_and_lower
from core_dimorder.xnnpack import XnnpackPartitioner, XNNPACKQuantizer

# A fast model gets more rounds, until its race has taken this many seconds.
ROUNDS, SECONDS = 9, 4
# Stock cannot lower these models in channels_last, so that row is over its contiguous program.
SETTINGS = [("fp32", 1), ("fp32", 2), ("int8", 1), ("channels_last", 1)]
# Stock's int8 programs do not run. The causes are a pad before a float operator, a convolution that
# is called twice, and a computed kernel.
NO_INT8_BASELINE = {"swin_t", "flip_averaging", "sharpening"}


class TimedPartitioner(XnnpackPartitioner):
    def rewrite(self, program):
        start = time.process_time()
        result = super().rewrite(program)
        self.seconds = time.process_time() - start
        return result


@cache
def lowered(name, side, form):
    """The bytes of the `.pte`, and for our side the rules' share of the lowering's CPU time."""
    model, x = build(name)
    entry = exir.to_edge_transform_and_lower
    if form == "int8":
        quantizer = XNNPACKQuantizer() if side == "ours" else StockQuantizer()
        model = quantize(model, x, quantizer=quantizer)
    if form == "channels_last":
        model, x = model.to(memory_format=torch.channels_last), last(x)
        entry = to_edge_transform_and_lower
    program = torch.export.export(model, (x,))
    partitioner = TimedPartitioner() if side == "ours" else StockPartitioner()
    start = time.process_time()
    pte = entry(program, partitioner=[partitioner]).to_executorch()
    return pte.buffer, getattr(partitioner, "seconds", 0) / (time.process_time() - start)


def on_executorch(name, side, form):
    program = Runtime.get().load_program(lowered(name, side, form)[0])
    method = program.load_method("forward")
    return lambda x, alive=program: method.execute([x])


def on_onnx_runtime(model, x, threads):
    file, options = io.BytesIO(), onnxruntime.SessionOptions()
    torch.onnx.export(model, (x,), file, input_names=["x"], opset_version=20, dynamo=False)
    options.intra_op_num_threads = threads
    # Threads that spin after a run would take the cores from the next side.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x.numpy()})


def race(sides, clock):
    """The shortest time of each side, over rounds that run them all, in alternating order."""
    times = {side: [] for side in sides}
    end = clock() + SECONDS
    for index in takewhile(lambda index: index <= ROUNDS or clock() < end, count()):
        for side in list(sides)[:: 1 if index % 2 else -1]:
            run, x = sides[side]
            start = clock()
            run(x)
            times[side].append(clock() - start)
    return {side: min(each[1:]) for side, each in times.items()}


def measure(name, form, threads):
    """Seconds for each side: CPU time on one thread, and wall time on more."""
    model, x = build(name)
    sides = {
        "stock": (on_executorch(name, "stock", "int8" if form == "int8" else "fp32"), x),
        "ours": (on_executorch(name, "ours", form), last(x) if form == "channels_last" else x),
    }
    if form == "fp32":
        sides["ONNX Runtime"] = (on_onnx_runtime(model, x, threads), x)
    ours, stock = (error(sides[side][0], model, sides[side][1]) for side in ("ours", "stock"))
    # One changed label in an argmax is far more than a rounding.
    assert ours <= 1.25 * stock + (1e-2 if name.endswith("argmax") else 1e-4)
    return race(sides, time.process_time if threads == 1 else time.perf_counter)


@pytest.mark.parametrize(("form", "threads"), SETTINGS)
def test_latency_over_stock_and_onnx_runtime(form, threads, benchmark, figure):
    _unsafe_reset_threadpool(threads)
    label, times = f"{form}, {threads} thread(s)", {}

    def run_all():
        for name in MODELS | SMALL_MODELS:
            if form != "int8" or name not in NO_INT8_BASELINE:
                times[name] = measure(name, form, threads)

    benchmark.pedantic(run_all, rounds=1)
    for other in [side for side in times["espcn"] if side != "ours"]:
        ratios = {name: each["ours"] / each[other] for name, each in times.items()}
        for name, ratio in ratios.items():
            target = "<= 1.03" if other == "stock" else ""
            figure(f"ours over {other}, {label}: {name}", ratio, kind="measured", target=target)
        mean = statistics.geometric_mean(ratios[name] for name in MODELS if name in ratios)
        targets = {("fp32", 1, "stock"): "<= 0.70", ("fp32", 1, "ONNX Runtime"): "< 1"}
        target = targets.get((form, threads, other), "")
        figure(f"ours over {other}, {label}: geometric mean", mean, kind="measured", target=target)


def test_the_rules_share_of_lowering_time(benchmark, figure):
    def shares():
        return [lowered(name, "ours", "fp32")[1] for name in MODELS]

    largest = max(benchmark.pedantic(shares, rounds=1))
    figure("XNNPACK's rules, largest share of lowering", largest, kind="measured", target="<= 0.10")


def test_the_rules_take_linear_time(benchmark, figure):
    def seconds(blocks):
        def chain(conv, x):
            for _ in range(blocks):
                x = conv(x).roll(1, 3).softmax(1) * 0.5
            return x

        conv = torch.nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
        partitioner = TimedPartitioner()
        partitioner.rewrite(export(Calls(chain, conv), torch.randn(1, 4, 8, 8)))
        return partitioner.seconds

    _, short, long = benchmark.pedantic(lambda: [seconds(n) for n in (1, 10, 100)], rounds=1)
    figure("XNNPACK's rules, 100 blocks over 10", long / short, kind="measured", target="near 10")
