"""The switch. Stock's names are imported here, before any block, as an exporter imports them."""

import copy
import subprocess
import sys
import threading

import pytest
import torch
from dimorder_harness import Calls, Pte, export, last
from executorch.backends.xnnpack.partition import xnnpack_partitioner as stock
from executorch.backends.xnnpack.recipes import XNNPackRecipeType
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.export import ExportRecipe
from executorch.export import export as export_by_recipe
from executorch.runtime import Runtime
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer
from xnnpack_lowering import StockPartitioner, StockQuantizer, error, int8_config, rewrites

import core_dimorder
from core_dimorder import __main__ as command
from core_dimorder import enabled
from core_dimorder.xnnpack import XnnpackPartitioner, XNNPACKQuantizer

MODEL = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReflectionPad2d(1), nn.Conv2d(16, 16, 3)).eval()
X = torch.randn(1, 8, 18, 18)


@pytest.fixture(scope="module")
def program():
    return export(MODEL, X)


def lowered(program, partitioner=None, entry=to_edge_transform_and_lower):
    partitioner = partitioner or StockPartitioner()
    return entry(program, partitioner=[partitioner]).to_executorch().buffer


@pytest.fixture(scope="module")
def on_stock(program):
    return lowered(program)


@pytest.fixture(scope="module")
def on_ours(program, on_stock):
    result = lowered(program, XnnpackPartitioner(), core_dimorder.to_edge_transform_and_lower)
    assert result != on_stock
    return result


def test_stock_gives_our_bytes_inside_and_its_own_after(program, on_stock, on_ours, capsys):
    partitioner = StockPartitioner()
    with enabled() as findings:
        with enabled():
            pass
        assert not capsys.readouterr().err
        assert lowered(program, partitioner) == on_ours
    (rule,) = rewrites(findings)
    assert capsys.readouterr().err == f"core_dimorder: rewritten: 1 {rule}\n"
    assert lowered(program, partitioner) == on_stock


def test_an_exception_turns_it_off(program, on_stock):
    with pytest.raises(TypeError, match="not an ExportedProgram"), enabled():
        lowered(MODEL)
    assert lowered(program) == on_stock


def test_it_holds_in_other_threads_and_for_our_entry_point(program, on_ours):
    results, entry = [], core_dimorder.to_edge_transform_and_lower
    with enabled():
        thread = threading.Thread(target=lambda: results.append(lowered(program, entry=entry)))
        thread.start()
        thread.join()
    assert results == [on_ours]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("given", "options"),
    [
        (lambda: StockPartitioner(per_op_mode=True), {"per_op_mode": True}),
        (
            stock.XnnpackQuantizedPartitioner,
            {"config_precisions": stock.ConfigPrecisionType.STATIC_QUANT},
        ),
    ],
    ids=["per_op_mode", "preset"],
)
def test_a_partitioner_keeps_its_settings(program, on_ours, given, options):
    with enabled() as findings:
        switched = lowered(program, given())
    assert any("without the rules for speed" in finding.reason for finding in findings)
    ours = XnnpackPartitioner(**options)
    assert switched == lowered(program, ours, core_dimorder.to_edge_transform_and_lower) != on_ours


def test_a_subclass_of_the_users_is_left_alone(program, capsys):
    class Mine(StockPartitioner):
        def partition(self, exported_program):
            self.was_called = True
            return super().partition(exported_program)

    with enabled():
        lowered(program, mine := Mine())
    assert mine.was_called
    assert capsys.readouterr().err.splitlines() == [
        "core_dimorder: rewritten: nothing",
        "core_dimorder: Mine was left alone, since it is your own subclass",
    ]


@pytest.mark.filterwarnings("ignore:.*rules did not run")
@pytest.mark.parametrize("entry", [to_edge, to_edge_transform_and_lower], ids=["to_edge", "lower"])
def test_to_backend_gets_our_partitioner(entry):
    """Stock delegates this resize, and XNNPACK then takes other steps than eager."""
    model, x = nn.Upsample(scale_factor=1.7, mode="bilinear"), torch.randn(1, 4, 5, 5)
    with enabled():
        pte = Pte(entry(export(model, x)).to_backend({"forward": StockPartitioner()}))
    pte.assert_matches(model, (x,))
    assert pte.delegates == 0
    assert Pte(entry(export(model, x)).to_backend(StockPartitioner())).delegates == 1


def without_slow_patterns(quantizer):
    """Stock exports its patterns with a batch norm anew on each call, which takes seconds."""
    quantizer.SUPPORTED_PATTERNS = [p for p in quantizer.SUPPORTED_PATTERNS if "bn" not in p.name]
    return quantizer


def test_a_quantizer_keeps_its_settings_and_stays_stocks():
    def quantized(quantizer, prepare):
        quantizer.set_global(int8_config()).set_filter_function(lambda node: node.name != "conv2d")
        without_slow_patterns(quantizer)
        return prepare(export(copy.deepcopy(MODEL), X).module(), quantizer).code

    given = StockQuantizer()
    with enabled():
        switched = quantized(given, prepare_pt2e)
    assert switched == quantized(XNNPACKQuantizer(), core_dimorder.prepare_pt2e)
    assert type(given) is StockQuantizer
    assert not hasattr(given, "findings")


@pytest.mark.parametrize("prepare", [prepare_pt2e, prepare_qat_pt2e], ids=["after", "in-training"])
def test_a_quantizer_is_exchanged_inside_a_composed_one(prepare):
    model = Calls(lambda a, b, x: torch.cat([a(x) * 64, b(x).sigmoid()], 1), *[MODEL[0]] * 2)
    quantizer = without_slow_patterns(StockQuantizer()).set_global(int8_config())
    with enabled() as findings:
        prepare(export(model, X).module(), ComposableQuantizer([quantizer]))
    assert any("left in floats" in finding.reason for finding in findings)


def test_a_missing_add_on_is_named(monkeypatch, capsys):
    coreml = pytest.importorskip("executorch.backends.apple.coreml.partition")
    monkeypatch.setattr("core_dimorder.exchange.entry_points", lambda group: [])
    partitioner = coreml.CoreMLPartitioner(skip_ops_for_coreml_delegation=["aten.relu.default"])
    with enabled():
        lowered(export(nn.ReLU(), X), partitioner)
    assert "CoreMLPartitioner stayed stock's: install coreml-padfix" in capsys.readouterr().err


RECIPES = {
    "float": (XNNPackRecipeType.FP32, lambda thing: thing, 1e-5),
    "channels_last": (XNNPackRecipeType.FP32, last, 1e-5),
    "int8": (XNNPackRecipeType.PT2E_INT8_STATIC_PER_CHANNEL, lambda thing: thing, 0.03),
}


@pytest.mark.sample(1)
@pytest.mark.filterwarnings("ignore:This API and all of its related functionality")
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_one_delegate_that_matches_eager(name):
    kind, layout, tolerance = RECIPES[name]
    model, x, recipe = layout(copy.deepcopy(MODEL)), layout(X), ExportRecipe.get_recipe(kind)
    with enabled() as findings:
        session = export_by_recipe(model, [(x,)], recipe)
    (plan,) = session.get_executorch_program().execution_plan
    assert rewrites(findings)
    assert len(plan.delegates) == 1
    assert all("quantize" in operator.name for operator in plan.operators)
    method = Runtime.get().load_program(session.get_pte_buffer()).load_method("forward")
    assert error(lambda x: method.execute([x]), model, x) < tolerance


SCRIPT = """
import logging
import sys
import neighbour
print(__name__, sys.argv[1:], input())
logging.basicConfig(level="INFO", format="%(message)s")  # It does nothing if an import came first.
logging.info("to stderr")
sys.exit(7)
"""


@pytest.mark.sample(1)
@pytest.mark.parametrize(("folder", "words"), [("..", ["job/run.py"]), (".", ["-m", "run"])])
def test_arguments_streams_and_exit_status_pass_through(tmp_path, folder, words):
    (job := tmp_path / "job").mkdir()
    (job / "run.py").write_text(SCRIPT)
    (job / "neighbour.py").touch()
    arguments = ["--help", "-m", "--", "a b"]
    finished = subprocess.run(
        [sys.executable, "-m", "core_dimorder", *words, *arguments],
        cwd=job / folder,
        input="typed",
        capture_output=True,
        text=True,
    )
    assert (finished.returncode, finished.stdout) == (7, f"__main__ {arguments} typed\n")
    *_, own, closing = finished.stderr.splitlines()
    assert own == "to stderr"
    assert closing.startswith("core_dimorder: saw no lowering")


@pytest.mark.sweep
def test_a_command_runs_though_a_folder_has_its_name(tmp_path):
    (tmp_path / "pytest").mkdir()
    words = [sys.executable, "-m", "core_dimorder", "pytest", "--no-such-option"]
    finished = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--no-such-option" in finished.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: SCRIPT"),
        (["-m"], "required: SCRIPT"),
        (["absent.py"], "no file or command 'absent.py'"),
        (["sh"], "no file or command 'sh'"),
        (["-m", "absent"], "no module 'absent'"),
        (["-m", "absent.part"], "No module named 'absent'"),
    ],
)
def test_a_missing_program_is_named(words, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["core_dimorder", *words])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert message in capsys.readouterr().err
