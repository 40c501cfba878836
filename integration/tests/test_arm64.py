"""The aarch64 runtime under QEMU: its values, its kernels, its count, and its cache."""

import shutil

import pytest
import torch
from bench_command import lowerbench, member, run
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from lowerbench import targets
from lowerbench.errors import BadInputError, NativeError
from lowerbench.execution.arm64 import build, emulation, host
from lowerbench.models.model import Call, Model
from lowerbench.models.subject import prepare
from lowerbench.settings import ARM_CPUS, Settings
from lowerbench.targets import quantizing

pytestmark = [
    pytest.mark.targets("xnnpack-arm64"),
    pytest.mark.skipif(host.IS_NATIVE, reason="this machine needs no emulator"),
]


def lowered(module, *inputs, shapes=None):
    program = torch.export.export(module.eval(), inputs, dynamic_shapes=shapes)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    return edge.to_executorch().buffer


class Mixed(nn.Module):
    def forward(self, pixels, mask, index, half, image, gain):
        sums = pixels + 1, ~mask, index * 2, half + half, image.neg().sin()
        return *sums, index.sum() * gain, index[:0], index.shape[0], None


def test_every_kind_of_value_goes_in_and_comes_out(target):
    def inputs(count):
        image = torch.rand(1, 3, 4, 5).to(memory_format=torch.channels_last)
        pixels, index = torch.arange(200, 206, dtype=torch.uint8), torch.arange(count) + 2**40
        return pixels, pixels > 202, index, torch.rand(9).half(), image, 3

    shapes = (None, None, {0: torch.export.Dim("n", max=8)}, None, None, None)
    program = torch.export.export(Mixed(), inputs(4), dynamic_shapes=shapes)
    calls = [inputs(4), inputs(7)]
    pte = to_edge_transform_and_lower(program).to_executorch().buffer
    for call, outputs in zip(calls, emulation.run(pte, calls).outputs, strict=True):
        *tensors, size, nothing = Mixed()(*call)
        assert outputs[-2:] == [size, nothing]
        torch.testing.assert_close(outputs[:-2], tensors, check_stride=True)


def test_the_count_repeats_and_leaves_out_the_packing_of_weights(target):
    module, x = nn.Linear(512, 512), torch.rand(1, 512)
    pte = lowered(module, x)
    first, again = (emulation.run(pte, [[x]] * times) for times in (1, 3))
    assert first.instructions == pytest.approx(again.instructions, rel=1e-3)
    # A NEON instruction does four multiplications at most. Packing would touch each weight again.
    assert 512 * 512 / 4 < first.instructions < 512 * 512 / 1.5
    torch.testing.assert_close(first.outputs[0][0], module(x))


def test_each_core_gets_its_own_kernels(target):
    module, x = nn.Linear(512, 128).eval(), torch.rand(64, 512)
    backend = targets.BY_NAME["xnnpack-arm64-int8"].open(Settings())
    made = quantizing.prepare(prepare(Model(module, Call((x,), {})), Settings()), backend, False)
    integers = backend.lower(made.program, fixed=False)[0].buffer
    runs = [emulation.run(integers, [[x]], cpu) for cpu in ARM_CPUS]
    plain, dot_product, i8mm = (one.instructions for one in runs)
    assert plain > 2 * dot_product
    assert dot_product > 1.05 * i8mm
    assert all(torch.allclose(one.outputs[0][0], module(x), atol=0.03) for one in runs)
    # Both have the same instructions for floats, so only a kernel for that very core can differ.
    floats = lowered(module, x)
    in_order, out_of_order = (emulation.run(floats, [[x]], c).instructions for c in ARM_CPUS[:2])
    assert in_order > 1.1 * out_of_order


def test_a_half_model_runs_fp16_kernels(target):
    module, x = nn.Linear(128, 128), torch.rand(64, 128)
    single = emulation.run(lowered(module, x), [[x]])
    half = emulation.run(lowered(module.half(), x.half()), [[x.half()]])
    assert half.instructions < 0.8 * single.instructions
    torch.testing.assert_close(half.outputs[0][0].float(), single.outputs[0][0], rtol=0, atol=0.02)


def test_the_runtimes_errors_are_raised(target):
    with pytest.raises(NativeError, match="error 0x"):
        emulation.run(b"no program" * 20, [])
    with pytest.raises(NativeError, match="error 0x"):
        emulation.run(lowered(nn.ReLU(), torch.rand(4)), [[torch.rand(9)]])


def test_a_result_has_a_labelled_count_and_no_time(tmp_path, target):
    options = member("plain"), "--arm-cpu=Cortex-A53", "--no-stock", "--verbose"
    finished = run(tmp_path, *options, targets=[target], latency=True)
    result = finished.result("plain", target)
    latency = result["latency"]
    assert (result["status"], latency["kind"], latency["ms"]) == ("ok", "counted", 0)
    assert (
        f"{latency['instructions']:,} instructions, counted on an emulated cortex-a53"
        in finished.out
    )
    for text in (finished.out, (tmp_path / "report.html").read_text()):
        assert "M instr." in text
        assert "0.0 us" not in text
    assert "Did you mean cortex-a76?" in lowerbench("run", "--arm-cpu=cortexa76").error()


def test_a_missing_program_gives_the_command_that_installs_it(tmp_path, monkeypatch, target):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert lowerbench("run", "-t", target).error().endswith(host.INSTALL)
    assert target not in [entry.name for entry in targets.select(["all"])]


def test_a_qemu_that_lacks_the_core_is_the_obstacle(tmp_path, monkeypatch, target):
    old = f'#!/bin/sh\n[ "$2" = cortex-a53 ] && exec {shutil.which(host.QEMU)} "$@"\nexit 1\n'
    (tmp_path / host.QEMU).write_text(old)
    (tmp_path / host.QEMU).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    message = lowerbench("run", "-t", target).error()
    assert "QEMU cannot emulate a cortex-a76" in message
    assert message.endswith("or give --arm-cpu cortex-a53.")
    assert "needs a newer QEMU" in lowerbench("targets").out
    assert targets.select([target], Settings(arm_cpu="cortex-a53"))


def test_a_failed_download_leaves_no_cache(tmp_path, monkeypatch, target):
    for name, value in (("XDG_CACHE_HOME", tmp_path), ("UV_CACHE_DIR", tmp_path / "uv")):
        monkeypatch.setenv(name, str(value))
    for name, value in (("PIP_NO_INDEX", "1"), ("PIP_FIND_LINKS", tmp_path), ("UV_OFFLINE", "1")):
        monkeypatch.setenv(name, str(value))
    steps = build.steps()
    assert next(steps).startswith("downloading")
    with pytest.raises(BadInputError, match="cannot download"):
        next(steps)
    assert not list((tmp_path / "lowerbench").iterdir())
