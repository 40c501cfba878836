"""`--target NAME` keeps only that target's tests, and `--target none` those of no target."""

from pathlib import Path

import pytest

from lowerbench import targets


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        action="append",
        choices=["none", *(entry.name for entry in targets.CATALOGUE)],
        help="run only lowerbench's tests of this target; repeatable (default: all installed)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "targets(*names): a test of only these lowerbench targets")


def _chosen(config):
    installed = [entry.name for entry in targets.CATALOGUE if not entry.obstacle()]
    return config.getoption("target", None) or ["none", *installed]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("targets")
        metafunc.parametrize(
            "target", marker.args if marker else [e.name for e in targets.CATALOGUE]
        )


def _target_of(item):
    return item.callspec.params.get("target", "none") if hasattr(item, "callspec") else "none"


def pytest_collection_modifyitems(config, items):
    chosen = _chosen(config)
    ours = [item for item in items if item.path.parent == Path(__file__).parent]
    dropped = {item for item in ours if _target_of(item) not in chosen}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def _obstacle(target):
    """Why `target` cannot work here, for those that need more than a session can install."""
    return targets.BY_NAME[target].why_not() if target.startswith(("vgf", "xnnpack-arm64")) else ""


def pytest_runtest_setup(item):
    if reason := _obstacle(_target_of(item)):
        pytest.skip(reason)
