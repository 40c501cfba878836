"""What every package's differential test asks of a program."""

import faulthandler
import math
import multiprocessing
import traceback
from dataclasses import dataclass, field

import pytest
import torch
from executorch.exir.schema import DelegateCall
from executorch.exir.tensor import get_scalar_type

# The rules' own budget: stock's size, plus a share of it, plus a fixed allowance.
SHARE, ALLOWANCE = 0.1, 256 * 1024
_TOOLCHAINS = ("executorch", "torchao", "core_dimorder", "coreml_padfix", "arm_flip")


def planned_bytes(program):
    plans = program.executorch_program.execution_plan
    return max(sum(plan.non_const_buffer_sizes) for plan in plans)


def widest_call(program):
    """The most bytes that one delegate call takes and gives. No plan can overlap those."""
    widths = [0]
    for plan in program.executorch_program.execution_plan:
        for call in (step.instr_args for chain in plan.chains for step in chain.instructions):
            values = [plan.values[i].val for i in call.args] if type(call) is DelegateCall else []
            planned = [value for value in values if getattr(value, "allocation_info", None)]
            sizes = (math.prod(x.sizes) * get_scalar_type(x.scalar_type).itemsize for x in planned)
            widths.append(sum(sizes))
    return max(widths)


def operators(program):
    """The operators that were lowered, in delegates or not.

    Lowering time goes with this count, which unlike a time is the same on every run.
    """
    modules = [program.exported_program(name).graph_module for name in program.methods]
    parts = [part for module in modules for part in module.modules()]
    modules += [p.original_module.graph_module for p in parts if hasattr(p, "original_module")]
    return sum(node.op == "call_function" for module in modules for node in module.graph.nodes)


@dataclass
class Costs:
    file_bytes: int
    planned_bytes: int
    operators: int
    widest_call: int

    @classmethod
    def of(cls, program):
        size = len(program.buffer)
        return cls(size, planned_bytes(program), operators(program), widest_call(program))


def _assert_within(ours, stock, spare_operators=64, spare_bytes=0):
    both = f"ours has {ours}, and stock {stock}"
    assert ours.file_bytes <= (1 + SHARE) * stock.file_bytes + ALLOWANCE, both
    assert ours.planned_bytes <= (1 + SHARE) * stock.planned_bytes + 1024 + spare_bytes, both
    assert ours.operators <= 3 * stock.operators + spare_operators, both


def assert_costs_no_more(ours, stock, *, spare_operators=64):
    """Compare two `ExecutorchProgramManager`s in file size, planned memory and lowering work."""
    _assert_within(Costs.of(ours), Costs.of(stock), spare_operators)


def seeds(*, quick=(), **counts):
    """So many seeds of each mode, past its tour. The first of a `quick` mode is no sweep's."""
    return [
        pytest.param(mode, 100 + n, marks=[pytest.mark.sweep] * (n > 0 or mode not in quick))
        for mode, count in counts.items()
        for n in range(count)
    ]


@dataclass
class Outcome:
    """What became of a random program: a `failure`, or its `special_values.excesses` and costs."""

    failure: str | None = None
    excesses: dict = field(default_factory=dict)
    on_cpu: int = 0
    costs: Costs | None = None

    @classmethod
    def of(cls, program, excesses, on_cpu):
        return cls(None, excesses, on_cpu, Costs.of(program))

    @property
    def wrong(self):
        return [index for (kind, index), e in self.excesses.items() if kind == "ordinary" and e > 1]


def attempt(function, *arguments, forks=False):
    """`function`'s `Outcome`, or the toolchain's failure. A fork survives a kernel that aborts."""
    if not forks:
        return _caught(function, arguments)
    context = multiprocessing.get_context("fork")
    received, sent = context.Pipe(duplex=False)

    def in_the_fork():
        faulthandler.disable()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        try:
            sent.send(_caught(function, arguments))
        except Exception:
            sent.send(traceback.format_exc())

    (process := context.Process(target=in_the_fork)).start()
    sent.close()
    try:
        result = received.recv()
    except EOFError:
        result = Outcome("the process died")
    process.join()
    assert isinstance(result, Outcome), result
    return result


def _caught(function, arguments):
    """A dropped rewrite is raised, and so is an exception from outside the toolchains."""
    try:
        return function(*arguments)
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
        if isinstance(error, Warning) or not any(m.startswith(_TOOLCHAINS) for m in modules):
            raise
        while error.__cause__:
            error = error.__cause__
        return Outcome("".join(traceback.format_exception(error, limit=-6))[-3000:])


def assert_no_worse(program, ours, on_stock, *, compares_costs=True, has_stocks_layouts=False):
    """Wherever stock matches eager so do we, and where it is right we cost no more.

    `on_stock` lowers the program again, which the numbers need only if ours miss somewhere.
    Where stock fails we must be right, unless stock's entry point lays out a channels_last model.
    """
    if not (compares_costs or ours.failure or max(ours.excesses.values(), default=0) > 1):
        return
    stock = on_stock()
    if ours.failure and stock.failure:
        pytest.skip(f"both sides fail: {ours.failure.splitlines()[-1]}, in {program}")
    assert not ours.failure, f"{program}\n{ours.failure}"
    # Twice stock's error passes, so that one near the limit does not fail by chance.
    limits = {place: max(1, 2 * e) for place, e in stock.excesses.items() if e <= 1}
    worse = {place: e for place, e in ours.excesses.items() if e > limits.get(place, e)}
    assert not worse, f"{worse} in {program}"
    if not (stock.failure or stock.wrong):
        assert ours.on_cpu <= stock.on_cpu, program
        # Without a CPU kernel between them, two delegate calls are one, with the tensors of both.
        growth = max(ours.costs.widest_call - stock.costs.widest_call, 0)
        joined = growth if ours.on_cpu < stock.on_cpu else 0
        _assert_within(ours.costs, stock.costs, spare_bytes=joined)
    if ours.wrong:
        # Without stock's error to go by, an int8 program's says little.
        is_excused = program.mode == "int8" or has_stocks_layouts
        assert not stock.failure or is_excused, f"{ours.wrong} are wrong: {program}"
        pytest.skip(f"stock is not right on outputs {ours.wrong} either, of {program}")
