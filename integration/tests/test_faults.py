"""Workers that die, runs that are stopped, and folders that are shared."""

import inspect
import json
import os
import re
import resource
import signal
import subprocess
import time

import bench_models
import psutil
import pytest
from bench_command import COMMAND, SCRIPT, lowerbench, member, run

from lowerbench.runs import session
from lowerbench.runs.folder import Folder


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return run(tmp_path_factory.mktemp("faults"), f"{SCRIPT}:FAULTS", member("channels_last"))


@pytest.mark.parametrize(
    ("model", "status", "stage", "words"),
    [
        ("aborts", "lower_failed", "lower", "SIGABRT"),
        ("killed", "lower_failed", "lower", "out of memory"),
        ("exhausts_memory", "lower_failed", "model", "out of memory"),
        ("raises", "lower_failed", "model", "FileNotFoundError: best.ckpt"),
        ("unexportable", "lower_failed", "export", "`if x.sum() > 0:`"),
        ("flipped", "mismatch", "compare", "is flipped along axis 2"),
        ("nan", "mismatch", "compare", "NaN"),
        ("no_output", "unverified", "compare", "no values"),
        ("dead", "unverified", "compare", "no output depends on the inputs"),
    ],
)
def test_a_fault_is_a_result_with_a_stage_a_cause_and_a_log(faults, model, status, stage, words):
    result = faults.result(model)
    assert (result["status"], result["failure"]["stage"]) == (status, stage)
    assert words in result["failure"]["cause"]
    assert "\n" not in result["failure"]["cause"]
    assert (faults.folder / result["log"]).exists()


def test_the_run_goes_on_after_faults(faults):
    assert faults.result("last")["status"] == "ok"
    assert faults.report["complete"]
    assert faults.code == 1


def test_a_rejected_export_names_the_users_line(faults):
    line = inspect.getsourcelines(bench_models.rejected_by_export)[1] + 1
    assert faults.result("unexportable")["failure"]["cause"].startswith(f"bench_models.py:{line} ")


def test_a_kernels_complaint_is_the_cause(faults):
    stock = faults.result("channels_last", variant="stock")
    assert stock["status"] == "run_failed", "stock has caught up"
    assert stock["failure"]["cause"].startswith("aten::_softmax.out: Check failed")
    assert faults.result("channels_last")["status"] == "ok"


def test_a_long_lowering_shows_its_stage_and_its_time_in_a_pipe(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "_LONGEST_SILENCE_SECONDS", 1)
    (script := tmp_path / "slow.py").write_text(
        "import time, torch\nModelUnderTest, ModelInputs = torch.nn.Tanh(), torch.rand(4)\n"
        "def ModelPasses(target): time.sleep(3)"
    )
    finished = run(tmp_path, script, "--no-stock")
    assert re.search(r"slow.py on portable, fixed: at stage lower, \d+ s so far", finished.err)


def test_a_hang_times_out_and_leaves_no_process(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    finished = run(tmp_path, member("hangs", "HANGS"), "--timeout=3", "--jobs=2")
    assert "timed out after 3 s" in finished.result("hangs")["failure"]["cause"]
    assert set(psutil.Process().children(recursive=True)) <= before


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_ctrl_c_leaves_a_report_of_what_finished_and_no_process(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    command = [*COMMAND, "run", f"{SCRIPT}:HANGS", "-t", "portable", "-o", tmp_path]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            next(line for line in process.stderr if line.endswith("[hangs]\n"))
            # The session, the model's worker, the trial, and the trial's own subprocess.
            wait_until(lambda: len(psutil.Process(process.pid).children(recursive=True)) == 4)
            family = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    wait_until(lambda: not any(map(is_alive, family)))
    report = json.loads((tmp_path / "report.json").read_text())
    assert [result["status"] for result in report["results"]] == ["ok", "ok"]
    assert not report["complete"]
    assert not list(scratch.glob("lowerbench*"))


def test_a_disk_that_takes_no_more_leaves_a_valid_report(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    script = tmp_path / "big.py"
    script.write_text(
        "import resource, torch\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, {limits[1]}))\n"
        "ModelUnderTest, ModelInputs = torch.nn.Linear(500, 500), torch.randn(500)\n"
    )
    finished = run(tmp_path / "out", member("plain"), script, member("flip"))
    assert finished.code == 1
    assert "the disk is full" in finished.err
    assert [r["status"] for r in finished.report["results"]] == ["ok", "ok", "lower_failed"]
    assert finished.result("big.py", variant="stock")["pte"] is None
    assert not [path for path in finished.folder.iterdir() if "big" in path.name]
    assert lowerbench("show", finished.folder).code == 0


@pytest.mark.parametrize("name", ["report.json", "report.md", "report.html"])
def test_someone_elses_report_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert "did not write it" in run(tmp_path, member("plain")).error()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_only_our_own_earlier_files_are_replaced(tmp_path):
    with Folder.open(tmp_path / "first") as folder:
        name = folder.pte("net", "portable", "fixed").name
    (tmp_path / name).write_text("theirs")
    with Folder.open(tmp_path) as folder:
        ours = folder.pte("net", "portable", "fixed")
        ours.write_text("ours")
    with Folder.open(tmp_path) as folder:
        assert folder.pte("net", "portable", "fixed") == ours
    assert not ours.exists()
    assert (tmp_path / name).read_text() == "theirs"


def test_a_second_run_reuses_the_folder_and_bad_input_leaves_it_alone(tmp_path):
    assert run(tmp_path, member("raises", "FAULTS")).code == 1
    assert run(tmp_path, member("unexportable", "FAULTS")).code == 1
    finished = run(tmp_path, "zoo:nothing")
    assert finished.error()
    assert finished.result("unexportable")


def test_two_runs_cannot_share_a_folder(tmp_path):
    with Folder.open(tmp_path):
        assert "another run" in run(tmp_path, member("plain")).error()
