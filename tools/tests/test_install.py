"""The install check: each package outside the checkout, by each route that the READMEs give."""

import json
import shlex
import sys

import pytest

from train_sandbox import ADD_ONS, CORE, DIRECTORIES
from user_environment import SMOKE, Environment, run

pytestmark = pytest.mark.sweep


@pytest.fixture(scope="module")
def no_index(tmp_path_factory):
    """Options that leave an installer nothing to fetch but the build backend, for git URLs."""
    directory = tmp_path_factory.mktemp("build-backend")
    run(sys.executable, "-m", "pip", "download", "--dest", directory, "hatchling")
    return "--no-index", "--find-links", directory


@pytest.fixture(scope="module")
def environments(tmp_path_factory):
    """One per package for all routes: pip would copy 5 GB of third-party packages into each."""
    return {
        name: Environment(tmp_path_factory.mktemp(name) / "venv", name)
        for name in [*ADD_ONS, "lowerbench"]
    }


@pytest.fixture(params=["pip-wheel", "pip-git", "uv-wheel", "uv-git"])
def install(request, environments, first_release, no_index):
    installer, source = request.param.split("-")

    def location(name):
        if source == "git":
            return f"git+{first_release.root.as_uri()}#subdirectory={DIRECTORIES[name].as_posix()}"
        (wheel,) = first_release.root.glob(f"dist/{name.replace('-', '_')}-*.whl")
        return wheel

    def install(name):
        # From a git URL, uv finds the core through the workspace. All other routes must name it.
        named = [name] if request.param == "uv-git" else [CORE, name]
        environment = environments[name]
        environment.install(installer, *no_index, *map(location, named))
        assert environment.our_packages() == {CORE: "0.1.0", name: "0.1.0"}
        return environment

    return install


@pytest.mark.parametrize("add_on", ADD_ONS)
def test_an_add_on_works_without_the_other(install, add_on):
    install(add_on).lower_with(add_on)


def test_lowerbench_runs_and_says_how_to_get_a_missing_target(install, no_index, tmp_path):
    environment = install("lowerbench")
    command = ("lowerbench", "run", SMOKE / "small_model.py", "-o", tmp_path, "--target")

    environment.run(*command, "xnnpack")
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [row["status"] for row in results if row["variant"] == "fixed"] == ["ok"]

    complaint = environment.run(*command, "coreml", expect=2).stderr
    environment.run(*shlex.split(complaint.partition("Install coreml-padfix with:")[2]), *no_index)
    assert set(environment.our_packages()) == {CORE, "coreml-padfix", "lowerbench"}
