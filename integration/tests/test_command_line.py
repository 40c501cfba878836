"""Usage, and the advice on installing."""

import json
import shlex
import subprocess
import sys
from importlib import metadata

import pytest
from bench_command import HERE, SAMPLE, SCRIPT, lowerbench

from lowerbench.cli import build_parser
from lowerbench.runs.jobs import make_jobs
from lowerbench.settings import Settings
from lowerbench.targets.install import install_command

CHECKOUT = HERE.parent.parent


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["run", "--help"],
        ["run", "-t", "x"],
        ["run", "x.py"],
        ["check", SAMPLE],
        ["targets"],
        ["show", SAMPLE],
    ],
    ids=lambda arguments: " ".join(map(str, arguments))[:12],
)
def test_what_lowers_nothing_imports_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "lowerbench", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "lowerbench.cli" in imported
    assert not imported & {"torch", "numpy", "executorch"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give a command"),
        (["run", "--target", "ethos55"], "Did you mean ethos-u55?"),
        (["run", "--jobs", "0"], "--jobs"),
        (["run", "--jobs", "257"], "--jobs must be from 1 to 256"),
        (["run", "--threads", "100000"], "--threads must be from 1 to 1024"),
        (["run", "--samples", "1" + "0" * 30], "--samples must be from 1 to 1000"),
        (["run", "--input-shape", "1x3x99999x99999"], "--input-shape takes at most"),
        (["run", "--max-sram", "2 bananas"], "not a size"),
        (["run", "--atol", "nan"], "not a number"),
        (["run", "--min-coverage", "150"], "above 100%"),
        (["run", "--input-shape", "1x0"], "not a shape"),
        (["run", "--fast"], "unrecognized arguments: --fast"),
        (["run", "--images", HERE], "holds no image"),
        (["run", SCRIPT, "-o", SCRIPT], "cannot write to"),
    ],
)
def test_bad_usage_gives_one_message(arguments, words):
    assert words in lowerbench(*arguments).error()


@pytest.mark.parametrize("text", ["1x3x8x6", "1,3,8,6", "(1, 3, 8, 6)", "1 3 8 6"])
def test_shapes_are_read_as_people_write_them(text):
    assert build_parser().parse_args(["run", "--input-shape", text]).input_shapes == [(1, 3, 8, 6)]


@pytest.mark.parametrize("text", ["90", "90%", "0.9"])
def test_a_share_is_a_percentage_or_a_fraction(text):
    assert build_parser().parse_args(["run", "--min-coverage", text]).min_coverage == 0.9


@pytest.mark.parametrize(
    ("text", "size"),
    [("2MiB", 2**21), ("512 kib", 2**19), ("1.5M", 3 * 2**19), ("2MB", 2e6), ("96", 96)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    options = build_parser().parse_args(["run", "--max-sram", text])
    assert Settings.named(vars(options)).thresholds.max_sram == size


def test_a_broken_toolchain_is_not_called_installed(monkeypatch, tmp_path):
    for package in ("coremltools", "coreml_padfix", "arm_flip"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
        monkeypatch.delitem(sys.modules, package, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tosa_serializer", None)
    listing = lowerbench("targets").out
    assert (listing.count("needs tosa-tools"), listing.count("broken coremltools")) == (7, 1)
    assert "built from source" in lowerbench("run", "-t", "coreml").error()
    jobs, skipped = make_jobs([], [], Settings())
    assert {entry.name for job in jobs for entry in job.targets} == {"xnnpack"}
    assert ["tosa-tools" in line for line in skipped] == [False, True]


def test_a_missing_add_on_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "arm_flip", None)
    command = install_command("arm-flip")
    assert lowerbench("run", "--target", "ethos-u85").error().endswith(command)
    listing = lowerbench("targets").out
    assert command in listing
    assert listing.count("needs arm-flip") == 7


@pytest.fixture
def advice(tmp_path, monkeypatch):
    """The words of the advice, had pip installed lowerbench from `origin`."""

    def words(origin):
        if origin:
            (tmp_path / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.setattr(metadata, "distribution", lambda _: metadata.PathDistribution(tmp_path))
        command = shlex.split(install_command("arm-flip"))
        assert command[:4] == [sys.executable, "-m", "pip", "install"]
        return command[4:]

    return words


def test_advice_after_a_git_install_names_the_same_commit(advice):
    vcs = {"vcs": "git", "commit_id": "abc123"}
    assert advice({"url": "file:///kit", "vcs_info": vcs, "subdirectory": "integration"}) == [
        "git+file:///kit@abc123#subdirectory=packages/core-dimorder",
        "git+file:///kit@abc123#subdirectory=packages/arm-flip",
    ]


def test_advice_after_an_install_from_a_checkout_names_its_folders(advice):
    assert advice({"url": (CHECKOUT / "integration").as_uri(), "dir_info": {}}) == [
        str(CHECKOUT / "packages" / name) for name in ("core-dimorder", "arm-flip")
    ]


def test_advice_after_a_wheel_install_names_the_wheels_beside_it(advice, tmp_path):
    (tmp_path / "my dist").mkdir()
    names = ("lowerbench", "core_dimorder", "arm_flip")
    wheels = [tmp_path / "my dist" / f"{name}-0.1.0-py3-none-any.whl" for name in names]
    for wheel in wheels:
        wheel.touch()
    assert advice({"url": wheels[0].as_uri(), "archive_info": {}}) == list(map(str, wheels[1:]))


def test_advice_is_never_a_bare_name(advice):
    assert all("/packages/" in word for word in advice(None))


def test_the_runtime_loads_before_the_quantized_kernels():
    """The other order makes XNNPACK several times slower, and so every latency wrong."""
    script = "import sys, lowerbench.runs.scheduler; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    runtime = loaded.index("executorch.extension.pybindings.portable_lib")
    assert runtime < loaded.index("executorch.kernels.quantized")
