"""With core_dimorder's switch on, stock's Arm classes act as ours."""

import runpy
import sys

import pytest
import torch
from arm_lowering import FP, INT, U55, VGF_INT, between_convolutions, lower, make_quantizer
from executorch.backends.arm.quantizer import get_symmetric_quantization_config
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

from core_dimorder import enabled

MODEL = """
import torch

torch.manual_seed(0)


class Mirrored(torch.nn.Conv2d):
    def forward(self, x):
        return super().forward(x).relu().flip(3)


ModelUnderTest, ModelInputs = Mirrored(8, 8, 3), (torch.randn(1, 8, 10, 10),)
"""


@pytest.mark.sample(1)
@pytest.mark.parametrize("target", [U55, FP, INT, VGF_INT])
def test_a_flip_is_delegated(target):
    model, x = between_convolutions(lambda x: x.relu().flip(3) + x), torch.randn(1, 8, 6, 6)
    with enabled() as findings:
        lowered = lower(model, (x,), target, stock=True)
    assert any("flip" in finding.rule for finding in findings)
    assert lowered.is_whole
    lowered.assert_matches(x, steps=1)


@pytest.mark.parametrize("is_composable", [True, False])
def test_integer_outputs_stay_so(is_composable):
    """Without `set_io`, ours leaves a concat of boxes and scores in float."""
    model = between_convolutions(torch.relu)
    model.function = lambda m, x: torch.cat([m.first(x) * 64, m.second(x).sigmoid()], 1)
    quantizer = make_quantizer(U55, stock=True, use_composable_quantizer=is_composable)
    quantizer.set_io(get_symmetric_quantization_config())
    with enabled() as findings:
        prepare_pt2e(torch.export.export(model, (torch.randn(1, 8, 6, 6),)).module(), quantizer)
    assert any("has one scale" in finding.reason for finding in findings)


def compile_with_arms_script(folder, monkeypatch, *options):
    (folder / "model.py").write_text(MODEL)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", ["", "-m", "model.py", "-q", "-o", "model.pte", *options])
    runpy.run_module("executorch.backends.arm.scripts.aot_arm_compiler", run_name="__main__")
    return (folder / "model.pte").read_bytes()


@pytest.mark.sweep
def test_arms_compiler_script_delegates_the_whole_model(tmp_path, monkeypatch, capsys):
    on_stock = compile_with_arms_script(tmp_path, monkeypatch, "-d", "-t", U55)
    assert b"aten::flip" in on_stock
    with enabled():
        pte = compile_with_arms_script(tmp_path, monkeypatch, "-d", "-t", U55)
    assert "core_dimorder: rewritten: 1" in capsys.readouterr().err
    assert b"EthosUBackend" in pte
    assert b"aten::flip" not in pte
    assert compile_with_arms_script(tmp_path, monkeypatch, "-d", "-t", U55) == on_stock


@pytest.mark.sweep
def test_a_cortex_m_program_is_stocks(tmp_path, monkeypatch):
    with enabled():
        pte = compile_with_arms_script(tmp_path, monkeypatch, "-t", "cortex-m55")
    assert pte == compile_with_arms_script(tmp_path, monkeypatch, "-t", "cortex-m55")
