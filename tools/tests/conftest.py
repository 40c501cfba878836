import os

import pytest

from train_sandbox import DIRECTORIES, Repository


@pytest.fixture(scope="session", autouse=True)
def _own_identity():
    """Keep the user's git settings and publishing credentials out of the copies."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("UV_PUBLISH_", "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")):
                patch.delenv(name)
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        for role in ("AUTHOR", "COMMITTER"):
            patch.setenv(f"GIT_{role}_NAME", "train test")
            patch.setenv(f"GIT_{role}_EMAIL", "train@example.invalid")
        patch.setenv("UV_PUBLISH_USERNAME", "anonymous")
        patch.setenv("UV_PUBLISH_PASSWORD", "unchecked")
        yield


@pytest.fixture
def unreleased(tmp_path):
    return Repository.unreleased(tmp_path / "unreleased")


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """Every package cut at 0.1.0, and not published. Shared, so leave it unchanged."""
    repository = Repository.unreleased(tmp_path_factory.mktemp("first-release"))
    repository.add_fragments("feature", *DIRECTORIES, text="The first release.")
    repository.release()
    return repository


@pytest.fixture
def released(first_release, tmp_path):
    return first_release.clone(tmp_path / "released")
