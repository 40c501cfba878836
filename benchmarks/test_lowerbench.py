"""What lowerbench itself costs: start-up, time beyond the calls that it wraps, and memory."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

LOWERBENCH = [sys.executable, "-m", "lowerbench"]

MODELS = """
import torch, torchvision

def resnet18():
    return torchvision.models.resnet18().eval(), (torch.randn(1, 3, 64, 64),)

def wide():
    return torch.nn.Linear(2048, 2048).eval(), (torch.randn(1, 2048),)

FEW = {str(number): wide for number in range(2)}
MANY = {str(number): wide for number in range(12)}
"""

# What a user would write by hand to get the same two programs for each target, and run them once.
STOCK_CALLS = """
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
import models

module, inputs = models.resnet18()
exported = torch.export.export(module, inputs)
for quantized in (False, False, True, True):
    program = exported
    if quantized:
        config = xq.get_symmetric_quantization_config(is_per_channel=True)
        observed = prepare_pt2e(exported.module(), xq.XNNPACKQuantizer().set_global(config))
        for _ in range(4):
            observed(*inputs)
        program = torch.export.export(convert_pt2e(observed), inputs)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    pte = edge.to_executorch().buffer
    open("stock.pte", "wb").write(pte)
    Runtime.get().load_program(pte).load_method("forward").execute(inputs)
"""

# The time of one call, in a process that has loaded nothing but the runtime.
BARE_RUNTIME = """
import statistics, sys, timeit, torch
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime

_unsafe_reset_threadpool(1)
program = Runtime.get().load_program(sys.argv[1])
method, inputs = program.load_method("forward"), [torch.randn(1, 3, 64, 64)]
print(1e3 * statistics.median(timeit.repeat(lambda: method.execute(inputs), number=1, repeat=100)))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "stock.py").write_text(STOCK_CALLS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def seconds(command, expected_status=0):
    """The wall time of `command`, and the CPU time of all its processes."""

    def now():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    before = now()
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == expected_status, finished.stderr
    return tuple(end - start for start, end in zip(before, now(), strict=True))


def peak_memory(command):
    """The most that the command's processes hold together, with shared pages counted once."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                sizes = [p.memory_full_info() for p in (process, *process.children(recursive=True))]
            except psutil.Error:
                continue
            peak = max(peak, sum(getattr(size, "pss", size.uss) for size in sizes))
            time.sleep(0.1)
    assert process.returncode == 0
    return peak


@pytest.mark.benchmark(group="lowerbench: start-up")
@pytest.mark.parametrize(
    ("name", "arguments", "status"),
    [("--help", ["--help"], 0), ("an unknown target", ["run", "--target", "ethos"], 2)],
    ids=["help", "usage error"],
)
def test_start_up(benchmark, figure, name, arguments, status):
    times = []
    benchmark.pedantic(lambda: times.append(seconds(LOWERBENCH + arguments, status)[0]), rounds=5)
    figure(f"lowerbench, {name}: seconds", min(times), kind="measured", target="under 0.5")


@pytest.mark.benchmark(group="lowerbench: a whole run")
def test_time_against_the_stock_calls(benchmark, figure, project):
    """Stock, ours, ours, stock: a drift in the machine's speed then reaches both alike."""
    stock = [sys.executable, "stock.py"]
    ours = [*LOWERBENCH, "run", "models.py:resnet18", "--target=xnnpack,xnnpack-int8"]
    runs = benchmark.pedantic(lambda: list(map(seconds, (stock, ours, ours, stock))), rounds=1)
    for clock, (a, b, c, d) in zip(("wall", "CPU"), zip(*runs, strict=True), strict=True):
        name = f"lowerbench, {clock} time of a run / of the stock calls"
        figure(name, (b + c) / (a + d), kind="measured", target="at most 1.25")


@pytest.mark.benchmark(group="lowerbench: a whole run")
def test_reported_latency_against_the_bare_runtime(benchmark, figure, project):
    command = [*LOWERBENCH, "run", "models.py:resnet18", "--target=xnnpack", "-o", "."]
    benchmark.pedantic(seconds, args=(command,), rounds=1)
    result = json.loads(Path("report.json").read_text())["results"][-1]
    bare = subprocess.check_output([sys.executable, "-c", BARE_RUNTIME, result["pte"]], text=True)
    ratio = result["latency"]["ms"] / float(bare)
    figure("lowerbench, reported latency / the bare runtime's", ratio, kind="measured", target="1")


@pytest.mark.benchmark(group="lowerbench: a whole run")
def test_memory_against_the_number_of_models(benchmark, figure, project):
    def peak(suite):
        return peak_memory([*LOWERBENCH, "run", f"models.py:{suite}", "-tportable", "--no-latency"])

    few = peak("FEW")
    many = benchmark.pedantic(peak, args=("MANY",), rounds=1)
    figure("lowerbench, peak memory: 12 models / 2 models", many / few, kind="measured", target="1")
