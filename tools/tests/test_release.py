"""Cutting a release, on copies of the repository."""

import pytest

from train_sandbox import CORE, DIRECTORIES


def distributions(repository):
    return {path.name: path.read_bytes() for path in (repository.root / "dist").iterdir()}


@pytest.mark.parametrize("name", DIRECTORIES)
def test_the_first_release_versions_logs_tags_and_builds_each_package(first_release, name):
    assert first_release.project(name)["version"] == "0.1.0"
    assert "- The first release." in first_release.path(name, "CHANGELOG.md").read_text()
    assert not list(first_release.path(name, "changelog.d").glob("*"))
    assert f"{name}-v0.1.0" in first_release.git("tag", "--points-at", "HEAD").split()
    stem = f"{name.replace('-', '_')}-0.1.0"
    assert {f"{stem}-py3-none-any.whl", f"{stem}.tar.gz"} <= set(distributions(first_release))
    assert not first_release.git("status", "--porcelain")


def test_floors_rise_to_the_siblings_that_left_on_the_same_train(first_release):
    project = first_release.project("lowerbench")
    assert "core-dimorder>=0.1.0,<0.2" in project["dependencies"]
    arm_flip, _ = project["optional-dependencies"]["arm"]
    assert arm_flip.startswith("arm-flip>=0.1.0,<0.2; python_version < '3.14' and")


def test_a_later_train_ships_nothing_of_a_package_without_fragments(first_release, released):
    released.path(CORE, "src/core_dimorder/unreleased.py").write_text("")
    released.add_fragments("bugfix", "arm-flip", text="A later fix.")
    released.release()

    assert released.tags() - first_release.tags() == {"arm-flip-v0.1.1"}
    changelog = released.path("arm-flip", "CHANGELOG.md").read_text()
    assert changelog.index("A later fix.") < changelog.index("The first release.")
    wheel = "core_dimorder-0.1.0-py3-none-any.whl"
    assert distributions(released)[wheel] == distributions(first_release)[wheel]


def test_a_clone_without_tags_gets_the_same_tags_and_bytes_back(first_release, tmp_path):
    repository = first_release.clone(tmp_path / "clone", "--no-tags")
    repository.path(CORE, "README.md").write_text("Written after the release.")
    repository.commit()
    head = repository.git("rev-parse", "HEAD")
    repository.release()

    assert repository.git("rev-parse", "HEAD") == head
    assert set(repository.git("tag", "--points-at", "HEAD~").split()) == first_release.tags()
    assert distributions(repository) == distributions(first_release)


@pytest.mark.parametrize(
    ("pattern", "replacement", "reason"),
    [
        (r"readme = .*", "", "twine check failed"),
        (r"license-files = .*", "license-files = []", "has no licence file"),
        (r"\Z", '\n[tool.hatch.build]\nexclude = ["py.typed"]\n', "has no py.typed"),
    ],
    ids=["readme", "licence", "py.typed"],
)
def test_a_bad_distribution_leaves_no_commit_or_tag(unreleased, pattern, replacement, reason):
    unreleased.edit(CORE, pattern, replacement)
    unreleased.add_fragments("feature", CORE)
    assert reason in unreleased.refusal()


def test_an_upload_needs_the_url_that_lets_it_resume(released):
    done = released.train("--publish-url", "http://127.0.0.1")
    assert done.returncode == 2
    assert "--check-url" in done.stderr
