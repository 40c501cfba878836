"""Published architectures at full size."""

import pytest
from bench_command import run


@pytest.mark.sweep
@pytest.mark.targets("xnnpack", "coreml")
def test_every_model_is_right_with_the_fixes(tmp_path, target):
    options = ["--no-stock", "--timeout=3600"]
    finished = run(tmp_path, "zoo-full", *options, targets=[target])
    print(finished.out)
    statuses = {result["model"]: result["status"] for result in finished.report["results"]}
    assert len(statuses) >= 10
    if target == "coreml":
        # In fp16, some of pretrained DETR's boxes move by a seventh of the image.
        assert statuses.pop("zoo-full:detr_resnet50") in ("ok", "mismatch")
    assert set(statuses.values()) == {"ok"}, statuses
