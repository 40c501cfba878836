"""The partitioner stands wherever stock's does, and changes nothing else."""

import inspect
import re
import runpy
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from coreml_lowering import (
    IOS18,
    Lowered,
    Model,
    assert_delegated,
    checked,
    export,
    lower,
    specs,
    stock_fails,
)
from executorch.backends.apple.coreml import partition as stock
from executorch.exir.backend.partitioner import Partitioner
from torch import nn

import core_dimorder
from coreml_padfix import RULES, CoreMLPartitioner

VIDEO = (1, 2, 4, 5, 6)
ROOT = Path(__file__).parents[1]


def to_a_multiple(x):
    return F.pad(x, (0, -x.shape[1] % 8), "reflect")


def test_it_takes_stocks_arguments():
    assert inspect.signature(CoreMLPartitioner) == inspect.signature(stock.CoreMLPartitioner)
    assert isinstance(CoreMLPartitioner(take_over_mutable_buffer=False), stock.CoreMLPartitioner)


def test_a_finding_says_where_what_and_why():
    def model(x, conv):
        return conv(x)

    conv = nn.Conv3d(2, 2, 3, padding=(1, 0, 0), padding_mode="reflect")
    (finding,) = assert_delegated(Model(model, conv), torch.randn(VIDEO)).findings
    assert (finding.kind, finding.module) == ("rewritten", "layers.0")
    assert Path(finding.file).suffix == ".py"
    assert finding.reason == (
        "reflect padding on axis 2 of 5 rewritten with slices and concats: "
        "Core ML reflects only the last two axes"
    )


def test_findings_cover_every_method_of_the_latest_model():
    x = torch.randn(VIDEO)
    models = {"encode": nn.ReflectionPad3d(1), "decode": nn.CircularPad3d(1)}
    partitioner = CoreMLPartitioner(compile_specs=specs(**IOS18))
    lowered = lower({name: export(model, x) for name, model in models.items()}, partitioner)
    assert [finding.reason.split()[0] for finding in lowered.findings] == ["reflect", "circular"]
    for name, model in models.items():
        lowered.assert_matches(model, x, method=name)
    assert lower(export(nn.ReLU(), x), partitioner).findings == []


def test_a_failed_lowering_leaves_no_findings_for_the_next():
    partitioner = CoreMLPartitioner(lower_full_graph=True)
    with pytest.raises(NotImplementedError, match="asinh"):
        lower(export(lambda x: F.pad(x, (-1, 1)).asinh(), torch.randn(4)), partitioner)
    assert lower(export(nn.ReLU(), torch.randn(4)), partitioner).findings == []


def test_it_works_with_the_cores_drop_in():
    model = nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular")
    x = torch.randn(1, 2, 5, 6).to(memory_format=torch.channels_last)
    partitioner = CoreMLPartitioner()
    edge = core_dimorder.to_edge_transform_and_lower(export(model, x), partitioner=[partitioner])
    lowered = checked(edge, partitioner)
    assert set(lowered.on_cpu) == {"dim_order_ops._to_dim_order_copy.default"}
    assert len(lowered.findings) == 1
    lowered.assert_matches(model, x)


def test_a_pad_that_the_user_skips_is_not_rewritten():
    model, x = nn.ZeroPad1d(1), torch.arange(4).view(1, 4)
    skipped = ["pad.default", "aten.constant_pad_nd.default"]
    with warnings.catch_warnings(action="error", category=UserWarning):
        lowered = lower(export(model, x), CoreMLPartitioner(skip_ops_for_coreml_delegation=skipped))
    assert (lowered.on_cpu, lowered.findings) == (["aten.constant_pad_nd.default"], [])
    lowered.assert_matches(model, x)


def test_neither_the_callers_program_nor_stock_is_changed():
    x, dynamic = torch.randn(2, 13), {1: (9, 99)}
    program = export(to_a_multiple, x, dynamic)
    before = str(program)
    lower(program)
    assert str(program) == before
    assert stock_fails(to_a_multiple, x, dynamic)


@pytest.mark.parametrize(
    ("model", "shape", "dynamic"),
    [
        (nn.ReflectionPad3d(2), VIDEO, None),
        (to_a_multiple, (2, 13), {1: (9, 99)}),
        (nn.GroupNorm(1, 2), VIDEO, None),
        (lambda x: F.max_pool2d(x, [3], [], [1]), (2, 6, 6), None),
        (nn.AvgPool2d(2, 3, ceil_mode=True), (1, 2, 6, 7), None),
        (nn.ConvTranspose1d(2, 2, 3, 2, output_padding=1), (2, 5), None),
        (nn.Conv1d(4, 2, 2, dilation=2, groups=2), (1, 4, 7), None),
        (nn.InstanceNorm3d(2), VIDEO, None),
        (lambda x: F.pad(x[..., None], (0, 1)).flatten(4), VIDEO, None),
        (lambda x: (x % 1) @ x[0], (2, 3), None),
        (lambda x: x.int() @ torch.ones(3, 2, dtype=torch.int32), (2, 3), None),
        (lambda x: x[:1].expand_as(x), (2, 13), {1: (9, 99)}),
    ],
)
def test_the_rules_keep_the_numbers_and_apply_once(model, shape, dynamic):
    x = torch.randn(shape)
    program, findings = core_dimorder.apply_rules(export(model, x, dynamic), RULES)
    assert findings
    torch.testing.assert_close(program.module()(x), model(x))
    assert core_dimorder.apply_rules(program, RULES)[1] == []


def test_a_users_rule_runs_beside_ours():
    def check(node, context):
        form = partial(lambda x: (x + (x * x + 1).sqrt()).log(), *node.args)
        return core_dimorder.Rewrite("written out", {node: form})

    def model(x):
        return F.pad(x, (-1, 1)).asinh()

    x, rule = torch.rand(4), core_dimorder.Rule("asinh", [torch.ops.aten.asinh], check)
    lowered = lower(export(model, x), CoreMLPartitioner(rules=[rule]))
    assert [finding.rule for finding in lowered.findings] == ["decompose-pad", "asinh"]
    assert lowered.on_cpu == []
    lowered.assert_matches(model, x)


def test_the_harness_tells_a_failure_of_stock_from_its_own(monkeypatch):
    x = torch.randn(4)
    assert not stock_fails(nn.ReLU(), x)
    with pytest.raises(TypeError, match="no_such_option"):
        stock_fails(nn.ReLU(), x, no_such_option=True)
    monkeypatch.setattr(Lowered, "run", lambda *_: {}["broken"])
    with pytest.raises(KeyError, match="broken"):
        stock_fails(nn.ReLU(), x)


def test_a_missing_hook_is_a_clear_error(monkeypatch):
    monkeypatch.delattr(Partitioner, "transform_for_pre_decomposition")
    with pytest.raises(RuntimeError, match="transform_for_pre_decomposition"):
        CoreMLPartitioner()


def test_the_readme_examples_run_and_print_what_it_shows(tmp_path, monkeypatch, capsys):
    readme = (ROOT / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)))
    capsys.readouterr()
    runpy.run_path(str(script))
    (shown,) = re.findall(r"```text\n(.*?)```", readme, re.DOTALL)
    assert capsys.readouterr().out == shown
