"""Which ExecuTorch releases work, and a guard for the hooks that we override."""

import functools
import warnings
from importlib import metadata

from packaging.version import Version

NEWEST_TESTED = Version("1.6.0")


def require_hooks(owner: object, *names: str) -> None:
    """Raise unless the upstream class or module `owner` still has every hook in `names`.

    An override of a hook that upstream has dropped is never called, so the fix would silently
    not apply. The first call in a process also warns if ExecuTorch is newer than any tested.
    """
    installed = metadata.version("executorch")
    _warn_if_untested(installed)
    for name in names:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"ExecuTorch {installed} has no {getattr(owner, '__name__', owner)}.{name}, which "
                f"lowerkit needs. Install executorch=={NEWEST_TESTED}, or a newer lowerkit."
            )


@functools.cache
def _warn_if_untested(installed: str) -> None:
    if Version(Version(installed).base_version) > NEWEST_TESTED:
        warnings.warn(
            f"ExecuTorch {installed} is newer than {NEWEST_TESTED}, the newest release that "
            "lowerkit was tested with. Compare the lowered program's outputs with eager.",
            stacklevel=4,
        )
