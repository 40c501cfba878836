import warnings

import pytest
from executorch.exir.backend.partitioner import Partitioner
from packaging.version import Version

from core_dimorder import require_hooks, versions


def test_a_removed_hook_is_an_error_that_names_it():
    with pytest.raises(RuntimeError, match=r"has no Partitioner\.long_gone.*Install executorch=="):
        require_hooks(Partitioner, "partition", "long_gone")


@pytest.mark.parametrize(("release", "count"), [("1.5.1", 0), ("1.6.0", 0), ("9.1.0", 1)])
def test_only_a_newer_release_warns_and_only_once(release, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            versions._warn_if_untested(Version(release))
    assert len(caught) == count
