"""A whole release to a pypiserver on loopback, and what users then install from it."""

import pytest

from train_sandbox import ADD_ONS, CORE, DIRECTORIES, loopback_index
from user_environment import Environment


def options(url):
    return "--publish-url", f"{url}/", "--check-url", f"{url}/simple/"


def uploads(shelf):
    """The files on the index, oldest first, each with the time of its upload."""
    times = {path.name: path.stat().st_mtime_ns for path in shelf.iterdir() if path.is_file()}
    return dict(sorted(times.items(), key=lambda item: item[1]))


@pytest.fixture
def shelf(tmp_path):
    (tmp_path / "shelf").mkdir()
    return tmp_path / "shelf"


@pytest.fixture(scope="module")
def published(first_release, tmp_path_factory):
    """The URL and the directory of an index that has the first release."""
    shelf = tmp_path_factory.mktemp("shelf")
    with loopback_index(shelf) as url:
        first_release.clone(tmp_path_factory.mktemp("clone")).release(*options(url))
        yield url, shelf


def test_each_package_is_published_after_those_that_it_needs(published):
    order = [name.split("-")[0] for name in uploads(published[1])]
    assert len(order) == 2 * len(DIRECTORIES)
    assert order[:2] == ["core_dimorder"] * 2
    assert order[-2:] == ["lowerbench"] * 2


@pytest.mark.parametrize("add_on", ADD_ONS)
@pytest.mark.sample(1)
def test_an_add_on_installs_alone_from_the_index_and_works(published, add_on, tmp_path):
    environment = Environment(tmp_path / "venv", add_on)
    environment.install("uv", f"--default-index={published[0]}/simple/", add_on)
    assert environment.our_packages() == {CORE: "0.1.0", add_on: "0.1.0"}
    environment.lower_with(add_on)


def test_a_second_run_finishes_an_upload_that_failed_half_way(unreleased, shelf):
    unreleased.add_fragments("feature", CORE, "arm-flip")
    # An index refuses a second file of one name. This one has other contents than ours.
    obstacle = shelf / "arm_flip-0.1.0.tar.gz"
    obstacle.write_text("in the way")
    with loopback_index(shelf) as url:
        failed = unreleased.train(*options(url))
        assert failed.returncode == 1
        assert obstacle.name in failed.stderr
        obstacle.unlink()
        half, refs = uploads(shelf), unreleased.git("show-ref")
        assert "core_dimorder-0.1.0.tar.gz" in half

        unreleased.release(*options(url))

    assert len(uploads(shelf)) == 4
    assert half.items() < uploads(shelf).items()
    assert unreleased.git("show-ref") == refs
