"""What each of the camera's rules saves on Core ML, by leaving it out."""

import pytest
import torch
from test_camera import models
from test_coreml_padfix import lower

from coreml_padfix import CoreMLPartitioner, mil


def bytes_written(name):
    model, *inputs = dict(models())[name]
    pte = lower(torch.export.export(model.eval(), tuple(inputs)), CoreMLPartitioner())
    return sum(delegate.bytes_written for delegate in mil.delegates(pte))


@pytest.mark.parametrize(
    ("rule", "name"), [("fold-front-end", "BGR, mean and deviation"), ("drop-monotonic", "labels")]
)
def test_a_rule_pays(rule, name, figure, monkeypatch):
    whole = bytes_written(name)
    others = tuple(each for each in CoreMLPartitioner.RULES if each.name != rule)
    monkeypatch.setattr(CoreMLPartitioner, "RULES", others)
    saved = 1 - whole / bytes_written(name)
    kind = "counted in the serialized MIL"
    figure(f"{rule} on {name}, Core ML: share of the written bytes saved", saved, kind=kind)
    assert saved >= 0.03
