"""Published architectures at full size."""

import pytest
from bench_command import assert_findings_hold, run

from lowerbench.models import zoo_full


@pytest.mark.sweep
@pytest.mark.targets("xnnpack", "coreml")
@pytest.mark.parametrize("name", zoo_full.MODELS)
def test_every_model_is_right_with_the_fixes(tmp_path, name, target):
    # fp16 itself moves some of pretrained DETR's boxes by a tenth of the image.
    precision = "fp32" if name == "detr_resnet50" else "fp16"
    options = "--no-stock", "--timeout=3600", f"--coreml-precision={precision}"
    finished = run(tmp_path, f"zoo-full:{name}", *options, targets=[target])
    print(finished.out)
    result = finished.result(name, target)
    assert result["status"] == "ok", result["failure"]
    assert_findings_hold(result)
