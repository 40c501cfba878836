"""A copy of the repository to release, and an index on loopback to release it to."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager
from pathlib import Path

from train.commands import git
from train.workspace import read_packages

ROOT = Path(__file__).parents[2]
DIRECTORIES = {package.name: package.directory for package in read_packages(ROOT)}
CORE = "core-dimorder"
ADD_ONS = ["coreml-padfix", "arm-flip"]


class Repository:
    def __init__(self, root):
        self.root = root

    @classmethod
    def unreleased(cls, root):
        """Today's packages as if never released, in a new history with no tags or fragments."""
        left_out = shutil.ignore_patterns("CHANGELOG.md", "changelog.d", "__pycache__", ".*")
        for directory in DIRECTORIES.values():
            shutil.copytree(ROOT / directory, root / directory, ignore=left_out)
        for name in ("pyproject.toml", ".gitignore"):
            shutil.copy(ROOT / name, root)
        repository = cls(root)
        ranges = rf'"({"|".join(DIRECTORIES)})>=[^";]*'
        for name in DIRECTORIES:
            repository.edit(name, r'(?m)^version = ".*"', 'version = "0.0.0"')
            repository.edit(name, ranges, r'"\1>=0.0.0,<0.2')
        repository.git("init", "--initial-branch=main")
        repository.commit()
        return repository

    def clone(self, root, *options):
        self.git("clone", *options, self.root.as_uri(), root)
        return Repository(root)

    def git(self, *arguments):
        return git(self.root, *arguments)

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--message", "Change something")

    def path(self, package, name):
        return self.root / DIRECTORIES[package] / name

    def edit(self, package, pattern, replacement):
        manifest = self.path(package, "pyproject.toml")
        manifest.write_text(re.sub(pattern, replacement, manifest.read_text()))

    def project(self, package):
        return tomllib.loads(self.path(package, "pyproject.toml").read_text())["project"]

    def add_fragments(self, kind, *packages, text="Something that users notice."):
        for package in packages:
            self.path(package, "changelog.d").mkdir(exist_ok=True)
            self.path(package, f"changelog.d/+change.{kind}.md").write_text(text)
        self.commit()

    def tags(self):
        return set(self.git("tag").split())

    def state(self):
        """Everything that a release changes."""
        files = (path for path in self.root.rglob("*") if path.is_file())
        return self.git("show-ref"), {
            path: path.read_bytes() for path in files if self.root / ".git" not in path.parents
        }

    def train(self, *arguments):
        return subprocess.run(
            [sys.executable, "-m", "train", *arguments],
            cwd=self.root,
            env={**os.environ, "PYTHONPATH": str(ROOT / "tools")},
            capture_output=True,
            text=True,
        )

    def release(self, *arguments):
        done = self.train(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def refusal(self, *arguments):
        """Run a train that must stop and change nothing, and return what it says."""
        before = self.state()
        done = self.train(*arguments)
        assert done.returncode == 1, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        assert self.state() == before
        return done.stderr


@contextmanager
def loopback_index(directory):
    """Serve `directory` with pypiserver, which never redirects elsewhere. Yields its URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host, port = probe.getsockname()
    command = [sys.executable, "-m", "pypiserver", "run", "--disable-fallback"]
    options = [f"--host={host}", f"--port={port}", "--authenticate=.", "--passwords=."]
    with subprocess.Popen([*command, *options, directory]) as server:
        try:
            deadline = time.monotonic() + 60
            while not _listens(host, port):
                assert server.poll() is None, "pypiserver exited"
                assert time.monotonic() < deadline, "pypiserver did not start"
                time.sleep(0.1)
            yield f"http://{host}:{port}"
        finally:
            server.terminate()


def _listens(host, port):
    with socket.socket() as client:
        return client.connect_ex((host, port)) == 0
