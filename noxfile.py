"""Tests, checks, benchmarks and releases.

Each session's environment has only the packages that the session is about, so an undeclared
dependency fails here. Arguments after `--` go to pytest, or to the release train.
"""

import functools
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import nox
from packaging.requirements import Requirement

nox.needs_version = ">=2026.10.20"
nox.options.default_venv_backend = "uv"
nox.options.allow_parallel = True

# The supported ExecuTorch releases, newest first, each with the torch that it was built for.
TORCH_FOR = {"1.6.0": "2.15.0", "1.5.1": "2.14.1"}
NEWEST = next(iter(TORCH_FOR))

CORE, COREML, ARM = "packages/core-dimorder", "packages/coreml-padfix", "packages/arm-flip"
LOWERBENCH = "integration"
PACKAGES = (ARM, CORE, COREML, LOWERBENCH)

# The add-ons that each lowerbench target needs.
TARGETS: dict[str, tuple[str, ...]] = {
    "vgf": (ARM,),
    "vgf-int8": (ARM,),
    "ethos-u55": (ARM,),
    "ethos-u65": (ARM,),
    "ethos-u85": (ARM,),
    "tosa-fp": (ARM,),
    "tosa-int": (ARM,),
    "coreml": (COREML,),
    "xnnpack-arm64": (),
    "xnnpack-arm64-int8": (),
    "xnnpack": (),
    "xnnpack-int8": (),
    "portable": (),
}


def works_here(path: str) -> bool:
    """Whether the package's toolchain has wheels for this platform, by lowerbench's markers."""
    extras = nox.project.load_toml(f"{LOWERBENCH}/pyproject.toml")["project"][
        "optional-dependencies"
    ]
    needs = [Requirement(text) for texts in extras.values() for text in texts]
    return all(n.marker.evaluate() for n in needs if n.marker and n.name == Path(path).name)


def install(
    session: nox.Session, *tested: str, also: tuple[str, ...] = (), release: str = NEWEST
) -> None:
    """Install the `tested` packages with their test groups, the core, and the packages `also`."""
    if not all(map(works_here, tested)):
        session.skip("Its toolchain has no wheels for this platform.")
    also = tuple(filter(works_here, also))
    share_downloads(session)
    session.install(
        f"executorch=={release}",
        f"torch=={TORCH_FOR[release]}",
        "--group=test",
        *(f"--editable={path}" for path in dict.fromkeys([CORE, *tested, *also])),
        *(f"--group={path}/pyproject.toml:test" for path in tested),
    )
    share_bytecode(session, release)


def install_for(session: nox.Session, target: str) -> None:
    if not all(map(works_here, TARGETS[target])):
        session.skip("Its toolchain has no wheels for this platform.")
    install(session, LOWERBENCH, also=TARGETS[target])


def share_downloads(session: nox.Session) -> None:
    """Keep uv's cache where it can link from. Across file systems it copies 5 GB per session."""
    cache = session.run_install("uv", "cache", "dir", "--color=never", silent=True, stderr=None)
    if not isinstance(cache, str):  # nox -R installs nothing
        return
    if Path(cache.strip()).stat().st_dev != session.cache_dir.stat().st_dev:
        session.env["UV_CACHE_DIR"] = str(session.cache_dir.resolve() / "uv")


def share_bytecode(session: nox.Session, release: str) -> None:
    """Compile torch and ExecuTorch once for all sessions, not once in each.

    Python files bytecode under the source's path, so each environment's entry becomes a link to
    one directory. It is valid for all of them because uv links them to the same source files.
    """
    prefix = session.cache_dir.resolve() / "bytecode"
    shared = prefix / f"executorch-{release}"
    environment = Path(session.virtualenv.location).resolve()
    entry = prefix / environment.relative_to(environment.anchor)
    shared.mkdir(parents=True, exist_ok=True)
    entry.parent.mkdir(parents=True, exist_ok=True)
    entry.unlink(missing_ok=True)
    entry.symlink_to(shared)
    session.env.update(PYTHONPYCACHEPREFIX=str(prefix), PYTHONDONTWRITEBYTECODE=None)


def use_vulkan(session: nox.Session) -> bool:
    """Put Arm's emulation layers on the Vulkan driver that `VK_DRIVER_FILES` names, if any."""
    if not (driver := os.environ.get("VK_DRIVER_FILES")):
        session.warn("VK_DRIVER_FILES is not set, so the tests marked vgf are left out.")
        return False
    (layers,) = Path(session.virtualenv.location).glob("lib/*/site-packages/emulation_layer/deploy")
    # A driver in PREFIX/share/vulkan/icd.d has its loader and C++ runtime in PREFIX/lib.
    libraries = [layers / "lib", Path(driver).parent / "../../../lib", os.getenv("LD_LIBRARY_PATH")]
    session.env.update(
        LD_LIBRARY_PATH=os.pathsep.join(str(path) for path in libraries if path),
        VK_LAYER_PATH=str(layers / "share/vulkan/explicit_layer.d"),
        VK_INSTANCE_LAYERS="VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
    )
    return True


def pytest(session: nox.Session, *arguments: str) -> None:
    # Sessions run side by side, so each keeps to one thread.
    session.run("pytest", "-ra", *arguments, *session.posargs, env={"OMP_NUM_THREADS": "1"})


def test_tools(session: nox.Session, *arguments: str) -> None:
    session.install("--group=test", "--group=rehearsal")
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # the tests start twine dozens of times
    pytest(session, "tools/tests", *arguments)


# The default sessions. They start in this order, so the long ones come first.


def add_package_session(path: str) -> None:
    @nox.session(name=Path(path).name, tags=["packages"])
    def run(session: nox.Session) -> None:
        """The package's own tests, with only it and the core installed."""
        install(session, path)
        pytest(session, f"{path}/tests")


def test_targets(session: nox.Session, *targets: str) -> None:
    has_driver = any(name.startswith("vgf") for name in targets) and use_vulkan(session)
    markers = ["-m", "not sweep"] if has_driver else []
    pytest(session, f"{LOWERBENCH}/tests", *(f"--target={name}" for name in targets), *markers)
    if has_driver and "vgf" in targets:
        session.install(f"--group={ARM}/pyproject.toml:test")
        pytest(session, f"{ARM}/tests", "-m", "vgf and not sweep")


@nox.session
def targets(session: nox.Session) -> None:
    """lowerbench's tests of every target that works here, in one environment."""
    install(session, LOWERBENCH, also=(COREML, ARM))
    test_targets(session, *(name for name in TARGETS if all(map(works_here, TARGETS[name]))))


for package in (CORE, ARM, COREML):
    add_package_session(package)


@nox.session
def lowerbench(session: nox.Session) -> None:
    """lowerbench's tests that belong to no one target."""
    install(session, LOWERBENCH, also=(COREML, ARM))
    pytest(session, f"{LOWERBENCH}/tests", "--target=none")


@nox.session
def train(session: nox.Session) -> None:
    """The release train's tests, with a rehearsal against an index on loopback."""
    test_tools(session)


@nox.session
def types(session: nox.Session) -> None:
    """mypy, strict, on the source."""
    install(session, also=PACKAGES)
    session.install("--group=types")
    session.run("mypy", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and actionlint on the workflows."""
    session.install("--group=lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    if shutil.which("actionlint"):
        session.run("actionlint", *Path(".github/workflows").glob("*.yml"), external=True)
    else:
        session.warn("actionlint is not on PATH, so the workflows were not checked.")


# The sessions that run only when named.


def add_target_session(target: str) -> None:
    @nox.session(name=target, tags=["targets"], default=False)
    def run(session: nox.Session) -> None:
        """lowerbench's tests of one target, with only that target's packages installed."""
        install_for(session, target)
        test_targets(session, target)


for name in TARGETS:
    add_target_session(name)

JUDGE, ZOO_FULL = f"{LOWERBENCH}/tests/test_judge.py", f"{LOWERBENCH}/tests/test_zoo_full.py"
OWN_SESSIONS = (f"--ignore={JUDGE}", f"--ignore={ZOO_FULL}")
QUICK = (
    f"{CORE}/tests/test_rules.py",
    f"{CORE}/tests/test_bases.py",
    f"{CORE}/tests/test_cut.py",
    f"{CORE}/tests/test_boundary.py",
    f"{COREML}/tests/test_decompositions.py",
    f"{ARM}/tests/test_flip_spellings.py",
    f"{LOWERBENCH}/tests/test_accuracy.py",
    *(str(file) for path in PACKAGES for file in Path(path).glob("tests/test_released_*.py")),
)


@nox.session(default=False)
def quick(session: nox.Session) -> None:
    """ruff, and the fastest tests of each package. For use before a commit."""
    tested = tuple(filter(works_here, PACKAGES))
    install(session, *tested)
    session.install("--group=lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    pytest(session, *(path for path in QUICK if path.startswith(tested)))


# The sweeps. Each leaves a record when it passes whole, and the release waits for all of them.

PACKAGE_SWEEPS = {"opinfo": CORE, "coreml": COREML, "vela": ARM}
# Shares of the random programs, which take about a quarter of an hour each.
PROGRAMS = {
    f"{name}-{share}": (path, f"{share}/{shares}")
    for name, path, shares in (("xnnpack", CORE, 8), ("coreml", COREML, 1), ("arm", ARM, 3))
    for share in range(1, shares + 1)
}
SWEEPS = (
    *(f"sweep({name})" for name in PACKAGE_SWEEPS),
    *(f"programs({name})" for name in PROGRAMS),
    *(f"zoo({name})" for name in TARGETS),
    *("showcase", "judge", "zoo-full", "exporters", "install"),
)


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], text=True).strip()


def records() -> Path:
    """The folder that has a file for each sweep that has passed on this commit."""
    return Path(".nox/passed", git("rev-parse", "HEAD"))


def recorded(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def run(session: nox.Session, **parameters: str) -> None:
        record = records() / session.name
        is_whole = not (session.posargs or git("status", "--porcelain"))
        if is_whole:
            record.unlink(missing_ok=True)
        function(session, **parameters)
        if is_whole:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()

    return run


@nox.session(default=False, tags=["sweeps"])
@nox.parametrize("path", list(PACKAGE_SWEEPS.values()), ids=list(PACKAGE_SWEEPS))
@recorded
def sweep(session: nox.Session, path: str) -> None:
    """A package's exhaustive tests."""
    install(session, path)
    pytest(session, f"{path}/tests", "-m", "sweep and not vgf and not programs")


@nox.session(default=False, tags=["sweeps"])
@nox.parametrize(("path", "share"), list(PROGRAMS.values()), ids=list(PROGRAMS))
@recorded
def programs(session: nox.Session, path: str, share: str) -> None:
    """Random programs, lowered beside stock and run on special values."""
    install(session, path)
    pytest(session, f"{path}/tests", "-m", "sweep and programs", f"--share={share}")


@nox.session(default=False, tags=["sweeps"])
@nox.parametrize("target", list(TARGETS), ids=list(TARGETS))
@recorded
def zoo(session: nox.Session, target: str) -> None:
    """Whole zoo models on one target."""
    install_for(session, target)
    markers = "sweep" if target.startswith("vgf") and use_vulkan(session) else "sweep and not vgf"
    pytest(session, f"{LOWERBENCH}/tests", f"--target={target}", "-m", markers, *OWN_SESSIONS)


@nox.session(default=False, tags=["sweeps"])
@recorded
def showcase(session: nox.Session) -> None:
    """lowerbench's long tests that belong to no one target, such as the showcase."""
    install(session, LOWERBENCH, also=(COREML, ARM))
    pytest(
        session, f"{LOWERBENCH}/tests", "--target=none", "-m", "sweep and not vgf", *OWN_SESSIONS
    )


@nox.session(default=False, tags=["sweeps"])
@recorded
def judge(session: nox.Session) -> None:
    """Plant faults in whole models, and count those that lowerbench catches."""
    install(session, LOWERBENCH, also=(COREML, ARM))
    pytest(session, JUDGE, "-m", "sweep", "-s")


@nox.session(default=False, name="zoo-full", tags=["sweeps"])
@recorded
def zoo_full(session: nox.Session) -> None:
    """Published architectures at full size. Choose targets with -- --target NAME."""
    install(session, LOWERBENCH, also=(COREML, ARM))
    pytest(session, ZOO_FULL, "-m", "sweep", "-s")


@nox.session(default=False, tags=["sweeps"])
@recorded
def exporters(session: nox.Session) -> None:
    """The switch on Ultralytics and optimum-executorch. The tests are offline."""
    install(session)
    # They are in no dependency group, since `uv run` resolves every group with our packages.
    session.install("ultralytics", "optimum-executorch")
    pytest(session, "tools/exporters")


@nox.session(default=False)
@nox.parametrize("release", list(TORCH_FOR), ids=list(TORCH_FOR))
def executorch(session: nox.Session, release: str) -> None:
    """Every package's tests on one supported ExecuTorch release."""
    install(session, *PACKAGES, release=release)
    pytest(session, *(f"{path}/tests" for path in PACKAGES))


@nox.session(default=False, allow_parallel=False)
def bench(session: nox.Session) -> None:
    """The benchmarks: stock beside fixed, in one run."""
    install(session, *PACKAGES)
    session.install("--group=bench")
    pytest(session, "benchmarks")


@nox.session(default=False, name="install", tags=["sweeps"])
@recorded
def install_check(session: nox.Session) -> None:
    """Install each package outside the checkout, from wheels and a git URL, with pip and uv."""
    test_tools(session, "-m", "sweep")


def run_train(session: nox.Session, *arguments: str) -> None:
    session.install("--group=release")
    session.run("python", "-m", "train", *arguments, *session.posargs, env={"PYTHONPATH": "tools"})


@nox.session(default=False, allow_parallel=False)
def plan(session: nox.Session) -> None:
    """Show what the next release would hold. Changes nothing."""
    run_train(session, "--dry-run")


@nox.session(default=False, allow_parallel=False)
def release(session: nox.Session) -> None:
    """Cut the next release. Publishes only with -- --publish-url URL --check-url URL."""
    cuts = git("ls-files", "*/changelog.d/*.md")  # Otherwise it only finishes the last release.
    if cuts and (missing := [name for name in SWEEPS if not (records() / name).exists()]):
        session.error(f"These have not passed on this commit: {', '.join(missing)}. Run -t sweeps.")
    run_train(session)
