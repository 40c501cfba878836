"""The switch on the real Ultralytics and optimum-executorch, with randomly initialised models."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime
from optimum.exporters.executorch import main_export
from torch.utils._pytree import tree_leaves
from ultralytics import YOLO

from core_dimorder import enabled

PAGE = Path(__file__).parents[2] / "docs/exporters.md"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_documented(command, *more):
    """Run the page's line for `command`."""
    start = f"python -m core_dimorder {command} "
    (line,) = (line for line in PAGE.read_text().splitlines() if line.startswith(start))
    words = [sys.executable, *shlex.split(line)[1:], *more]
    finished = subprocess.run(words, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert re.search(r"^core_dimorder: rewritten: \d", finished.stderr, re.MULTILINE)


class Pte:
    def __init__(self, folder):
        content = Path(folder, "model.pte").read_bytes()
        plans = deserialize_pte_binary(content).program.execution_plan
        (plan,) = (plan for plan in plans if plan.name == "forward")
        steps = [step.instr_args for step in plan.chains[0].instructions]
        self.kernels = [plan.operators[s.op_index].name for s in steps if hasattr(s, "op_index")]
        self.delegates = len(plan.delegates)
        self.program = Runtime.get().load_program(content)
        self.run = self.program.load_method("forward").execute
        print(f"{self.delegates} delegates, {len(self.kernels)} kernels, {len(content):,} bytes")

    def assert_gains_on(self, stock):
        assert self.program.method_names == stock.program.method_names
        assert self.delegates < stock.delegates
        assert len(self.kernels) < len(stock.kernels)


def assert_close(actual, expected):
    for ours, eager in zip(actual, tree_leaves(expected), strict=True):
        torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-3)


def save_yolo(name):
    """With the norms' first statistics, the signal would fade long before it reached the head."""
    yolo = YOLO(f"{name}.yaml")
    for layer in yolo.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            layer.weight.data.fill_(0.3)
    with torch.no_grad():
        yolo.model.train()(torch.rand(8, 3, 64, 64))
    yolo.save("best.pt")


@pytest.mark.parametrize("name", ["yolo11n", "yolov8n-pose"])
def test_ultralytics(name):
    save_yolo(name)
    stock = Pte(YOLO("best.pt").export(format="executorch", imgsz=64))
    run_documented("yolo", "imgsz=64")
    ours = Pte("best_executorch_model")
    ours.assert_gains_on(stock)

    # A box's centre is a difference of large numbers, which eager rounds more than XNNPACK does.
    eager, x = YOLO("best.pt").model.eval().double(), torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        expected, other = (eager(image.double())[0].float() for image in (x, x.flip(3)))
    assert (expected - other).abs().max() > 0.1
    assert_close(ours.run([x]), expected)


def test_optimum_on_an_image_classifier():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "image_size": 32, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    config.initializer_range = 0.2
    model, x = transformers.ViTForImageClassification(config).eval(), torch.randn(1, 3, 32, 32)
    model.save_pretrained("vit")
    main_export("vit", "image-classification", "xnnpack", "stock")
    run_documented("optimum-cli")
    ours = Pte("out")
    ours.assert_gains_on(Pte("stock"))
    assert_close(ours.run([x]), model(x).logits)


@pytest.mark.parametrize("is_custom", [False, True], ids=["aten", "custom-attention"])
def test_optimum_on_a_decoder_with_a_cache(is_custom):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    config.initializer_range = 0.2
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (1, 6))
    model.save_pretrained("llama")
    options = {"use_custom_sdpa": is_custom, "use_custom_kv_cache": is_custom, "max_seq_len": 16}
    main_export("llama", "text-generation", "xnnpack", "stock", **options)
    with enabled():
        main_export("llama", "text-generation", "xnnpack", "out", **options)
    ours, stock = Pte("out"), Pte("stock")
    assert len(ours.kernels) <= len(stock.kernels)
    for positions in torch.arange(6).split([4, 1, 1]):
        assert_close(
            ours.run([tokens[:, positions], positions]), model(tokens).logits[:, positions]
        )
