"""The install check: each package outside the checkout, by each route that the READMEs give."""

import json
import sys

import pytest

from train_sandbox import ADD_ONS, CORE, DIRECTORIES
from user_environment import SMOKE, Environment, run

pytestmark = pytest.mark.sweep


@pytest.fixture(scope="module")
def build_tools(tmp_path_factory):
    """Wheels of the build backend, so that a git URL can be built with no index."""
    directory = tmp_path_factory.mktemp("build-tools")
    run(sys.executable, "-m", "pip", "download", "--dest", directory, "hatchling")
    return directory


@pytest.fixture(scope="module")
def environments(tmp_path_factory):
    """One per package for all routes: pip would copy 5 GB of third-party packages into each."""
    return {
        name: Environment(tmp_path_factory.mktemp(name) / "venv", name)
        for name in [*ADD_ONS, "lowerbench"]
    }


@pytest.fixture(params=["pip-wheel", "pip-git", "uv-wheel", "uv-git"])
def install(request, environments, first_release, build_tools):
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
        offline = ("--no-index", "--find-links", build_tools)
        environment.install(installer, *offline, *map(location, named))
        assert environment.our_packages() == {CORE: "0.1.0", name: "0.1.0"}
        return environment

    return install


@pytest.mark.parametrize("add_on", ADD_ONS)
def test_an_add_on_works_without_the_other(install, add_on):
    install(add_on).lower_with(add_on)


def test_lowerbench_runs_and_says_how_to_get_a_missing_target(install, tmp_path):
    environment = install("lowerbench")
    command = ("lowerbench", "run", SMOKE / "small_model.py", "-o", tmp_path, "--target")

    environment.run(*command, "xnnpack")
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [row["status"] for row in results if row["variant"] == "fixed"] == ["ok"]

    advice = environment.run(*command, "ethos-u55", expect=2).stderr
    assert "pip install" in advice
    assert "arm-flip" in advice.replace("_", "-")
