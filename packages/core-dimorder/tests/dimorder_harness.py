"""Lower a model, read what its `.pte` declares, and run it on the ExecuTorch runtime."""

import copy
import faulthandler
import multiprocessing
import traceback
import warnings

import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.runtime import Runtime
from packaging.version import Version
from torch import nn
from torch.utils._pytree import tree_leaves

from core_dimorder import to_edge_transform_and_lower
from core_dimorder.versions import installed

NCHW, NHWC, NCDHW, NDHWC = (0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 2, 3, 4), (0, 2, 3, 4, 1)
BEFORE_1_6 = installed() < Version("1.6")
PARTITIONERS = {"portable": lambda: [], "xnnpack": lambda: [XnnpackPartitioner()]}


class Calls(nn.Module):
    """A model from a function. The function's first arguments are the `parts`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.names = [f"part{index}" for index in range(len(parts))]
        for name, part in zip(self.names, parts, strict=True):
            setattr(self, name, nn.Buffer(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(*(getattr(self, name) for name in self.names), *inputs)


def last(thing):
    """A tensor or a module, in channels_last of its rank."""
    first = thing if isinstance(thing, torch.Tensor) else next(thing.parameters())
    return thing.to(
        memory_format=torch.channels_last_3d if first.dim() == 5 else torch.channels_last
    )


def image(*shape):
    return last(torch.randn(shape or (2, 3, 5, 7)))


def export(model, *inputs, **options):
    return torch.export.export(model.eval(), copy.deepcopy(inputs), **options)


class Pte:
    def __init__(self, edge, config=None):
        self.edge = edge
        self.program = edge.to_executorch(config)

    def plan(self, method="forward"):
        plans = self.program.executorch_program.execution_plan
        return next(plan for plan in plans if plan.name == method)

    def dim_orders(self, side, method="forward"):
        plan = self.plan(method)
        values = [plan.values[index].val for index in getattr(plan, side)]
        return [tuple(value.dim_order) for value in values if hasattr(value, "dim_order")]

    @property
    def kernels(self):
        """The CPU kernels that `forward` calls, in order."""
        plan = self.plan()
        calls = [step.instr_args for chain in plan.chains for step in chain.instructions]
        called = [plan.operators[call.op_index] for call in calls if hasattr(call, "op_index")]
        return [operator.name.split("::")[1] for operator in called]

    @property
    def copies(self):
        return sum("dim_order" in kernel for kernel in self.kernels)

    @property
    def delegates(self):
        return len(self.plan().delegates)

    def open(self):
        return Runtime.get().load_program(self.program.buffer)

    def load(self, method="forward"):
        """The method as a function. Each input is put in the dim order that the `.pte` declares."""
        loaded = self.open().load_method(method)
        orders = self.dim_orders("inputs", method)
        return lambda *inputs: loaded.execute(list(map(_as_declared, inputs, orders)))

    def assert_matches(self, model, *runs, method="forward", atol=1e-4, rtol=1e-4):
        """Run each tuple of inputs in turn, here and in eager, and compare the user's outputs."""
        run, model = self.load(method), copy.deepcopy(model)
        for inputs in runs:
            with torch.no_grad():
                expected = tree_leaves(model(*copy.deepcopy(inputs)))
            actual = run(*inputs)[-len(expected) :]
            torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, equal_nan=True)


def _as_declared(tensor, order):
    memory = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    # The binding of 1.5 hands bytes over as C++ does, and knows no channels_last_3d.
    if BEFORE_1_6:
        return memory.view(tensor.shape)
    return memory.permute([order.index(axis) for axis in range(tensor.dim())])


def lower(model, *inputs, target="portable", dynamic_shapes=None, **options):
    program = export(model, *inputs, dynamic_shapes=dynamic_shapes)
    partitioner = PARTITIONERS[target]()
    return Pte(to_edge_transform_and_lower(program, partitioner=partitioner, **options))


def lower_on_stock(model, *inputs, target="portable", **options):
    program, partitioner = export(model, *inputs), PARTITIONERS[target]()
    return Pte(exir.to_edge_transform_and_lower(program, partitioner=partitioner, **options))


def fails(check, toolchain=("executorch", "core_dimorder")):
    """Whether the `toolchain` raises, aborts or gives wrong numbers when `check` runs.

    Any other exception is the test's own, and is raised here. `check` runs in a process of its
    own, since a kernel can abort.
    """
    context = multiprocessing.get_context("fork")
    broken = context.SimpleQueue()

    def in_the_fork():
        faulthandler.disable()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        try:
            check()
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            modules = tuple(frame.f_globals.get("__name__", "") for frame, _ in frames)
            differs = isinstance(error, AssertionError) and modules[-1].startswith("torch.testing")
            if not (differs or any(module.startswith(toolchain) for module in modules)):
                broken.put(traceback.format_exc()[-8000:])
            raise

    process = context.Process(target=in_the_fork)
    process.start()
    process.join()
    if not broken.empty():
        raise RuntimeError(f"The test itself is broken:\n{broken.get()}")
    return process.exitcode != 0


def note_if_stock_works(model, *inputs, target="portable", **options):
    """The control for a test of a fix: stock fails, or a warning says that it has caught up."""

    def check():
        lower_on_stock(model, *inputs, target=target, **options).assert_matches(model, inputs)

    if not fails(check):
        warnings.warn(f"Stock has caught up: it now gets this right on {target}.", stacklevel=2)
