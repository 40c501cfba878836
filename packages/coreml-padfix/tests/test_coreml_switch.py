"""With core_dimorder's switch on, stock's Core ML partitioner acts as ours."""

import pytest
import torch
from coreml_lowering import FP32, Model, export, lower_on_stock
from executorch.export import export as export_by_recipe
from executorch.export.target_recipes import get_ios_recipe
from torch import nn

from core_dimorder import enabled
from coreml_padfix import check, mil


def test_a_pad_is_delegated_with_the_callers_precision():
    model, x = (
        Model(lambda x: nn.functional.pad(x, (1,) * 6, "reflect") / 3),
        torch.randn(1, 2, 3, 4, 5),
    )
    with enabled() as findings:
        lowered = lower_on_stock(export(model, x), **FP32)
    assert findings
    assert (lowered.delegates, lowered.on_cpu, check(lowered.pte)) == (1, [], [])
    lowered.assert_matches(model, x, tolerance=1e-6)
    assert check(lower_on_stock(export(model, x), **FP32).pte), "stock's breaks a load rule again"


@pytest.mark.filterwarnings("ignore:This API and all of its related functionality")
def test_the_recipe_for_ios_gives_one_delegate_that_matches_eager():
    model = nn.Conv3d(2, 4, 3, padding=1, padding_mode="reflect").eval()
    x, recipe = torch.randn(1, 2, 4, 5, 6), get_ios_recipe()
    with enabled():
        session = export_by_recipe(model, [(x,)], recipe)
    (plan,), pte = session.get_executorch_program().execution_plan, session.get_pte_buffer()
    assert ([each.id for each in plan.delegates], plan.operators) == (["CoreMLBackend"], [])
    assert check(pte) == []
    (program,) = mil.delegates(pte)
    torch.testing.assert_close(program.run([x])[0], model(x), atol=5e-3, rtol=0)
