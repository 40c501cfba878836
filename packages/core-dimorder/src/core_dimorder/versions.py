"""Which ExecuTorch releases work, and a guard for the hooks that we override."""

import functools
import warnings
from importlib import metadata

from packaging.version import Version

NEWEST_TESTED = Version("1.6.0")


def installed() -> Version:
    """The installed ExecuTorch release, without a local or development suffix."""
    return Version(Version(metadata.version("executorch")).base_version)


def require_hooks(owner: object, *names: str) -> None:
    """Raise unless the upstream class or module `owner` still has every hook in `names`.

    An override of a hook that upstream has dropped is never called, so the fix would silently
    not apply. The first call in a process also warns if ExecuTorch is newer than any tested.
    """
    _warn_if_untested(installed())
    for name in names:
        if not hasattr(owner, name):
            hook = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
            raise RuntimeError(
                f"ExecuTorch {installed()} has no {hook}, which lowerkit needs. "
                f"Install executorch=={NEWEST_TESTED}, or a newer lowerkit."
            )


@functools.cache
def _warn_if_untested(release: Version) -> None:
    if release > NEWEST_TESTED:
        warnings.warn(
            f"ExecuTorch {release} is newer than {NEWEST_TESTED}, the newest release that "
            "lowerkit was tested with. Compare the lowered program's outputs with eager.",
            stacklevel=4,
        )
