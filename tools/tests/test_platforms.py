"""On each supported platform, lowerbench with all its extras installs from wheels alone."""

import os
import sys

import pytest
from packaging.requirements import Requirement

from train_sandbox import ADD_ONS, DIRECTORIES, ROOT, Repository
from user_environment import run

BOTH = set(ADD_ONS)
LINUX = {"sys_platform": "linux", "platform_release": "6.8.0-45-generic"}
MAC = {"sys_platform": "darwin", "platform_machine": "arm64"}

# uv's name for the platform, what markers see there, the macOS version, and the add-ons that work.
PLATFORMS = {
    "Linux x86-64": ("x86_64-manylinux_2_28", LINUX | {"platform_machine": "x86_64"}, "", BOTH),
    "Linux aarch64": (
        "aarch64-manylinux_2_28",
        LINUX | {"platform_machine": "aarch64"},
        "",
        {"arm-flip"},
    ),
    "macOS 14": (
        "aarch64-apple-darwin",
        MAC | {"platform_release": "23.6.0"},
        "14.0",
        {"coreml-padfix"},
    ),
    "macOS 15": ("aarch64-apple-darwin", MAC | {"platform_release": "24.6.0"}, "15.0", BOTH),
}


def needs(package, environment):
    """What `package` and our packages below it require, with every extra, as bare requirements."""
    project = Repository(ROOT).project(package)
    extras = project.get("optional-dependencies", {}).values()
    for need in map(Requirement, [*project["dependencies"], *(t for each in extras for t in each)]):
        if need.marker is None or need.marker.evaluate(environment):
            need.marker = None
            yield need
            yield from needs(need.name, environment) if need.name in DIRECTORIES else ()


@pytest.mark.parametrize(
    "python", ["3.11", *(pytest.param(v, marks=pytest.mark.sweep) for v in ("3.13", "3.14"))]
)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_install_resolves_with_the_add_ons_that_work_there(platform, python):
    triple, markers, macos, add_ons = PLATFORMS[platform]
    found = list(needs("lowerbench", markers | {"python_version": python}))
    assert {need.name for need in found} & BOTH == (set() if python == "3.14" else add_ons)

    compiled = ("ethos-u-vela", "coremltools", "executorch", "ml-dtypes", "torch", "tosa-tools")
    run(
        *(sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet"),
        *(f"--python-platform={triple}", f"--python-version={python}"),
        *(f"--only-binary={name}" for name in compiled),
        input="\n".join(str(need) for need in found if need.name not in DIRECTORIES),
        env=os.environ | ({"MACOSX_DEPLOYMENT_TARGET": macos} if macos else {}),
        cwd=ROOT,  # The workspace's constraints apply.
    )
