"""Models as people write them, and files that are not models at all."""

import io
import re
import shlex
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import bench_models
import huggingface_hub
import numpy as np
import pytest
import torch
from bench_command import HERE, SCRIPT, lowerbench, member, run
from executorch.runtime import Runtime
from PIL import Image

from lowerbench.image_files import find_images
from lowerbench.models import loading, photos, sources, subject
from lowerbench.models.model import Call, Model, Normalization
from lowerbench.settings import Settings

UNTIDY = """\
import argparse, torch
from neighbour import Net
argparse.ArgumentParser().parse_args()
print("loading \N{SNOWMAN}")
ModelUnderTest = Net()
ModelInputs = torch.zeros(1, 3, 8, 8)
ModelKwargs = {"gain": torch.ones(4, 1, 1)}
if __name__ == "__main__":
    raise SystemExit("training starts")
"""
NEIGHBOUR = """\
import torch
class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Conv2d(3, 4, 1), torch.nn.Dropout())
    def forward(self, x, *, gain):
        if torch.compiler.is_exporting():
            print("exported")
        return {"maps": super().forward(x) * gain}
"""


def declared_shape(finished, model):
    program = Runtime.get().load_program(finished.folder / finished.result(model)["pte"])
    return program.metadata("forward").input_tensor_meta(0).sizes()


def test_an_untidy_script_runs_and_is_exported_once(tmp_path):
    script = tmp_path / "my models" / "Best Net.PY"
    script.parent.mkdir()
    script.write_text(UNTIDY, encoding="utf-8-sig", newline="\r\n")
    script.with_name("neighbour.py").write_text(NEIGHBOUR)
    options = ["--input-shape=1,3,12,10", "--channels-last"]
    finished = run(tmp_path / "out", script, *options, targets=["Portable", "XNNPACK"])
    assert finished.code == 0, finished.out
    assert "training mode" in finished.out
    assert "loading" not in finished.out + finished.err
    assert declared_shape(finished, "Best Net.PY") == (1, 3, 12, 10)
    logs = "".join(log.read_text() for log in (tmp_path / "out" / "logs").iterdir())
    assert logs.splitlines().count("exported") == 1


def test_keywords_state_and_saved_programs_work_side_by_side(tmp_path):
    saved = tmp_path / "saved net.PT2"
    with saved.open("wb") as file:
        module, inputs, shapes = bench_models.dynamic()
        torch.export.save(torch.export.export(module, inputs, dynamic_shapes=shapes), file)
    models = [member("keywords"), member("state*"), saved]
    finished = run(tmp_path / "out", *models, "--channels-last", "--jobs=2")
    assert finished.code == 0, finished.out
    order = [result["model"] for result in finished.report["results"][::2]]
    assert order == [member("keywords"), member("stateful"), str(saved)]
    assert declared_shape(finished, "saved net.PT2") == (1, 3, 16, 6)


def test_the_readme_example_runs(tmp_path, monkeypatch):
    readme = (HERE.parent / "README.md").read_text()
    (tmp_path / "model.py").write_text(re.search(r"```python\n(.*?)```", readme, re.S)[1])
    monkeypatch.chdir(tmp_path)
    command = re.search(r"^lowerbench (run model\.py.*)$", readme, re.M)[1]
    finished = lowerbench(*shlex.split(command))
    assert finished.code == 0, finished.out + finished.err
    assert (tmp_path / "lowerbench-out" / "report.html").exists()


def saved_by(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def exported_program():
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    return saved_by(lambda file: torch.export.save(program, file))


def hollow_archive(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/archive_format", "pt2")


LINEAR = b"import torch\nModelUnderTest = torch.nn.Linear(2, 2)\n"
BAD_FILES = {
    "empty.py": (lambda: b"", "is empty"),
    "empty.pt2": (lambda: b"", "is empty"),
    "cut.pt2": (lambda: exported_program()[:900], "truncated"),
    "hollow.pt2": (lambda: saved_by(hollow_archive), "is damaged"),
    "notes.txt": (lambda: b"resnet", "neither a Python script nor an exported program"),
    "weights.pt2": (lambda: saved_by(lambda file: torch.save({}, file)), "state_dict"),
    "traced.pt": (
        lambda: saved_by(lambda f: torch.jit.save(torch.jit.script(torch.nn.ReLU()), f)),
        "TorchScript",
    ),
    "syntax.py": (lambda: b"x = 1\ndef f(:\n", "syntax.py:2: SyntaxError"),
    "raises.py": (lambda: b"\nimport no_such_module\n", "raises.py:2 `import no_such_module`"),
    "exits.py": (lambda: b"raise SystemExit(0)", "the script exits"),
    "no_model.py": (lambda: "x = 1".encode("utf-16"), "defines no model"),
    "no_module.py": (lambda: b"ModelUnderTest = len\nModelInputs = ()", "torch.nn.Module"),
    "no_inputs.py": (lambda: LINEAR, "no ModelInputs"),
    "bad_shape.py": (lambda: LINEAR + b"ModelInputs = torch.ones(3)", "inputs of shape [3]"),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gives_one_message_and_no_report(tmp_path, name):
    content, words = BAD_FILES[name]
    (tmp_path / name).write_bytes(content())
    message = run(tmp_path / "out", tmp_path / name).error()
    assert name in message
    assert words in message
    assert not (tmp_path / "out" / "report.json").exists()


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("timm:resnet18.a1_in1", "Did you mean resnet18.a1_in1k?"),
        ("torchvision:mobilenetv2", "Did you mean mobilenet_v2?"),
        ("torchvison:resnet18", "Did you mean torchvision?"),
        ("zoo:u-net", "Did you mean unet?"),
        (f"{SCRIPT}:MODEL", "Did you mean MODELS?"),
        (member("plane"), "Did you mean plain?"),
        (f"{SCRIPT}:nn", "must be a function"),
        (HERE / "bench_model.py", f"Did you mean {SCRIPT}?"),
        (HERE, "Is a directory"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_unknown_model_is_found_before_any_work(tmp_path, model, words):
    finished = run(tmp_path, member("plain"), model)
    assert words in finished.error()
    assert "exporting" not in finished.err


def samples_of(example, **settings):
    model = Model(torch.nn.Identity(), Call((example,), {}))
    return [call.args[0] for call in subject.run_eagerly(model, Settings(**settings))[0].distinct]


def test_the_users_images_are_the_samples(tmp_path):
    Image.new("RGB", (20, 10), (255, 0, 0)).save(tmp_path / "a red.PNG")
    (tmp_path / "more").mkdir()
    Image.fromarray(np.full((9, 9), 0x8000, np.uint16)).save(tmp_path / "more" / "grey.png")
    (tmp_path / "labels.txt").write_text("red")
    (tmp_path / "._a red.PNG").write_text("a file manager's notes")
    images = find_images(tmp_path)

    red, grey = samples_of(torch.zeros(1, 3, 4, 6), images=images, mean=(0.5,), std=(0.25,))
    assert red[0, :, 0, 0].tolist() == [2, -2, -2]
    assert grey.abs().max() < 0.01
    red, _ = samples_of(torch.zeros(1, 4, 6, 3, dtype=torch.uint8), images=images)
    assert red[0, 0, 0].tolist() == [255, 0, 0]


def test_a_damaged_image_is_named(tmp_path):
    (tmp_path / "cat.jpg").write_bytes(b"\xff\xd8\xff")
    assert "cat.jpg" in run(tmp_path / "out", member("plain"), "--images", tmp_path).error()


@pytest.mark.parametrize("shape", [(2, 3, 8, 8), (1, 3, 4, 8, 8), (1, 8, 8, 1), (5, 7)])
def test_a_constant_example_is_not_the_only_sample(shape):
    example, *others = samples_of(torch.zeros(shape))
    assert others
    assert all(x.shape == example.shape and not torch.equal(x, x.flip(-2)) for x in others)


@pytest.mark.parametrize("shape", [(1, 24, 32, 3), (24, 32, 3), (2, 24, 32, 4)])
def test_a_frame_of_bytes_gets_photographs_whatever_its_example(shape):
    _, frame, *_ = samples_of(torch.randint(100, 110, shape, dtype=torch.uint8))
    cat = photos.read(photos.stand_ins()[0], width=32, height=24, channels=3)
    first = frame.view(-1, 24, 32, shape[-1])[0]
    assert torch.equal(first[..., :3], (255 * cat).round().to(torch.uint8))
    assert (first[..., 3:] == 255).all()


def test_a_video_moves():
    clip = photos.photograph(photos.stand_ins(), torch.zeros(1, 3, 4, 8, 8), Normalization())
    assert torch.equal(clip[:, :, 0, :, 1:], clip[:, :, 1, :, :-1])


@pytest.fixture
def no_weights(monkeypatch, tmp_path):
    """Sends every download to a server on loopback that has nothing."""

    class Refusing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

        do_CONNECT = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("urllib.request._opener", None)
        monkeypatch.setenv("https_proxy", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()


@pytest.mark.parametrize("name", ["timm:resnet10t", "torchvision:resnet18"])
def test_without_a_download_the_weights_are_seeded_and_outputs_follow_inputs(no_weights, name):
    settings = Settings(input_shapes=((1, 3, 64, 64),))

    def outputs():
        model = loading.load(sources.parse(name), settings)
        assert "could not be downloaded" in model.notes[0]
        assert "404" in model.notes[0]
        return [seen.outputs[0] for seen in subject.run_eagerly(model, settings)[1]]

    first, second, _ = outputs()
    assert (first - second).std() > 0.1 * first.std()
    assert torch.equal(first, outputs()[0])


@pytest.mark.sweep
def test_the_showcase_has_a_gain_on_each_backend(tmp_path):
    finished = run(tmp_path, targets=())
    assert finished.code == 0, finished.out
    assert finished.stock_fails("resnet18.a1_in1k", "xnnpack")
    assert finished.stock_fails("unet_panorama", "coreml")
    cpu, npu = (
        [finished.result("unet_panorama", target, variant) for variant in ("stock", "fixed")]
        for target in ("xnnpack", "ethos-u55")
    )
    assert cpu[0]["delegation"]["delegates"] > cpu[1]["delegation"]["delegates"] == 1
    assert npu[0]["latency"]["cycles"] > npu[1]["latency"]["cycles"]
    for target in ("xnnpack", "ethos-u55"):
        signature = finished.result("zoo:camera", target)["signature"]
        types = [port["dtype"] for port in (*signature["inputs"], *signature["outputs"])]
        assert types == ["uint8", "int32"]
    camera = finished.result("zoo:camera", "ethos-u55")
    assert camera["signature"]["kernels"] == []
    steps = [step for step in camera["profile"]["operators"] if step["operator"] == "Argmax"]
    assert [step["file"] for step in steps] == ["lowerbench/models/networks.py"]
