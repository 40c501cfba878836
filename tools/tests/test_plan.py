"""Who boards the train, at what version, and when it refuses."""

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from train.commit import with_floor
from train.plan import bump, make_plan
from train_sandbox import ADD_ONS, CORE, DIRECTORIES

DEPENDENTS = [*ADD_ONS, "lowerbench"]


def boarding(repository):
    return {package.name: str(package.version) for package in make_plan(repository.root).boarding}


@pytest.mark.parametrize(
    ("kinds", "version"),
    [
        (["doc"], "0.1.1"),
        (["bugfix"], "0.1.1"),
        (["bugfix", "feature"], "0.2.0"),
        (["breaking", "bugfix"], "0.2.0"),
    ],
)
def test_the_weightiest_fragment_sets_the_bump_of_its_package_alone(released, kinds, version):
    for kind in kinds:
        released.add_fragments(kind, "lowerbench")
    assert boarding(released) == {"lowerbench": version}


@pytest.mark.parametrize(
    ("old", "part", "new"),
    [
        ("1.2.3", "major", "2.0.0"),
        ("0.3.1", "major", "0.4.0"),
        ("1.9.3", "minor", "1.10.0"),
        ("0.0.0", "patch", "0.1.0"),
    ],
)
def test_a_bump_resets_the_lower_parts(old, part, new):
    assert str(bump(Version(old), {part})) == new


def test_a_new_floor_keeps_the_rest_of_the_requirement():
    need = Requirement("core[a]>=0.1,<0.4,!=0.3.1; sys_platform == 'linux'")
    expected = Requirement("core[a]>=0.2.0,<0.4,!=0.3.1; sys_platform == 'linux'")
    assert Requirement(with_floor(need, Version("0.2.0"))) == expected


def test_a_dry_run_shows_the_plan_and_changes_nothing(released):
    released.add_fragments("bugfix", "arm-flip", text="A flip of no axes lowers.")
    before = released.state()
    shown = released.release("--dry-run")
    assert "arm-flip 0.1.0 -> 0.1.1" in shown
    assert "- A flip of no axes lowers." in shown
    assert "core-dimorder stays at 0.1.0" in shown
    assert released.state() == before


@pytest.mark.parametrize("name", ["README.md", "untracked.txt"])
def test_a_dirty_tree_is_refused(released, name):
    released.add_fragments("bugfix", CORE)
    released.path(CORE, name).write_text("Not committed.")
    message = released.refusal()
    assert "dirty" in message
    assert name in message


def test_a_core_out_of_its_dependents_ranges_is_refused_until_they_are_widened(released):
    released.add_fragments("feature", CORE)
    message = released.refusal()
    for name in DEPENDENTS:
        assert f"{name} 0.1.0 requires core-dimorder<0.2,>=0.1.0" in message
        assert f"{DIRECTORIES[name]}/pyproject.toml admit it (for example <0.3.0)" in message
        released.edit(name, "<0.2", "<0.3")
    released.add_fragments("bugfix", *DEPENDENTS)
    assert boarding(released) == {CORE: "0.2.0", **dict.fromkeys(DEPENDENTS, "0.1.1")}


@pytest.mark.parametrize("options", [(), ("--no-tags",)], ids=["tags", "no-tags"])
def test_a_widened_range_counts_only_once_it_ships(first_release, tmp_path, options):
    repository = first_release.clone(tmp_path / "clone", *options)
    for name in DEPENDENTS:
        repository.edit(name, "<0.2", "<0.3")
    repository.add_fragments("feature", CORE, "coreml-padfix", "lowerbench")
    message = repository.refusal()
    assert "add a fragment to packages/arm-flip/changelog.d" in message
    assert "coreml-padfix" not in message


def test_the_ranges_in_lowerbenchs_extras_count(released):
    released.add_fragments("feature", "arm-flip")
    assert "lowerbench 0.1.0 requires arm-flip<0.2,>=0.1.0" in released.refusal()


def test_an_add_on_cannot_ask_for_a_core_that_is_yet_to_come(released):
    released.edit("arm-flip", "core-dimorder>=0.1.0", "core-dimorder>=0.1.5")
    released.add_fragments("bugfix", "arm-flip")
    assert "leaves out core-dimorder 0.1.0" in released.refusal()


def test_an_add_on_cannot_leave_before_the_first_core(unreleased):
    unreleased.add_fragments("feature", "arm-flip")
    assert "core-dimorder, which has never been released" in unreleased.refusal()


@pytest.mark.parametrize(
    ("kind", "text", "reason"), [("fix", "Text.", "KIND is one of"), ("bugfix", "\n", "is empty")]
)
def test_a_fragment_that_would_be_lost_is_refused(released, kind, text, reason):
    released.add_fragments(kind, CORE, text=text)
    assert reason in released.refusal()


def test_a_version_that_is_tagged_already_is_refused(released):
    released.git("tag", "core-dimorder-v0.1.1")
    released.add_fragments("bugfix", CORE)
    assert "core-dimorder-v0.1.1 exists already" in released.refusal()


def test_a_shallow_clone_is_refused(first_release, tmp_path):
    assert "--unshallow" in first_release.clone(tmp_path / "clone", "--depth=1").refusal()
