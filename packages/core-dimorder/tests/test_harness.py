"""The control "stock fails" is met only by a failure of the toolchain."""

import os

import pytest
import torch
from dimorder_harness import Calls, fails, lower_on_stock


def test_a_failure_of_the_toolchain_is_told_from_a_broken_test():
    x = torch.ones(2)
    pte = lower_on_stock(Calls(torch.neg), x)
    assert not fails(lambda: pte.assert_matches(Calls(torch.neg), (x,)))
    assert fails(lambda: pte.assert_matches(Calls(torch.abs), (x,)))
    assert fails(lambda: pte.load()(torch.ones(3)))
    assert fails(os.abort)
    with pytest.raises(RuntimeError, match=r"(?s)The test itself is broken.*no_such_check"):
        fails(lambda: pte.no_such_check())
    with pytest.raises(RuntimeError, match="The test itself is broken"):
        fails(lambda: pte.assert_matches(Calls(lambda: x), (x,)))
